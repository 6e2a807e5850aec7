"""Map over shards on this machine."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from tile_assets._engines.processes import OVERHEAD, POOL

Task = TypeVar("Task")
Result = TypeVar("Result")

POLL_SECONDS = 0.1
"""Once Polars has installed its signal handler, Ctrl-C no longer wakes a wait with no timeout."""
DEFAULT_MEMORY = 2 * 10**9
_A_WORKER = 300 * 10**6
_MANY_TASKS, _MUCH_MEMORY = 12, 10**9


class Engine(Protocol):
    def prepare(self, readable: Sequence[Path], writable: Sequence[Path]) -> None:
        """Fail, before any work starts, if the workers cannot run our code on these folders."""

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


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class LocalEngine:
    """Threads for a little work. Processes, which share no GIL, once they pay for their start."""

    workers: int | None = None
    budget: int | None = None
    """Bytes for all running tasks. A task that needs more runs alone."""

    def prepare(self, readable: Sequence[Path], writable: Sequence[Path]) -> None:
        """Our workers see what we see."""

    def _limits(self) -> tuple[int, int, int]:
        """How many threads, how many processes, and how many bytes."""
        workers = self.workers or available_cores()
        budget = max(DEFAULT_MEMORY, workers * _A_WORKER) if self.budget is None else self.budget
        return workers, min(workers, budget // _A_WORKER), budget

    def expect(self, tasks: int, preload: str) -> None:
        """Start the processes early, if this many tasks will call for them."""
        _, processes, _ = self._limits()
        if processes > 1 and tasks >= _MANY_TASKS:
            POOL.warm(min(processes, tasks), preload)

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        memory: Callable[[Task], int] | None = None,
    ) -> Iterator[tuple[Task, Result]]:
        workers, processes, budget = self._limits()
        waiting = deque((task, memory(task) if memory else 0) for task in tasks)
        # The memory that tasks need is also a fair measure of their work.
        heavy = len(tasks) >= _MANY_TASKS and sum(needed for _, needed in waiting) >= _MUCH_MEMORY
        call = function
        if processes > 1 and (heavy or POOL.is_warm):
            workers, call = processes, partial(POOL.call, function)
            budget -= processes * OVERHEAD
        running: dict[Future[Result], tuple[Task, int]] = {}

        def fill(pool: ThreadPoolExecutor) -> None:
            while waiting and len(running) < workers:
                in_use = sum(needed for _, needed in running.values())
                if running and in_use + waiting[0][1] > budget:
                    return
                entry = waiting.popleft()
                running[pool.submit(call, entry[0])] = entry

        pool = ThreadPoolExecutor(workers)
        try:
            fill(pool)
            while running:
                for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                    task, _ = running.pop(future)
                    result = future.result()
                    fill(pool)  # First, so that workers stay busy while the caller publishes.
                    yield task, result
        finally:
            pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))
