import io
import os
import pickle
import struct
import warnings
import zipfile

import numpy as np
import polars as pl
import pytest

from tests.building import assert_same_tables, build, rewritten, stamps, status, tables
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import TileAssetsError, load_arrays, scan
from tile_assets._src.kinds import KINDS as KIND
from tile_assets._src.kinds import read_graph
from tile_assets._src.sources import npz

pytestmark = pytest.mark.slow


def packed(arrays, compressed=True):
    buffer = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(buffer, **arrays)
    return buffer.getvalue()


def altered(key, index, value, make=tile_arrays, dtype=None):
    array = make()[key].astype(dtype or make()[key].dtype)
    array[index] = value
    return packed(make(**{key: array}))


def flipped_bit():
    content = bytearray(packed(tile_arrays(), compressed=False))
    content[1000] ^= 1
    return bytes(content)


def lying_header(shape):
    member, buffer = io.BytesIO(), io.BytesIO(packed(tile_arrays(node_feat=None)))
    np.lib.format.write_array_header_1_0(
        member, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("node_feat.npy", member.getvalue() + bytes(560))
    return buffer.getvalue()


def lying_directory():
    content = bytearray(packed(tile_arrays()))
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, 2**31)
    return bytes(content)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


TILE = {
    "empty": (b"", "is empty"),
    "truncated": (packed(tile_arrays())[:-40], "truncated"),
    "crc": (flipped_bit(), "CRC"),
    "html": (b"\n<!DOCTYPE html><title>403</title>", "HTML"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
    "pickle": (pickle.dumps(Trap()), "not an npz"),
    "missing_key": (packed(tile_arrays(edge_index=None)), "no edge_index"),
    "width": (packed(tile_arrays(config_feat=np.zeros((12, 23)))), "needs 24 columns"),
    "edge_width": (packed(tile_arrays(edge_index=np.zeros((2, 5), int))), "needs 2 columns"),
    "lengths": (packed(tile_arrays(config_runtime=np.ones(11, int))), "lengths disagree"),
    "opcodes": (packed(tile_arrays(node_opcode=np.ones(5, int))), "lengths disagree"),
    "edge_high": (altered("edge_index", (0, 0), 41), "node 41, but the graph has 6 nodes"),
    "edge_negative": (altered("edge_index", (0, 1), -1), "node -1"),
    "cycle": (packed(tile_arrays(edge_index=np.array([[1, 0], [2, 1], [0, 2]]))), "cycle"),
    "self_loop": (packed(tile_arrays(edge_index=np.array([[3, 3]]))), "cycle"),
    "opcode": (altered("node_opcode", 2, 121), "holds 121"),
    "wrapping_opcode": (altered("node_opcode", 2, 257, dtype=int), "holds 257"),
    "nan": (altered("node_feat", (1, 7), np.nan), "NaN at row 1, column 7"),
    "infinity": (altered("config_feat", (1, 7), -np.inf), "infinity"),
    "overflow": (altered("node_feat", (0, 1), 1e300, dtype=float), "1e+300"),
    "fraction": (altered("config_runtime", 0, 1.5, dtype=float), "whole numbers"),
    "unsigned": (altered("config_runtime", 0, 2**63, dtype=np.uint64), "fit in int64"),
    "negative": (altered("config_runtime", 3, -5), "negative (-5) for config 3"),
    "zero": (altered("config_runtime", 0, 0), "config_runtime is zero for config 0"),
    "zero_normalizer": (altered("config_runtime_normalizers", 2, 0), "normalizers is zero"),
    "pickled": (packed(tile_arrays(node_opcode=np.array([Trap()]))), "pickled"),
    "text": (packed(tile_arrays(node_opcode=np.array(["add"] * 6))), "not numbers"),
    "layout": (packed(layout_arrays()), "layout file in a tile folder"),
    "no_nodes": (packed(tile_arrays(nodes=0)), "no nodes"),
    "header": (lying_header((10**12, 140)), "but the file holds 560"),
    "directory": (lying_directory(), "more data than the file holds"),
}
LAYOUT = {
    "tile": (packed(tile_arrays()), "tile file in a layout folder"),
    "count": (packed(layout_arrays(config_runtime=np.ones(4, int))), "call for (4, 3, 18)"),
    "fraction": (altered("node_config_feat", (8, 2, 17), 0.5, layout_arrays), "holds 0.5"),
    "nan": (altered("node_config_feat", (0, 0, 0), np.nan, layout_arrays), "holds NaN"),
    "wide": (altered("node_config_feat", (0, 0, 0), 256, layout_arrays), "holds 256"),
    "ids": (altered("node_config_ids", 0, 6, layout_arrays), "node 6"),
    "twice": (altered("node_config_ids", 0, 1, layout_arrays), "node 1 more than once"),
    "splits": (altered("node_splits", (0, 1), 7, layout_arrays), "node_splits refers to node 7"),
}
KINDS = [
    (TILE, tile_path, tile_arrays, "tile_xla"),
    (LAYOUT, layout_path, layout_arrays, "layout_xla_random"),
]


@pytest.mark.parametrize(("cases", "path_of", "good", "collection"), KINDS, ids=["tile", "layout"])
def test_one_run_names_every_bad_file_and_skipping_leaves_only_its_error_row(
    source, out, cases, path_of, good, collection
):
    save(path_of(source, "good"), good())
    for name, (content, _) in cases.items():
        path_of(source, name).write_bytes(content)

    with pytest.raises(TileAssetsError, match="on_bad_file='skip'") as raised:
        build(source, out)
    named = dict(line.strip().split(".npz: ", 1) for line in str(raised.value).splitlines()[1:-1])
    assert named.keys() == {f"train/{name}" for name in cases}

    build(source, out, on_bad_file="skip")
    errors = dict(
        scan("file", "train", collection, out).select("file_id", "error").collect().rows()
    )
    assert errors.pop("good") is None
    for name, (_, cause) in cases.items():
        assert cause in named[f"train/{name}"]
        assert cause in errors[name]
    for name, rows in tables(out).items():
        if name.split("/")[1] not in ("file", "column_stats"):
            assert set(rows["file_id"]) == {"good"}
    with pytest.raises(TileAssetsError, match="was skipped because"):
        load_arrays(next(iter(cases)), "train", collection, out)


def test_an_array_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(npz, "ARRAY_LIMIT", 3000)
    with pytest.raises(
        npz.BadFileError, match=r"node_feat declares 3.4 kB, over the limit of 3.0 kB"
    ):
        read_graph(npz.NpzFile(io.BytesIO(packed(tile_arrays()))), KIND["tile"])


def test_files_that_are_bad_before_they_are_opened(source, out):
    tile_source(source, train=1, valid=1)
    save(source / "tile/xla/val/valid_000.NPZ", tile_arrays())
    tile_path(source, "link").symlink_to("nowhere")
    os.mkfifo(tile_path(source, "pipe"))
    with pytest.raises(TileAssetsError) as raised:
        build(source, out)
    for cause in (
        "val/valid_000.NPZ and valid/valid_000.npz",
        "link.npz: it is a link",
        "pipe.npz: it is not a regular",
    ):
        assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("path_of", "make"), [(tile_path, tile_arrays), (layout_path, layout_arrays)]
)
def test_published_rows_outlive_their_file_going_bad(source, out, tmp_path, path_of, make):
    for seed, name in enumerate("abc"):
        save(path_of(source, name), make(seed))
    build(source, out)
    before, good = stamps(out), path_of(source, "b").read_bytes()
    path_of(source, "b").write_bytes(good[:100])
    for _ in range(2):
        with pytest.raises(TileAssetsError, match=r"train/b\.npz"):
            build(source, out)
    assert rewritten(out, before) == []

    save(path_of(source, "c"), make(9))
    with pytest.raises(TileAssetsError, match=r"train/b\.npz"):
        build(source, out, force=True)
    collection = next(iter(stamps(out))).split("/")[0]
    for name, seed in (("b", 1), ("c", 9)):
        loaded = load_arrays(name, "train", collection, out)
        assert all(np.array_equal(loaded[key], array) for key, array in make(seed).items())

    path_of(source, "b").write_bytes(good)
    build(source, out)
    build(source, tmp_path / "clean")
    assert_same_tables(out, tmp_path / "clean")


