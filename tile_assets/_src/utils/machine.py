"""This machine's cores, spare disk and processes."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


def available_cores() -> int:
    """Count the cores that this process may use, within its affinity and a container's quota."""
    from loky import cpu_count

    return int(cpu_count())


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the processes that start in the block, unless it is set."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)


def spill_folder() -> str:
    # /tmp is often held in memory, which is what we are short of.
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return os.environ.get("TMPDIR") or tempfile.gettempdir()


def _this_host() -> str:
    """Name the place in which process ids are unique.

    Containers may share a host name, but each has its own namespace of process ids.
    """
    try:
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:  # Only Linux has such namespaces.
        return socket.gethostname()


def this_process() -> str:
    return f"{_this_host()}:{os.getpid()}"


def is_running_here(process: str) -> bool:
    return process.rpartition(":")[0] == _this_host() and not has_died(process)


def has_died(process: str) -> bool:
    """Whether a process has ended. It is False for another machine's, which cannot be checked."""
    host, _, pid = process.rpartition(":")
    if host != _this_host():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
