"""Paths, hashes, and the one way each to replace a file and to take a lock."""

import errno
import fcntl
import hashlib
import io
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.bucket_path import BucketPath, ObjectStat
from tile_assets._src.storage.client import prefetch
from tile_assets._src.utils.machine import own_folder

Location = str | os.PathLike[str] | BucketPath
StoragePath = Path | BucketPath
Stat = os.stat_result | ObjectStat

_CONFLICTS = 10
_FICLONE = 0x40049409  # Linux's ioctl for a reflink.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")


def resolve_uri(path: Location) -> StoragePath:
    """A local path or a key in a bucket. `pathlib` would have made `s3://` into `s3:/`."""
    if isinstance(path, str | os.PathLike) and _URL.match(os.fspath(path)):
        return BucketPath.parse(os.fspath(path))
    return path if isinstance(path, BucketPath) else resolve_local(path)


def resolve_local(path: Location) -> Path:
    """Symlinks are kept, so that a remembered link follows its target when that changes."""
    if not isinstance(path, str | os.PathLike | BucketPath):
        raise TileAssetsError(f"{path!r} is not a path. Give a string or a pathlib.Path.")
    if isinstance(path, BucketPath) or _URL.match(os.fspath(path)):
        raise TileAssetsError(
            f"{resolve_uri(path)} is in a bucket, and this needs a local path. Give one, and copy "
            "the files with another tool."
        )
    expanded = Path(os.path.expanduser(path))
    return expanded.resolve() if ".." in expanded.parts else expanded.absolute()


def is_within(path: StoragePath, folder: StoragePath) -> bool:
    return path.parts[: len(folder.parts)] == folder.parts


def signature(status: Stat) -> str:
    """Equal signatures mean equal content. No copy can restore a change time or an inode."""
    if isinstance(status, ObjectStat):
        return f"{status.st_size}:{status.e_tag or status.st_mtime}"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def content_hash(file: IO[bytes]) -> str:
    return "sha256:" + hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def bytes_hash(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def digest(*values: object) -> str:
    """A short, stable name for some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def fsync(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def share_with_group(path: Path) -> None:
    """In a group-writable folder, give that group the same access to a file or folder of ours.

    Otherwise one user's umask or primary group would lock the others out.
    """
    folder = path.parent.stat()
    if not folder.st_mode & stat.S_IWGRP or folder.st_mode & stat.S_ISVTX:  # As /tmp is.
        return
    # The file may be another user's, or the file system may have no modes.
    with suppress(OSError):
        own = path.lstat()
        if stat.S_ISLNK(own.st_mode):
            return
        if own.st_gid != folder.st_gid:
            os.chown(path, -1, folder.st_gid)
        path.chmod(stat.S_IMODE(own.st_mode) | (own.st_mode & stat.S_IRWXU) >> 3)


def make_folder(folder: StoragePath) -> None:
    """Create a folder and its parents, each shared as the one above it is."""
    if isinstance(folder, Path) and not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        share_with_group(folder)


def copy_file(source: Path, target: Path) -> None:
    """Make an independent copy. It shares the disk's blocks where the file system has reflinks."""
    try:
        with source.open("rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)
    share_with_group(target)


def files_below(folder: Path) -> Iterator[Path]:
    """Yield all but the folders, at every depth. Only a folder that is absent counts as empty."""
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        if folder.is_symlink() or folder.is_file():
            raise
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from files_below(Path(entry.path))
        else:
            yield Path(entry.path)


@contextmanager
def temp_file(folder: Path) -> Iterator[Path]:
    """A name of its own to write under. Whatever is left there at the end is removed."""
    make_folder(folder)
    draft = folder / f".{uuid.uuid4().hex}.draft"
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: StoragePath, drafts: StoragePath | None = None) -> Iterator[Path]:
    """A draft that takes the place of `path` in one step, if the block succeeds."""
    if isinstance(path, BucketPath):
        with temp_file(own_folder()) as draft:
            yield draft
            path.write_bytes(draft)
        return
    with temp_file(drafts if isinstance(drafts, Path) else path.parent) as draft:
        yield draft
        fsync(draft)
        publish(draft, path)


def publish(draft: Path, path: Path) -> None:
    """Give a finished file its name."""
    share_with_group(draft)
    draft.replace(path)


def create(path: StoragePath, content: bytes, drafts: StoragePath) -> bool:
    """Write a file whole, unless there is one already."""
    if isinstance(path, BucketPath):
        for _ in range(_CONFLICTS):
            with suppress(FileExistsError):
                path.write_bytes(content, if_absent=True)
                return True
            with suppress(FileNotFoundError):  # S3 also refuses a put that met another under way.
                # It is ours, if a reply was lost and the put retried.
                return path.read_bytes() == content
        raise OSError(errno.EBUSY, "The server keeps reporting a conflict", str(path))
    assert isinstance(drafts, Path)
    make_folder(path.parent)
    with temp_file(drafts) as draft:
        draft.write_bytes(content)
        share_with_group(draft)
        fsync(draft)
        try:
            os.link(draft, path)
        except FileExistsError:
            return False
        except OSError:  # This file system has no hard links.
            with locked(drafts / ".creating"):
                if path.exists():
                    return False
                draft.replace(path)
    return True


def remove_folder(folder: StoragePath) -> None:
    if isinstance(folder, BucketPath):
        list(prefetch(BucketPath.unlink, folder.files()))
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(path: StoragePath, on_wait: Callable[[], None] | None = None) -> Iterator[None]:
    """A lock that ends with its process. Unlike `filelock`'s, it leaves no file behind.

    A bucket has none, so there it holds among this user's processes on this machine only.
    """
    if isinstance(path, BucketPath):
        path = own_folder() / f"{digest(str(path))}.lock"
    make_folder(path.parent)
    while True:
        with _open_lock(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if on_wait:
                    on_wait()
                fcntl.flock(file, fcntl.LOCK_EX)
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
