"""Paths, hashes, and the one way each to replace a file and to take a lock."""

import fcntl
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from tile_assets._errors import TileAssetsError

Location = str | os.PathLike[str]


def absolute(path: Location) -> Path:
    """Symlinks are kept, so that a remembered link follows its target when that changes."""
    if not isinstance(path, str | os.PathLike):
        raise TileAssetsError(f"{path!r} is not a path. Give a string or a pathlib.Path.")
    if re.match(r"[a-z][a-z0-9]+:/", os.fspath(path)):
        raise TileAssetsError(
            f"{path} is a URL, and only local or mounted folders work. Mount it, or copy the "
            "files with another tool."
        )
    expanded = Path(os.path.expanduser(path))
    return expanded.resolve() if ".." in expanded.parts else expanded.absolute()


def signature(stat: os.stat_result) -> str:
    """Equal signatures mean equal content. No copy can restore a change time or an inode."""
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"


def content_hash(file: BinaryIO) -> str:
    return "sha256:" + hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def bytes_hash(content: bytes) -> str:
    return content_hash(io.BytesIO(content))


def digest(*values: object) -> str:
    """A short, stable name for some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def flush(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A name of its own to write under. Whatever is left there at the end is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}.draft"
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """A draft that takes the place of `path` in one step, if the block succeeds."""
    with drafting(drafts or path.parent) as draft:
        yield draft
        flush(draft)
        draft.replace(path)


def create(path: Path, content: bytes, drafts: Path) -> bool:
    """Write a file whole, unless there is one already."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(drafts) as draft:
        draft.write_bytes(content)
        flush(draft)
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


@contextmanager
def locked(path: Path, on_wait: Callable[[], None] | None = None) -> Iterator[None]:
    """A lock that ends with its process. Unlike `filelock`'s, it leaves no file behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a") as file:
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
                    path.unlink(missing_ok=True)
                return
