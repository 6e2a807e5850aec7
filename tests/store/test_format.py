"""What a release wrote keeps opening. Each archive is an output of one format version."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.building import assert_same_tables, refresh_all
from tile_assets import load_arrays, load_graph, scan
from tile_assets._store.output import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_output_of_each_format_opens_and_builds_on(tmp_path, source, out, version):
    with tarfile.open(Path(__file__).with_name(f"format_{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for collection in ("tile_xla", "layout_xla_random"):
        with np.load(source.joinpath(*collection.split("_"), "train/made_up.npz")) as arrays:
            loaded = load_arrays("made_up", "train", collection, out)
            assert all(np.array_equal(loaded[key], arrays[key]) for key in arrays)
        assert scan("examples", "train", collection, out).collect().height == len(
            loaded["config_runtime"]
        )
        assert len(load_graph("made_up", "train", collection, out)) == 6
    refresh_all(source, out)
    refresh_all(source, tmp_path / "clean", max_configs=5)
    assert_same_tables(out, tmp_path / "clean")
