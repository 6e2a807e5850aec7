"""Map over shards on this machine."""

import os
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

DEFAULT_MEMORY = 2 * 10**9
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
    """Threads for a little work, and processes, which share no GIL, once they pay for their start."""

    workers: int | None = None
    budget: int = DEFAULT_MEMORY
    """Bytes for all running tasks. A task that needs more runs alone."""

    def prepare(self, readable: Sequence[Path], writable: Sequence[Path]) -> None:
        """Our workers see what we see."""

    def expect(self, tasks: int, preload: str) -> None:
        """Start the processes early, if this many tasks will call for them."""
        workers = min(self.workers or available_cores(), self.budget // (3 * OVERHEAD))
        if workers > 1 and tasks >= _MANY_TASKS:
            POOL.warm(workers, preload)

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        memory: Callable[[Task], int] | None = None,
    ) -> Iterator[tuple[Task, Result]]:
        workers = self.workers or available_cores()
        waiting = deque((task, memory(task) if memory else 0) for task in tasks)
        # The memory that tasks need is also a fair measure of their work.
        heavy = len(tasks) >= _MANY_TASKS and sum(needed for _, needed in waiting) >= _MUCH_MEMORY
        overhead, call = 0, function
        if workers > 1 and (heavy or POOL.is_warm):
            overhead, call = OVERHEAD, partial(POOL.call, function)
        running: dict[Future[Result], tuple[Task, int]] = {}

        def fill(pool: ThreadPoolExecutor) -> None:
            while waiting and len(running) < workers:
                in_use = sum(needed + overhead for _, needed in running.values())
                if running and in_use + overhead + waiting[0][1] > self.budget:
                    return
                entry = waiting.popleft()
                running[pool.submit(call, entry[0])] = entry

        with ThreadPoolExecutor(workers) as pool:
            fill(pool)
            while running:
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                task, _ = running.pop(future)
                result = future.result()
                fill(pool)  # Before yielding, so that workers stay busy while the caller publishes.
                yield task, result
