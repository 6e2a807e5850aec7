import json

import numpy as np
import pytest

from tests import needs
from tests.building import build, status
from tests.invoking import invoke
from tests.npz_files import layout_arrays, save, tile_arrays, tile_source
from tile_assets import Batches, TileAssetsError, load_arrays, scan, tfrecord

pytestmark = pytest.mark.slow

UNMEASURED = {"config_runtime": None, "config_runtime_normalizers": None}


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine")
    source = tile_source(folder / "source", 1)
    for seed, split in enumerate(("train", "valid")):
        save(source / f"tile/GPU-v1/{split}/k{seed}.npz", tile_arrays(seed))
    save(source / "tile/GPU-v1/test/new.npz", tile_arrays(**UNMEASURED))
    save(source / "layout/my/own_search/test/new.npz", layout_arrays(config_runtime=None))
    save(source / "tile/half_done/train/a.npz", tile_arrays())
    save(source / "tile/xla/extra/a.npz", tile_arrays())
    build(source, folder / "out", collections=["tile_gpu_v1", "layout_my_own_search"])
    return source, folder / "out"


def test_a_build_says_what_it_passes_over_and_remembers_what_was_named(mine, tmp_path):
    source, out = mine
    printed = invoke("build", "--source", source, "--out", tmp_path, "--dry-run")
    for folder, way in {
        "tile/GPU-v1": "run `tile-assets build --collection tile_gpu_v1` once",
        "layout/my/own_search": "run `tile-assets build --collection layout_my_own_search` once",
        "tile/xla/extra": "put its files in a collection's train, valid or test folder",
    }.items():
        assert f"Skipped the npz files in {source / folder}. To include them, {way}." in printed
    again = invoke("build", "--out", out, "--dry-run")
    assert (again.count("Skipped the npz"), "tile_half_done" in again) == (2, True)
    assert list(status(out)["collections"]) == ["tile_xla", "layout_my_own_search", "tile_gpu_v1"]
    assert "--collection tile_gpu_v1" in invoke(
        "build", "--source", source, "--out", tmp_path, "--collection", "tile_gpu", code=1
    )
    assert "tile_<name>" in invoke("build", "--collection", "gpu", code=2)


def test_a_source_with_nothing_official_says_what_to_name(source, out):
    save(source / "tile/gpu/train/a.npz", tile_arrays())
    with pytest.raises(TileAssetsError, match="--collection tile_gpu"):
        build(source, out)


def test_a_test_split_may_lack_its_measurements_and_no_other(mine, source, out):
    for collection, configs in (("tile_gpu_v1", 12), ("layout_my_own_search", 9)):
        assert (
            scan("examples", "test", collection, mine[1]).collect()["label"].to_list()
            == [None] * configs
        )
        assert not load_arrays("new", "test", collection, mine[1])["config_runtime"].any()
    save(source / "train/a.npz", tile_arrays(**UNMEASURED))
    save(source / "test/b.npz", tile_arrays(config_runtime_normalizers=None))
    with pytest.raises(
        TileAssetsError, match=r"(?s)a.npz: it has no config_runtime.*b.npz: it has real runtimes"
    ):
        build(source, out, collections="tile_mine")


def test_it_is_loaded_scored_and_exported(mine, tmp_path):
    _, out = mine
    assert (
        len(Batches.from_table(collection="tile_gpu_v1", out=out, batch_size=4, scale="standard"))
        == 3
    )
    arrays = tile_arrays(1)
    best = np.argmin(arrays["config_runtime"] / arrays["config_runtime_normalizers"])
    (tmp_path / "ranking.csv").write_text(f"ID,TopConfigs\ntile:gpu_v1:k1,{best}\n")
    scores = json.loads(invoke("score", tmp_path / "ranking.csv", "--out", out, "--json"))
    assert scores["collections"]["tile_gpu_v1"]["overall"]["top_1_slowdown"] == 0
    assert scores["snapshot"] == status(out)["snapshot"]
    invoke("export", "--out", out, "--to", tmp_path)
    assert len(list(tfrecord.read(tmp_path, collection="layout_my_own_search"))) == 9
    assert "6 nodes" in invoke("show", "k1", "--out", out)


def test_it_is_trained_on_and_submitted(mine, tmp_path):
    needs.extra("lightgbm")
    invoke("submit", "--out", mine[1], "--to", tmp_path / "submission.csv")
    assert (tmp_path / "submission.csv").read_text().splitlines()[1].startswith("tile:gpu_v1:new,")


def test_a_bare_folder_of_splits_is_named_once(source, out):
    save(source / "train/a.npz", layout_arrays())
    build(source, out, collections="layout_mine")
    save(source / "valid/b.npz", layout_arrays(1))
    build(source.rename(source.with_name("moved")), out)
    assert scan("file", None, "layout_mine", out).collect()["file_id"].to_list() == ["a", "b"]


def test_a_collection_beside_the_downloaded_folder_hides_nothing(source, out):
    tile_source(source / "npz", 1)
    save(source / "tile/mine/train/a.npz", tile_arrays())
    build(source, out, collections="tile_mine")
    build(source, out)
    assert (list(status(out)["collections"]), status(out)["current"]) == (
        ["tile_xla", "tile_mine"],
        True,
    )
