"""Locks that the kernel releases when their process dies."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(
    path: Path, *, shared: bool = False, on_wait: Callable[[], None] | None = None
) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        if not shared or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        # A reader may lack write access. It still shares the lock, if a writer ever made one.
        descriptor = os.open(path if path.exists() else os.devnull, os.O_RDONLY)
    try:
        if not _acquired(descriptor, shared):
            if on_wait:
                on_wait()
            while not _acquired(descriptor, shared):
                time.sleep(0.05)  # Polling, unlike a blocked call, lets Dagster cancel the run.
        yield
    finally:
        os.close(descriptor)


def _acquired(descriptor: int, shared: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
