"""Memory follows the budget. These count allocations: resident size belongs to the benchmark."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from tests.loaders.rows.writing import write, write_ids
from tile_assets import Batches, TileAssetsError

pytestmark = pytest.mark.slow

EPOCH = """
import sys, tracemalloc, pyarrow as pa, pyarrow.parquet as pq, tile_assets
names = pq.read_schema(sys.argv[1]).names
batches = tile_assets.Batches(sys.argv[1], 64, {"x": names}, memory=sys.argv[2])
tracemalloc.start()
total = sum(int(batch["x"].sum(dtype="int64")) for batch in batches)
print(total, tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory())
"""


@pytest.mark.parametrize(("rows", "columns"), [(300_000, 250), (2500, 30_000)])
def test_one_row_group_far_larger_than_the_budget_is_read_within_it(tmp_path, rows, columns):
    values = np.random.default_rng(0).integers(0, 256, rows + columns, np.uint8)
    table = {f"c{n}": pa.array(values[n : n + rows]) for n in range(columns)}
    path = write(tmp_path / "a.parquet", table, row_group_size=rows)
    found = subprocess.check_output([sys.executable, "-c", EPOCH, path, "24MB"])
    total, peak = map(int, found.split())
    assert total == sum(int(values[n : n + rows].sum()) for n in range(columns))
    assert peak < 24e6


def test_rows_put_aside_leave_no_file_and_a_bad_folder_is_explained(tmp_path, monkeypatch):
    batches = Batches(write_ids(tmp_path / "data", [[1000]]), 10, ["id"], memory=2000)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "aside"))
    with pytest.raises(TileAssetsError, match="Set TMPDIR"):
        list(batches)
    (tmp_path / "aside").mkdir()
    steps = iter(batches)
    next(steps)
    assert not list((tmp_path / "aside").iterdir())
    assert len(list(steps)) == 99
