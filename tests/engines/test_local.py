import operator
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest

from tests.building import assert_same_tables, build
from tests.needs import SAMPLE
from tile_assets import TileAssetsError
from tile_assets._src.engines.local_engine import LocalEngine
from tile_assets._src.utils.machine import available_cores


def test_running_tasks_stay_within_the_budget_and_an_oversized_one_runs_alone():
    running, seen, pair = [], [], threading.Barrier(2)

    def work(size):
        running.append(size)
        if size == 40:
            pair.wait(60)
        seen.append(list(running))
        running.remove(size)

    sizes = [40, 40, 70, 500, 70, 40, 40]
    assert sorted(
        size for size, _ in LocalEngine(4, 100).map(work, sizes, lambda size: size)
    ) == sorted(sizes)
    assert all(sum(together) <= 100 or together == [500] for together in seen)


@pytest.fixture
def engine():
    with closing(LocalEngine(2)) as engine:
        engine.start_processes()
        yield engine


@pytest.mark.slow
def test_worker_processes_build_the_same_tables_as_threads(out, sample_out, monkeypatch):
    monkeypatch.setattr("tile_assets._src.engines.local_engine._MANY_TASKS", 0)
    monkeypatch.setattr("tile_assets._src.engines.local_engine._MUCH_MEMORY", 0)
    monkeypatch.setattr("tile_assets._src.build.task._ShardMaker", None)  # In this process alone.
    build(SAMPLE, out, workers=2)
    assert_same_tables(out, sample_out)


def test_a_workers_error_and_its_death_both_reach_the_caller(engine):
    assert {pid for _, pid in engine.map(operator.call, [os.getpid] * 4)}.isdisjoint({os.getpid()})
    with pytest.raises(FileNotFoundError, match="nowhere"):
        list(engine.map(os.stat, ["nowhere"]))
    with pytest.raises(TileAssetsError, match="cannot be sent to a worker"):
        list(engine.map(id, [threading.Lock()]))
    with pytest.raises(OSError, match="worker process died"):
        list(engine.map(signal.raise_signal, [signal.SIGKILL]))
    assert list(engine.map(abs, [-1])) == [(-1, 1)]


def test_workers_end_when_their_parent_is_killed():
    script = (
        "from tile_assets._src.engines.local_engine import LocalEngine; engine = LocalEngine(2)\n"
    )
    script += "engine.start_processes(); list(engine.map(abs, [1])); print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) >= 2
        parent.kill()
        # The workers share its pipes, so this returns only once they have gone too.
        assert parent.communicate(timeout=60) == (b"", b"")


def test_the_default_number_of_workers_keeps_to_a_cpu_limit(monkeypatch):
    """loky reads this variable where it reads a container's quota, and affinity shows neither."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    threads = LocalEngine().map(lambda _: threading.get_ident(), range(200))
    assert available_cores() == len({thread for _, thread in threads}) == 1
