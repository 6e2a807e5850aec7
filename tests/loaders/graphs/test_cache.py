"""The cache of arrays only ever costs time."""

import os
import pickle

import pytest
from numpy.testing import assert_array_equal

from tests.building import flip_a_bit
from tests.loaders.graphs.comparing import LAYOUT, assert_same, npz_files
from tile_assets import GraphBatches, TileAssetsError, load_arrays, load_graph

pytestmark = pytest.mark.slow

HARMS = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "removed": os.remove,
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_cache_is_made_again(odd, cache, harm):
    expected = list(GraphBatches("train", LAYOUT, odd[1]))
    paths = list(cache.iterdir())
    assert len(paths) >= 10
    for path in paths:
        HARMS[harm](path)
    assert_same(GraphBatches("train", LAYOUT, odd[1]), expected)


def test_a_loader_outlives_its_cache_and_a_copy_of_it_makes_its_own(odd, cache):
    expected = list(batches := GraphBatches(out=odd[1], shuffle=False))
    for path in cache.iterdir():
        path.unlink()
    assert_same(batches, expected)
    assert_same(pickle.loads(pickle.dumps(batches)), expected)


def test_files_unused_for_a_week_are_removed_and_no_others(odd, cache):
    cache.mkdir()
    ages = {f"{'0' * 24}.arrays": 8, f"{'1' * 24}.arrays": 6, "mine.arrays": 8}
    for name, days in ages.items():
        (cache / name).touch()
        then = (cache / name).stat().st_mtime - days * 86_400
        os.utime(cache / name, (then, then))
    load_graph("net_0", out=odd[1])
    assert [(cache / name).exists() for name in ages] == [False, True, True]


def test_with_nowhere_to_write_single_graphs_load_and_batches_name_the_way_out(odd, cache):
    cache.write_text("a file is in the way")
    file = npz_files(odd[0], LAYOUT)["few"]
    loaded = load_arrays("few", "train", LAYOUT, odd[1], configs=[2, 0])
    assert_array_equal(loaded["node_config_feat"], file["node_config_feat"][[2, 0]])
    assert len(load_graph("few", "train", LAYOUT, odd[1], hops=0)) == 3
    with pytest.raises(TileAssetsError, match="Set TILE_ASSETS_CACHE"):
        list(GraphBatches(out=odd[1]))
