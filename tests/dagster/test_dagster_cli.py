"""The commands that the manual gives for CI, with no daemon."""

import os
import subprocess

import dagster as dg
import pytest

from tests.building import assert_same_tables, command, run
from tests.npz_files import layout_arrays, layout_path, save, tile_path, tile_source
from tile_assets import scan

pytestmark = pytest.mark.slow

MATERIALIZE = ("asset", "materialize", "-m", "tile_assets.definitions", "--select")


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
    save(layout_path(source, "x"), layout_arrays())
    printed = run(
        *MATERIALIZE,
        "group:tile_xla,group:layout_xla_random",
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


def test_the_variable_names_a_project_and_two_splits_build_at_once(
    environment, source, out, tmp_path
):
    """Each split's feature waits until the other's has started."""
    (tmp_path / "mine.py").write_text(
        "import pathlib, time, polars as pl, tile_assets as ta\n"
        "pl.DataFrame({'a': [1]}).group_by('a').len()  # Whatever forked after this would hang.\n"
        "@ta.feature(per='graph')\n"
        "def met(node):\n"
        "    pathlib.Path(node['file_id'][0][:5] + '.started').touch()\n"
        "    for _ in range(2400):\n"
        "        if len(started := list(pathlib.Path().glob('*.started'))) < 2:\n"
        "            time.sleep(0.05)\n"
        "    return node.group_by('file_id').agg(met=len(started))\n"
        "project = ta.Project(features=[met])\n"
    )
    one_split = (*MATERIALIZE, "group:tile_xla", "--partition")
    options = {"env": environment | {"TILE_ASSETS_PROJECT": "mine:project"}, "cwd": tmp_path}
    dg.DagsterInstance.from_config(str(tmp_path)).dispose()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command(*one_split, "train", module="dagster"), **options, **quiet
    ) as train:
        run(*one_split, "valid", module="dagster", **options)
    assert train.returncode == 0
    rows = scan("training", out=out).select("split", "met").unique().collect().rows()
    assert sorted(rows) == [("train", 2), ("valid", 2)]


def test_an_output_whose_name_looks_like_a_url_keeps_its_history_inside(source, tmp_path):
    out, cache = tmp_path / "a?b%20c", {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    run("sync", "--source", tile_source(source), "--out", out, env=os.environ | cache)
    assert (out / "_state/dagster/history/runs.db").exists()
    assert sorted(os.listdir(tmp_path)) == [out.name, "cache", "source"]
