import operator
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from tests.building import assert_same_tables, refresh_all
from tests.needs import SAMPLE
from tile_assets._engines.local import LocalEngine
from tile_assets._engines.processes import POOL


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


def test_worker_processes_build_the_same_tables_as_threads(out, sample_out):
    engine = LocalEngine(2)
    engine.expect(100, "tile_assets")
    assert {pid for _, pid in engine.map(operator.call, [os.getpid] * 4)}.isdisjoint({os.getpid()})
    refresh_all(SAMPLE, out, engine=engine)
    assert_same_tables(out, sample_out)


def test_a_workers_error_and_its_death_both_reach_the_caller():
    with pytest.raises(FileNotFoundError, match="nowhere"):
        POOL.call(os.stat, "nowhere")
    with pytest.raises(OSError, match="died with status -9"):
        POOL.call(signal.raise_signal, signal.SIGKILL)
    assert POOL.call(abs, -1) == 1


def test_workers_end_when_their_parent_is_killed():
    script = "from tile_assets._engines.processes import POOL\n"
    script += "POOL.warm(2, 'os'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.kill()
        # The workers share its stderr, so this returns only once they have gone too.
        assert parent.communicate(timeout=60) == (b"", b"")