def test_an_unreadable_file_is_known_to_be_bad_until_it_can_be_read(source, out, monkeypatch):
    tile_source(source)
    with monkeypatch.context() as patch:  # Modes mean nothing to root, which CI may be.
        patch.setattr(os, "access", lambda path, _: "train_001" not in os.fspath(path))
        build(source, out, on_bad_file="skip")
        found = status(out)
        assert found["current"]
        assert found["collections"]["tile_xla"]["bad_files"] == {
            "train/train_001": "permission to read it is denied"
        }
    build(source, out)
    assert scan("node", out=out).collect()["file_id"].n_unique() == 3


def test_a_damaged_shard_is_not_rebuilt_at_the_cost_of_a_bad_files_rows(source, out):
    build(tile_source(source), out)
    tile_path(source, "train_001").write_bytes(b"")
    next(out.glob("tile_xla/edge/*/*.parquet")).unlink()
    with pytest.raises(TileAssetsError, match="train_001"):
        build(source, out)
    assert scan("node", out=out).filter(pl.col("file_id") == "train_001").collect().height == 6


@pytest.mark.parametrize("compressed", [True, False])
def test_a_mutated_file_reads_as_numpy_reads_it_or_gives_our_error(compressed):
    rng, arrays = np.random.default_rng(0), tile_arrays(nodes=2, configs=2)
    original, accepted = packed(arrays, compressed), 0
    for _ in range(2500):
        content = bytearray(original)
        for _ in range(rng.integers(1, 4)):
            at, size = rng.integers(len(content)), rng.integers(1, 9)
            how = rng.integers(8)
            if how < 5:
                content[at] ^= 1 << rng.integers(8)
            else:
                content[at : at + size] = (rng.bytes(size), b"\xff" * size, b"")[how - 5]
        accepted += agrees_with_numpy(bytes(content))
    assert 20 < accepted < 2400


