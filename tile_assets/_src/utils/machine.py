"""This machine's cores, spare disk and processes."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tile_assets._src.utils.hashing import digest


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


def this_host() -> str:
    """Name the place in which process ids are unique.

    A host name is not enough, since containers and cloned machines may share one.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:  # Only Linux has these.
        return socket.gethostname()
    return f"{socket.gethostname()}/{digest(boot, namespace)[:8]}"


def this_process() -> str:
    return f"{this_host()}:{os.getpid()}"


def is_running_here(process: str) -> bool:
    return process.rpartition(":")[0] == this_host() and not has_died(process)


def has_died(process: str) -> bool:
    """Whether a process has ended. It is False for another machine's, which cannot be checked."""
    host, _, pid = process.rpartition(":")
    if host != this_host():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
