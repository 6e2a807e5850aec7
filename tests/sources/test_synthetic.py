import numpy as np
import polars as pl
import pytest

from tests.needs import SAMPLE
from tests.npz_files import tile_source
from tile_assets import TileAssetsError, scan
from tile_assets._src.sources.synthetic import write_sample
from tile_assets._src.storage.uri import resolve_uri


def contents(folder):
    return {
        path.relative_to(folder): {key: array.tolist() for key, array in arrays.items()}
        for path in folder.rglob("*.npz")
        for arrays in [load(path)]
    }


def load(path):
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.mark.slow
def test_the_committed_sample_is_what_seed_zero_writes_and_is_small(tmp_path):
    write_sample(resolve_uri(tmp_path), 1)
    other = contents(tmp_path)
    write_sample(resolve_uri(tmp_path), 0)
    assert contents(tmp_path) == contents(SAMPLE) != other
    assert sum(path.stat().st_size for path in SAMPLE.rglob("*") if path.is_file()) < 10**6


def test_the_sample_has_nested_computations_and_runtimes_that_follow_the_config(sample_out):
    assert scan("computation", out=sample_out).collect()["call_depth"].max() >= 3
    rows = scan("examples", "train", "layout_xla_random", sample_out).collect()
    assert rows.select(pl.corr("label", "changed_bytes_share")).item() > 0.9


def test_a_sample_is_never_written_among_other_files(source):
    with pytest.raises(TileAssetsError, match="must not replace or mix"):
        write_sample(resolve_uri(tile_source(source)), 0)
    assert len(list(source.rglob("*.npz"))) == 3