def test_a_mutated_array_header_under_a_valid_checksum_reads_as_numpy_reads_it():
    rng, accepted = np.random.default_rng(1), 0
    with zipfile.ZipFile(io.BytesIO(packed(tile_arrays()))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(2000):
        name = rng.choice(list(members))
        member, buffer = bytearray(members[name]), io.BytesIO()
        member[rng.integers(80)] = rng.choice(list(b"<>|=fiubO0123468(),-' L\n\x00\x02\xff"))
        with zipfile.ZipFile(buffer, "w") as archive:
            for key, content in (members | {name: bytes(member)}).items():
                archive.writestr(key, content)
        accepted += agrees_with_numpy(buffer.getvalue())
    assert 20 < accepted < 1900


def agrees_with_numpy(content):
    try:
        graph = read_graph(npz.NpzFile(io.BytesIO(content)), KIND["tile"])
    except npz.BadFileError:
        return False
    with np.load(io.BytesIO(content)) as expected, warnings.catch_warnings(action="ignore"):
        for key in tile_arrays():
            assert np.array_equal(getattr(graph, key), expected[key]), key
    return True


def test_a_tile_file_with_far_more_configs_than_any_real_one_is_refused_unread(source, out):
    save(tile_path(source, "huge"), tile_arrays() | {"config_feat": np.zeros((250_001, 24), "i1")})
    with pytest.raises(TileAssetsError, match="250,001 rows, over the limit of 250,000"):
        build(source, out)


def test_a_size_just_over_its_limit_is_told_from_it(source, out, monkeypatch):
    save(tile_path(source, "a"), tile_arrays(nodes=6))
    monkeypatch.setattr("tile_assets._src.sources.npz.ARRAY_LIMIT", 6 * 140 * 4 - 1)
    with pytest.raises(
        TileAssetsError, match="declares 3,360 bytes, over the limit of 3,359 bytes"
    ):
        build(source, out)
