"""The commands that the manual gives for CI, with no daemon."""

import os
import subprocess
import time
from contextlib import ExitStack

import dagster as dg
import pytest

from tests.building import assert_same_tables, command, refresh_all, run
from tests.npz_files import tile_path, tile_source
from tile_assets import scan
from tile_assets._store.output import Output

MATERIALIZE = ("asset", "materialize", "-m", "tile_assets.definitions", "--select")
AGGREGATES = ("opcode_counts", "node_sums", "graph_features")


@pytest.fixture
def environment(source, out, tmp_path):
    tile_source(source, 3, 1, 1)
    (tmp_path / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
    return os.environ | {
        "TILE_ASSETS_SOURCE": str(source),
        "TILE_ASSETS_OUT": str(out),
        "DAGSTER_HOME": str(tmp_path),
    }


def test_a_range_without_dagster_home_gives_the_tables_that_build_gives(
    environment, source, out, tmp_path
):
    del environment["DAGSTER_HOME"]
    printed = run(
        *MATERIALIZE,
        "group:tile_xla",
        "--partition-range",
        "train...test",
        module="dagster",
        env=environment,
    )
    assert "multiprocess executor" in printed
    run("build", "--source", source, "--out", tmp_path / "built")
    assert_same_tables(out, tmp_path / "built")


def test_one_file_converts_after_sync_and_a_bad_one_exits_non_zero(environment, source, out):
    tile_path(source, "bad").touch()
    tile_path(source, "a...b").touch()
    printed = run("sync", env=environment)
    assert "tile_xla: 6 partitions, 6 added" in printed
    assert "cannot name a partition 'train/a...b'" in printed
    one_file = (*MATERIALIZE, "group:tile_xla_files", "--partition")
    run(*one_file, "train/train_001", module="dagster", env=environment)
    assert scan("node", out=out).collect()["file_id"].to_list() == ["train_001"] * 6
    assert "bad.npz: it is empty" in run(
        *one_file, "train/bad", module="dagster", env=environment, code=1
    )


def test_the_aggregates_overlap_and_so_do_the_runs_of_two_splits(
    environment, source, out, tmp_path
):
    """Train's three aggregates are held at their locks, all at once, while valid runs through."""

    def waiting():
        runs = instance.get_runs(dg.RunsFilter(tags={"dagster/partition": "train"}))
        return {
            entry.step_key
            for run in runs
            for entry in instance.all_logs(run.run_id)
            if "Waiting for" in entry.user_message
        }

    one_split = (*MATERIALIZE, "group:tile_xla", "--partition")
    with dg.DagsterInstance.from_config(str(tmp_path)) as instance, ExitStack() as held:
        held.enter_context(
            Output(out).locking("tile_xla", {(name, "train"): False for name in AGGREGATES})
        )
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        train = subprocess.Popen(
            command(*one_split, "train", module="dagster"), env=environment, **quiet
        )
        run(*one_split, "valid", module="dagster", env=environment)
        deadline = time.monotonic() + 120
        while len(waiting()) < 3 and time.monotonic() < deadline:
            time.sleep(0.2)
        assert waiting() == {f"tile_xla__{name}" for name in AGGREGATES}
        assert train.poll() is None
    assert train.wait(120) == 0
    refresh_all(source, tmp_path / "clean", splits=["train", "valid"])
    assert_same_tables(out, tmp_path / "clean")
