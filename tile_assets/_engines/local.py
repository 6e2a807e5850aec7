"""Map over shards in this process."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

DEFAULT_MEMORY = 2 * 10**9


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
    """Threads: inflating, hashing, NumPy and Polars all work without the GIL."""

    workers: int | None = None
    budget: int = DEFAULT_MEMORY
    """Bytes for all running tasks. A task that needs more runs alone."""

    def prepare(self, readable: Sequence[Path], writable: Sequence[Path]) -> None:
        """Threads see what their process sees."""

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        memory: Callable[[Task], int] | None = None,
    ) -> Iterator[tuple[Task, Result]]:
        workers = self.workers or available_cores()
        waiting = deque((task, memory(task) if memory else 0) for task in tasks)
        running: dict[Future[Result], tuple[Task, int]] = {}

        def fill(pool: ThreadPoolExecutor) -> None:
            while waiting and len(running) < workers:
                in_use = sum(needed for _, needed in running.values())
                if running and in_use + waiting[0][1] > self.budget:
                    return
                entry = waiting.popleft()
                running[pool.submit(function, entry[0])] = entry

        with ThreadPoolExecutor(workers) as pool:
            fill(pool)
            while running:
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                task, _ = running.pop(future)
                result = future.result()
                fill(pool)  # Before yielding, so that workers stay busy while the caller publishes.
                yield task, result
