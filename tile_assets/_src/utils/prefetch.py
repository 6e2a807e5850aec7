"""Running calls ahead of their consumer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

AT_ONCE = 16


def prefetch(
    function: Callable[[Item], Result], items: Iterable[Item], at_once: int = AT_ONCE
) -> Iterator[Result]:
    """Like `map`, with several calls at once to hide latency. It holds only their results."""
    started: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(at_once) as threads:
        for item in items:
            started.append(threads.submit(function, item))
            if len(started) >= at_once:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
