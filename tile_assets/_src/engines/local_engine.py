"""Map over shards on this machine."""

import errno
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from functools import cached_property
from typing import Any, Protocol, TypeVar

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.garbage_collector import collect_garbage_rarely
from tile_assets._src.utils.machine import available_cores, default_variable

Task = TypeVar("Task")
Result = TypeVar("Result")

POLL_SECONDS = 0.1
"""Once Polars has installed its signal handler, Ctrl-C no longer wakes a wait with no timeout."""

_DEFAULT_MEMORY = 2 * 10**9
_WORKER_BYTES, _IDLE_WORKER_BYTES = 300 * 10**6, 70 * 10**6
_MANY_TASKS, _MUCH_MEMORY = 12, 10**9
_ENVIRONMENT = {
    # A worker for each core.
    "POLARS_MAX_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # So that what one library or thread frees, the next can use.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    "_RJEM_MALLOC_CONF": "narenas:1",
    # Fresh pages for each shard's arrays would cost a tenth of the time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(100 << 20),
}


class Engine(Protocol):
    def prepare(
        self,
        readable: Sequence[StoragePath],
        writable: Sequence[StoragePath],
        code: Sequence[Any] = (),
    ) -> None:
        """Fail, before any work starts, if the workers cannot run our code on these folders.

        `code` has the users' functions that tasks will carry.
        """

    def start_processes(self) -> None:
        """Use worker processes from now on, since there is enough work to pay for their start."""

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        memory: Callable[[Task], int] | None = None,
    ) -> Iterator[tuple[Task, Result]]:
        """Yield each task with its result, as they finish.

        Functions, tasks and results must pickle, and a task may run more than once.
        `memory` estimates the bytes that a task needs.
        """


class LocalEngine:
    """Threads for a little work. Processes, which share no GIL, once they pay for their start.

    `budget` is the bytes for all running tasks. A task that needs more runs alone.
    """

    def __init__(self, workers: int | None = None, budget: int | None = None) -> None:
        self._given_workers, self._given_budget = workers, budget
        self._pool: Any = None

    @cached_property
    def _workers(self) -> int:
        """Counted only when there is work, since it takes a slow import."""
        return self._given_workers or available_cores()

    @property
    def _budget(self) -> int:
        default = max(_DEFAULT_MEMORY, self._workers * _WORKER_BYTES)
        return default if self._given_budget is None else self._given_budget

    @property
    def _processes(self) -> int:
        return min(self._workers, self._budget // _WORKER_BYTES)

    def prepare(
        self,
        readable: Sequence[StoragePath],
        writable: Sequence[StoragePath],
        code: Sequence[Any] = (),
    ) -> None:
        """Do nothing, since local workers see the same files and code."""

    def start_processes(self) -> None:
        """Use worker processes from now on, if the budget has room for more than one."""
        if self._processes < 2 or self._pool:
            return
        # Forking after Polars has run hangs, and `multiprocessing` would import the main module
        # again, which a script may not have guarded.
        from loky import ProcessPoolExecutor

        # After a kill, loky's resource tracker cleans up, and would warn that it had to.
        with default_variable("PYTHONWARNINGS", "ignore:resource_tracker"):
            self._pool = ProcessPoolExecutor(
                self._processes, initializer=_serve, initargs=(os.getpid(),), env=_ENVIRONMENT
            )
            self._pool.submit(int)  # The first task starts them.

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=sys.exception() is not None)
            self._pool = None

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        memory: Callable[[Task], int] | None = None,
    ) -> Iterator[tuple[Task, Result]]:
        if not tasks:
            return
        waiting = deque((task, memory(task) if memory else 0) for task in tasks)
        # The memory that tasks need is also a fair measure of their work.
        if len(tasks) >= _MANY_TASKS and sum(needed for _, needed in waiting) >= _MUCH_MEMORY:
            self.start_processes()
        workers, budget, threads = self._workers, self._budget, ThreadPoolExecutor(self._workers)
        pool: Executor = self._pool or threads
        if self._pool:
            workers, budget = self._processes, budget - self._processes * _IDLE_WORKER_BYTES
        running: dict[Future[Result], tuple[Task, int]] = {}

        def fill() -> None:
            while waiting and len(running) < workers:
                in_use = sum(needed for _, needed in running.values())
                if running and in_use + waiting[0][1] > budget:
                    return
                entry = waiting.popleft()
                running[pool.submit(function, entry[0])] = entry

        try:
            fill()
            while running:
                for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                    task, _ = running.pop(future)
                    result = future.result()
                    fill()  # First, so that workers stay busy while the caller takes the result.
                    yield task, result
        except BrokenExecutor as error:
            self.close()
            raise OSError(
                errno.ECHILD,
                "A worker process died. If memory ran out, use fewer workers, or a lower memory "
                "budget",
            ) from error
        except pickle.PicklingError as error:
            raise TileAssetsError(
                "A feature uses something that cannot be sent to a worker process, such as an "
                "open file or a lock. Make it inside the function, or build with one worker."
            ) from error
        finally:
            # Ctrl-C, or a run that is cancelled, does not wait for the running tasks.
            is_interrupted = not isinstance(sys.exception(), Exception | GeneratorExit | None)
            threads.shutdown(wait=not is_interrupted)


def _serve(parent: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    collect_garbage_rarely()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=exit_with_parent, daemon=True).start()
