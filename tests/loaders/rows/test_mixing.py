"""A window of `training` holds each graph's columns once."""

import json
import subprocess
import sys
from itertools import islice

import duckdb
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from tests import needs
from tests.building import build
from tests.loaders.rows.writing import joined
from tests.npz_files import save, tile_arrays, tile_path
from tile_assets import Batches, feature

pytestmark = pytest.mark.slow

GRAPHS = 40
WORKERS = """
import json, sys
from tile_assets import Batches
from tile_assets.torch import BatchLoader

batches = Batches.from_table(out=sys.argv[1], batch_size=16, memory="300kB")
options = {"persistent_workers": True, "multiprocessing_context": "fork"}
loader = BatchLoader(batches, num_workers=1, **options)
next(iter(loader))
loader.load_state_dict(json.loads(sys.argv[2]))
print(json.dumps([batch["y"].tolist() for batch in loader]))
"""


@feature(per="config")
def doubled(config):
    return config.select("file_id", "config_id", doubled=2 * pl.col("config_id"))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixing")
    for seed in range(GRAPHS):
        save(tile_path(folder, f"g{seed:02}"), tile_arrays(seed, configs=1 + seed * 37 % 120))
    save(tile_path(folder, f"g{GRAPHS - 1}", "valid"), tile_arrays(99))  # Next to its namesake.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tile_assets._src.snapshots.sharding.SHARD_FILES", 2)
        build(folder, folder / "out", features=[doubled])
    return folder / "out"


def by_path(tables, **options):
    """Knows nothing of graphs, and so saves the states that format 1 did."""
    columns = Batches.from_table(out=tables).columns
    return Batches(tables / "tile_xla/training/split=train", 16, columns, **options)


@pytest.mark.parametrize("memory", ["50kB", "300kB", "9MB"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_by": "file_id", "files": ["g07", "g08", "g20", "g21"]},
        {"files": ["g03", "g05", "g06", "g30"]},
    ],
    ids=["all", "groups", "some"],
)
def test_every_row_comes_once_with_its_own_graphs_values(tables, memory, options):
    names = Batches.from_table(out=tables).columns["x"]
    np.random.default_rng(0).shuffle(names)  # So that the two kinds of column alternate.
    columns = {"x": names, "y": "label", "id": "file_id", "nodes": "node_count"}
    options = options | {"out": tables, "columns": columns, "memory": memory, "batch_size": 16}
    ranks = [
        Batches.from_table(split=["train", "valid"], rank=rank, world_size=2, **options)
        for rank in range(2)
    ]
    batches = [batch for rank in ranks for batch in rank]
    rows = duckdb.read_parquet(str(tables / "tile_xla/training/*/*.parquet")).pl().sort("label")
    rows = rows.filter(pl.col("file_id").is_in(options.get("files", rows["file_id"].to_list())))
    found = np.column_stack([joined(batches, name) for name in ("x", "nodes", "y")])
    expected = rows.select(pl.col(names).cast(pl.Float32), "label").to_numpy()
    expected = np.insert(expected, -1, rows["node_count"], axis=1)
    assert_array_equal(np.unique(found, axis=0), np.unique(expected, axis=0))
    pairs = zip(joined(batches, "id"), joined(batches, "y"), strict=True)
    assert sorted(pairs) == sorted(rows.select("file_id", "label").rows())


def test_a_batch_draws_on_more_graphs_in_the_same_memory(tables):
    def graphs_in_a_batch(batches):
        return np.mean([len(np.unique(batch["x"][:, 24:-1], axis=0)) for batch in batches])

    ours = Batches.from_table(out=tables, batch_size=16, memory="600kB")
    plain = by_path(tables, memory="600kB")
    assert ours.state_dict()["window_rows"] > 5 * plain.state_dict()["window_rows"]
    assert graphs_in_a_batch(ours) > graphs_in_a_batch(plain)


@pytest.mark.parametrize(("memory", "rows"), [("100kB", 55), ("300kB", 527), ("500kB", 961)])
def test_a_budget_keeps_its_window_since_saved_states_depend_on_it(tables, memory, rows):
    state = Batches.from_table(out=tables, batch_size=16, memory=memory).state_dict()
    assert state["window_rows"] == rows


@pytest.mark.parametrize("is_older", [False, True])
def test_a_state_resumes_in_the_order_that_it_was_saved_in(tables, is_older):
    def fresh():
        return Batches.from_table(out=tables, batch_size=16, memory="300kB")

    first, resumed, again = (
        by_path(tables, memory="300kB") if is_older else fresh(),
        fresh(),
        fresh(),
    )
    steps = iter(first)
    list(islice(steps, 5))
    resumed.load_state_dict(first.state_dict())
    rest = list(islice(resumed, 3))
    again.load_state_dict(resumed.state_dict())
    assert_array_equal(joined([*rest, *again], "x"), joined(steps, "x"))


def test_an_older_state_reaches_persistent_workers(tables):
    needs.extra("torch")
    first = by_path(tables, memory="300kB")
    next(steps := iter(first))
    command = [sys.executable, "-c", WORKERS, tables, json.dumps(first.state_dict())]
    assert json.loads(subprocess.check_output(command)) == [batch["y"].tolist() for batch in steps]
