"""Operations on local files that the standard library lacks."""

import ctypes
import errno
import fcntl
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tile_assets._src.errors import TileAssetsError

_FICLONE = 0x40049409  # Linux's ioctl for a reflink.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def share_with_group(path: Path) -> None:
    """In a group-writable folder, give that group the same access to a file or folder of ours.

    Otherwise one user's umask or primary group would lock the others out.
    """
    folder = path.parent.stat()
    if not folder.st_mode & stat.S_IWGRP or folder.st_mode & stat.S_ISVTX:  # Like /tmp.
        return
    # The file may be another user's, or the file system may have no modes.
    with suppress(OSError):
        own = path.lstat()
        if stat.S_ISLNK(own.st_mode):
            return
        if own.st_gid != folder.st_gid:
            os.chown(path, -1, folder.st_gid)
        path.chmod(stat.S_IMODE(own.st_mode) | (own.st_mode & stat.S_IRWXU) >> 3)


def copy_file(source: Path, target: Path) -> None:
    """Make an independent copy. It shares the disk's blocks where the file system has reflinks."""
    try:
        with source.open("rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)
    share_with_group(target)


def fsync(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # Some mounts cannot do it for a folder.
            raise
    finally:
        os.close(descriptor)


def swap_folders(first: Path, second: Path) -> bool:
    """Exchange two folders in one step. Returns False if the file system cannot."""
    libc, paths = ctypes.CDLL(None, use_errno=True), (os.fsencode(first), os.fsencode(second))
    if sys.platform == "darwin":
        failed = libc.renamex_np(*paths, _RENAME_EXCHANGE)
    elif hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code), str(second))
    return not failed


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


@contextmanager
def file_lock(path: Path, on_wait: Callable[[], None] | None) -> Iterator[None]:
    """Hold a lock that ends with its process. Unlike `filelock`'s, it leaves no file behind."""
    while True:
        with _open_lock(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if on_wait:
                    on_wait()
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
                    raise
                raise TileAssetsError(
                    f"{path.parent} is on a file system without locks, where two commands could "
                    "undo each other's work. Write to a local disk or a bucket, and copy the "
                    "result here. A copy of an output can be read without locks."
                ) from None
            is_current = False
            with suppress(FileNotFoundError):  # The holder that we waited for removed it.
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            if is_current:
                try:
                    yield
                finally:
                    with suppress(FileNotFoundError, PermissionError):
                        path.unlink()
                return


def _open_lock(path: Path) -> IO[bytes]:
    try:
        file: IO[bytes] = path.open("ab")
    except PermissionError:  # Another user's. Only NFS needs write access for a lock.
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))
    share_with_group(path)
    return file
