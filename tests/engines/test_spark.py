"""Builds on a real Spark cluster, whose executors are processes of their own."""

import subprocess
import sys
import zipfile
from contextlib import suppress

import polars as pl
import psutil
import pytest

from tests import needs
from tests.building import (
    assert_same_tables,
    build,
    later,
    run,
    stamps,
    table_files,
)
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_path, tile_source
from tile_assets import scan
from tile_assets._src.build.progress import TerminalReporter
from tile_assets._src.engines.executors import package_archive
from tile_assets._src.engines.local_engine import LocalEngine

pytestmark = pytest.mark.slow

SPARK_TYPES = {
    "String": "string",
    "Int8": "tinyint",
    "Int32": "int",
    "Int64": "bigint",
    "Float32": "float",
    "Float64": "double",
    "Boolean": "boolean",
    "Binary": "binary",
    "List(Int32)": "array<int>",
}


def executors():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "--executor-id" in process.cmdline():
                found.append(process)
    return found


def test_a_build_survives_a_killed_executor_and_equals_a_local_one(
    spark, source, out, tmp_path, small_shards, monkeypatch
):
    def kill_after_the_first_shard(reporter, label, done, total):
        if done == 1 and not killed:
            killed.append(executors()[0])
            killed[0].kill()

    killed = []
    monkeypatch.setattr(TerminalReporter, "progress", kill_after_the_first_shard)
    save(layout_path(tile_source(source, 10, 2), "x"), layout_arrays())
    build(source, out, engine="spark")
    assert killed[0] not in executors()

    build(source, tmp_path / "local")
    assert_same_tables(out, tmp_path / "local")
    assert build(source, out).rebuilt == {}


def test_spark_finds_a_local_build_current_and_reports_bad_files_alike(spark, source, out):
    build(tile_source(source, 2, 1), out)
    before = stamps(out)
    tile_path(source, "train_000").touch()
    tile_path(source, "bad", "valid").write_text("<html>")
    printed = invoke("build", "--out", out, "--engine", "spark", code=1)
    assert "valid/bad.npz: it is an HTML" in printed
    assert "Traceback" not in printed
    assert stamps(out) == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_what_executors_lack_is_named_before_any_work(source, out, tmp_path):
    """Their Python has another NumPy and no isal, and the driver's /proc/self is not theirs."""
    needs.extra("pyspark")
    needs.program("java")
    bare = tmp_path / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    (record := next(bare.glob("lib/*/site-packages")) / "numpy-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: numpy\nVersion: 1.0\n")
    tile_source(source)
    settings = [
        f"spark.pyspark.python={bare}/bin/python",
        "spark.driver.host=127.0.0.1",
        "spark.executor.memory=512m",
        "spark.ui.enabled=false",
    ]
    flags = ["--engine", "spark", "--master", "local-cluster[1,1,512]"]
    flags += [f"--spark-conf={setting}" for setting in settings]
    printed = run(
        "build",
        "--source",
        "/proc/self/cwd/source",
        "--out",
        out,
        *flags,
        cwd=tmp_path,
        code=1,
    )
    assert "has numpy 1.0, but the driver has 2." in printed
    assert "lacks isal" in printed
    assert "cannot read /proc/self/cwd/source/tile/xla" in printed
    assert "imports tile-assets" not in printed, "the package did not reach the executors"
    assert table_files(out) == []


def test_spark_reads_every_table_with_its_types_and_split_as_a_partition_column(spark, sample_out):
    folders = [*sample_out.glob("tile_xla/*"), *sample_out.glob("layout_xla_random/*")]
    assert len(folders) == 21
    for folder in folders:
        frame, expected = spark.read.parquet(str(folder)), pl.read_parquet(folder)
        assert frame.dtypes == [(name, SPARK_TYPES[str(t)]) for name, t in expected.schema.items()]
        compared = list(dict.fromkeys([*expected.columns[:2], *expected.columns[-2:]]))
        rows = frame.where("split = 'train'").select(compared).collect()
        wanted = expected.filter(split="train").select(compared).rows()
        assert sorted(map(repr, map(tuple, rows))) == sorted(map(repr, wanted))


def test_a_feature_and_its_helpers_reach_executors_that_cannot_import_them(
    spark, source, out, tmp_path, monkeypatch
):
    (tmp_path / "driver_helpers.py").write_text("def doubled(column):\n    return 2 * column\n")
    (tmp_path / "driver_project.py").write_text(
        "import driver_helpers as helpers, polars as pl, tile_assets as ta\n"
        "@ta.feature(per='graph')\n"
        "def twice(node):\n"
        "    return node.group_by('file_id').agg(twice=helpers.doubled(pl.len()))\n"
        "project = ta.Project('source', 'out', features=[twice])\n"
    )
    tile_source(source, 2, 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    invoke("build", "--project", "driver_project:project", "--engine", "spark")
    assert set(scan("training", out=out).collect()["twice"]) == {12}


def test_every_task_run_twice_does_no_harm(source, out, tmp_path, small_shards, monkeypatch):
    def twice(engine, function, tasks, memory=None):
        for task, result in once(engine, function, tasks, memory):
            yield task, result
            function(task)  # A straggler, which finishes after its twin was taken.

    once = LocalEngine.map
    build(tile_source(source, 5), tmp_path / "once")
    monkeypatch.setattr(LocalEngine, "map", twice)
    build(source, out)
    assert_same_tables(out, tmp_path / "once")


def test_the_packages_archive_has_the_same_bytes_whenever_it_is_made(monkeypatch):
    first = package_archive.__wrapped__()
    later(monkeypatch, 3600, zipfile)
    assert package_archive.__wrapped__().read_bytes() == first.read_bytes()


def test_missing_pyspark_or_java_says_what_to_install(source, out, monkeypatch):
    arguments = ("build", "--source", tile_source(source), "--out", out, "--engine", "spark")
    assert "Write KEY=VALUE" in invoke(*arguments, "--spark-conf", "cores", code=1)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyspark", None)
        assert "pip install '.[spark]'" in invoke(*arguments, code=1)
    needs.extra("pyspark")
    monkeypatch.setenv("JAVA_HOME", str(source))
    assert "apt-get install default-jre-headless" in invoke(*arguments, code=1)
