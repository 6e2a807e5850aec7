import os

import numpy as np
import pytest

from tests.building import assert_same_tables, build
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError, load_arrays, scan
from tile_assets._src.kinds import KINDS
from tile_assets._src.sources.discovery import Source
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.tables.file import program_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    build(tile_source(folder / "source", 2, 1), folder / "out")
    return folder / "out"


@pytest.mark.parametrize(
    ("inside", "given"),
    [
        ("npz", ""),
        ("npz_all/npz", ""),
        ("predict-ai-model-runtime/npz_all/npz", ""),
        ("predict-ai-model-runtime/npz_all/npz", "predict-ai-model-runtime"),
        ("", "tile"),
        ("", "tile/xla"),
        ("", "tile/xla/train/.."),
    ],
)
def test_any_usual_folder_will_do(source, out, clean, inside, given):
    tile_source(source / inside, 2, 1)
    (source / "test").mkdir()
    build(source / given, out)
    assert_same_tables(out, clean)


def test_a_collection_is_known_by_its_path_and_else_by_the_flag(tmp_path, out):
    save(layout_path(tmp_path, "a"), layout_arrays())
    for folder in ("layout", "layout/xla", "layout/xla/random"):
        assert list(Source(resolve_uri(tmp_path / folder)).folders) == ["layout_xla_random"]
    (tmp_path / "layout/xla/random").rename(tmp_path / "mine")
    assert list(Source(resolve_uri(tmp_path / "mine")).folders) == ["tile_xla"]
    with pytest.raises(TileAssetsError, match="layout file in a tile folder"):
        build(tmp_path / "mine", out)
    build(tmp_path / "mine", out, collections="layout_nlp_random")
    assert "layout_nlp_random/training" in repr(build(None, out))


@pytest.mark.parametrize("name", ["a b", "[v1] *?", "données 日本", "split=x/{y}%20'#"])
def test_awkward_relative_linked_and_home_paths(tmp_path, clean, monkeypatch, name):
    tile_source(tmp_path / name / "real", 2, 1)
    (tmp_path / name / "link").symlink_to("real")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    build(f"~/{name}/link", f"{name}/out")
    assert_same_tables(tmp_path / name / "out", clean)
    assert scan("examples", out=f"~/{name}/out").collect().height == 36
    assert len(load_arrays("valid_000", out=f"{name}/out", configs=[1])["config_runtime"]) == 1


@pytest.mark.parametrize("valid", ["val", "Validation", "VALID"])
def test_other_spellings_and_strays(source, out, clean, valid):
    folder = tile_source(source, 2, 1) / "tile" / "xla"
    tile_path(source, "train_000").rename(folder / "train/train_000.NPZ")
    for stray in (
        ".DS_Store",
        "train/._train_001.npz",
        "train/notes.txt",
        "train/__MACOSX/._a.npz",
        "train/b.npz/x",
    ):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("stray")
    (folder / "train").rename(folder / "Train")
    (folder / "valid").rename(folder / valid)
    listing = {path: path.stat().st_ctime_ns for path in source.rglob("*")}
    build(source, out)
    assert_same_tables(out, clean)
    assert {path: path.stat().st_ctime_ns for path in source.rglob("*")} == listing


RESAVED = {
    "stored": lambda array: array,
    "narrow": lambda array: array.astype("i2") if array.dtype.kind in "iu" else array,
    "unsigned": lambda array: array.astype("u8") if array.dtype.kind in "iu" else array,
    "float64": lambda array: array.astype("f8"),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "fortran": np.asfortranarray,
}


@pytest.mark.parametrize("form", RESAVED)
def test_storage_does_not_change_the_tables(tmp_path, form, monkeypatch):
    monkeypatch.setattr("tile_assets._src.sources.layout_encoder._BATCH_CODES", 10)
    monkeypatch.setattr("tile_assets._src.sources.layout_stream._TRANSPOSED_BYTES", 200)
    monkeypatch.setattr("tile_assets._src.sources.npz._BLOCK", 101)
    for path_of, arrays in ((tile_path, tile_arrays()), (layout_path, layout_arrays(configs=90))):
        save(path_of(tmp_path / "a", "x"), arrays)
        resaved = {key: RESAVED[form](array) for key, array in arrays.items()}
        save(path_of(tmp_path / "b", "x"), resaved | {"extra": np.array([{}])}, form != "stored")
    for side in "ab":
        build(tmp_path / side, tmp_path / f"{side}_out", max_configs=5)
    assert_same_tables(tmp_path / "a_out", tmp_path / "b_out", ignoring=("content_hash", "bytes"))
    loaded = load_arrays("x", collection="layout_xla_random", out=tmp_path / "b_out")
    assert np.array_equal(loaded["node_config_feat"], arrays["node_config_feat"])


def test_degenerate_graphs_build_with_their_ids_kept(source, out):
    files = {
        "single": tile_arrays(nodes=1),
        "flat_edges": tile_arrays(edge_index=np.array([])),
        "opcode_zero": tile_arrays(node_opcode=np.zeros(6, np.uint8)),
        "no_configs": tile_arrays(configs=0),
        "unordered": tile_arrays(edge_index=np.array([[0, 3], [3, 1], [5, 0]])),
    }
    for name, arrays in files.items():
        save(tile_path(source, name), arrays)
    unset = {"node_config_ids": np.zeros(0, int), "node_config_feat": np.zeros((9, 0, 18))}
    layouts = {"no_configs": layout_arrays(configs=0), "nothing_to_set": layout_arrays(**unset)}
    for name, arrays in layouts.items():
        save(layout_path(source, name), arrays)
    build(source, out, dedupe=True)

    for collection, expected in (("tile_xla", files), ("layout_xla_random", layouts)):
        for name, arrays in expected.items():
            loaded = load_arrays(name, "train", collection, out)
            assert all(np.array_equal(loaded[key].ravel(), arrays[key].ravel()) for key in arrays)
        assert set(scan("training", "train", collection, out).collect()["file_id"]) == set(
            expected
        ) - {"no_configs"}
    paths = dict(scan("graph_features", out=out).select("file_id", "longest_path").collect().rows())
    assert (paths["single"], paths["flat_edges"], paths["unordered"]) == (0, 0, 3)


def test_a_name_that_is_not_utf8_gets_a_printable_id(source, out):
    try:
        save(tile_path(source, os.fsdecode(b"caf\xe9")), tile_arrays())
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    build(source, out)
    assert scan("file", out=out).collect()["file_id"].to_list() == ["caf\\xe9"]


def test_a_split_folder_as_the_source_says_where_to_point(source, out):
    with pytest.raises(TileAssetsError, match="holds train, valid or test"):
        build(tile_source(source) / "tile/xla/train", out)


@pytest.mark.parametrize(
    ("file_id", "kind", "program"),
    [
        ("retinanet.2x2.fp32_-342c949e14733d96", "tile", "retinanet.2x2.fp32"),
        ("inception_v3_batch_128_train_426e", "tile", "inception_v3_batch_128_train"),
        ("0a1c5dcfa9f1f4ebcc1282a1d1ca8ecb", "tile", None),
        ("unet_3d.4x4.bf16", "layout", "unet_3d.4x4.bf16"),
        ("cd708819d3f5103afd6460b15e74eaf3", "layout", None),
    ],
)
def test_program_names(file_id, kind, program):
    assert program_of(file_id, KINDS[kind]) == program
