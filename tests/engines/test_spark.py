"""Builds on a real standalone cluster: a master, a worker and two executors, all on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests import needs
from tests.building import (
    assert_same_tables,
    build,
    command,
    rewritten,
    run,
    stamps,
    table_files,
)
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_path, tile_source
from tile_assets import scan
from tile_assets._src.engines.local_engine import LocalEngine

pytestmark = pytest.mark.slow

SETTINGS = ["spark.ui.enabled=false", "spark.executor.cores=1", "spark.executor.memory=512m"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


class Cluster:
    def __init__(self, folder):
        import pyspark

        launcher, port = Path(pyspark.__file__).parent / "bin" / "spark-class", free_port()
        self.master = f"spark://127.0.0.1:{port}"
        self.environment = os.environ | {
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_HOME": str(launcher.parent.parent),
        }
        daemons = self.environment | {"SPARK_DAEMON_JAVA_OPTS": "-Dspark.master.rest.enabled=false"}
        roles = {
            "master.Master": ["--port", port],
            "worker.Worker": ["--cores", 2, "--work-dir", folder, self.master],
        }
        self.processes = []
        for role, options in roles.items():
            arguments = [
                launcher,
                f"org.apache.spark.deploy.{role}",
                "--host",
                "127.0.0.1",
                "--webui-port",
                free_port(),
                *options,
            ]
            with (folder / f"{role}.log").open("w") as log:
                self.processes.append(
                    subprocess.Popen(list(map(str, arguments)), env=daemons, stdout=log, stderr=log)
                )
            awaited = "ALIVE" if role == "master.Master" else "Successfully registered"
            while awaited not in (text := (folder / f"{role}.log").read_text()):
                assert self.processes[-1].poll() is None, text
                time.sleep(0.2)

    def flags(self, *settings):
        return [
            "--engine",
            "spark",
            "--master",
            self.master,
            *(f"--spark-conf={s}" for s in (*SETTINGS, *settings)),
        ]

    def newest_executor(self):
        """A worker's children also include its helpers, and the last application's executors."""
        executors = []
        for child in psutil.Process(self.processes[1].pid).children():
            with suppress(psutil.NoSuchProcess):
                if "--executor-id" in child.cmdline():
                    executors.append(child)
        return max(executors, key=psutil.Process.create_time)

    def stop(self):
        for process in self.processes:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    needs.extra("pyspark")
    needs.program("java")
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.stop()


def test_a_build_survives_a_killed_executor_and_equals_a_local_one(cluster, source, out, tmp_path):
    tile_source(source, 850, 3)
    save(layout_path(source, "x"), layout_arrays())
    speculation = (
        "spark.speculation=true",
        "spark.speculation.quantile=0.1",
        "spark.speculation.multiplier=1",
        "spark.speculation.minTaskRuntime=1ms",
    )
    arguments = command("build", "--source", source, "--out", out, *cluster.flags(*speculation))
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(arguments, env=cluster.environment, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None and not list(out.glob("_state/files/*/*")):
            time.sleep(0.01)
        cluster.newest_executor().kill()
    assert process.returncode == 0, (tmp_path / "log").read_text()

    build(source, tmp_path / "local")
    assert_same_tables(out, tmp_path / "local")
    before = stamps(out)
    build(source, out)
    assert rewritten(out, before) == []


def test_spark_finds_a_local_build_current_and_reports_bad_files_alike(cluster, source, out):
    build(tile_source(source, 2, 1), out)
    before = stamps(out)
    tile_path(source, "train_000").touch()
    tile_path(source, "bad", "valid").write_text("<html>")
    printed = run("build", "--out", out, *cluster.flags(), env=cluster.environment, code=1)
    assert "valid/bad.npz: it is an HTML" in printed
    assert "Traceback" not in printed
    assert stamps(out) == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_what_executors_lack_is_named_before_any_work(cluster, source, out, tmp_path):
    """Their Python has another NumPy and no isal, and the driver's /proc/self is not theirs."""
    bare = tmp_path / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    (record := next(bare.glob("lib/*/site-packages")) / "numpy-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: numpy\nVersion: 1.0\n")
    tile_source(source)
    flags = cluster.flags(f"spark.pyspark.python={bare}/bin/python")
    printed = run(
        "build",
        "--source",
        "/proc/self/cwd/source",
        "--out",
        out,
        *flags,
        env=cluster.environment,
        cwd=tmp_path,
        code=1,
    )
    assert "has numpy 1.0, but the driver has 2." in printed
    assert "lacks isal" in printed
    assert "cannot read /proc/self/cwd/source/tile/xla" in printed
    assert "imports tile-assets" not in printed, "the package did not reach the executors"
    assert table_files(out) == []


def test_spark_reads_every_table_with_its_types_and_split_as_a_partition_column(
    cluster, sample_out
):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("spark_reader.py"), sample_out],
        env=cluster.environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["read"] * 20, done.stderr[-2000:]


def test_a_feature_and_its_helpers_reach_executors_that_cannot_import_them(
    cluster, source, out, tmp_path
):
    (tmp_path / "helpers.py").write_text("def doubled(column):\n    return 2 * column\n")
    (tmp_path / "mine.py").write_text(
        "import helpers, polars as pl, tile_assets as ta\n"
        "@ta.feature(per='graph')\n"
        "def twice(node):\n"
        "    return node.group_by('file_id').agg(twice=helpers.doubled(pl.len()))\n"
        "project = ta.Project('source', 'out', features=[twice])\n"
    )
    tile_source(source, 2, 1)
    run(
        "build",
        "--project",
        "mine:project",
        *cluster.flags(),
        env=cluster.environment,
        cwd=tmp_path,
    )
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


def test_missing_pyspark_or_java_says_what_to_install(source, out, monkeypatch):
    arguments = ("build", "--source", tile_source(source), "--out", out, "--engine", "spark")
    assert "Write KEY=VALUE" in invoke(*arguments, "--spark-conf", "cores", code=1)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyspark", None)
        assert "pip install '.[spark]'" in invoke(*arguments, code=1)
    needs.extra("pyspark")
    monkeypatch.setenv("JAVA_HOME", str(source))
    assert "apt-get install default-jre-headless" in invoke(*arguments, code=1)
