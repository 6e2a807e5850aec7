"""Python's garbage collector, in the processes that are ours: the command and its workers."""

import atexit
import gc


def collect_garbage_rarely() -> None:
    """Avoid scanning the many objects that imports make, which costs a tenth of an idle build."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
