"""This machine's cache of fetched objects and graph arrays. A lost file is made again."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.utils.machine import spill_folder

_HOUR = 3600
_OURS = re.compile(r"[0-9a-f]{64}|[0-9a-f]{24}(\.footer|\.arrays)?|\.[0-9a-f]{32}\.draft")
_KEPT_SECONDS, _KEPT_BYTES = 7 * 24 * _HOUR, 20 * 10**9


def own_folder() -> LocalPath:
    """Return this user's folder on a local disk. It outlasts a reboot where that is possible."""
    folder = LocalPath(spill_folder(), f"tile-assets-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def cache_folder() -> LocalPath:
    if chosen := os.environ.get("TILE_ASSETS_CACHE"):
        folder = LocalPath(chosen).expanduser().absolute()
        folder.make_folder()
        return folder
    return own_folder()


def objects_folder() -> LocalPath:
    folder = cache_folder() / "objects"
    if not os.access(folder, os.W_OK) and folder.exists():  # It is another user's.
        return folder.with_name(f"objects-{os.getuid()}")
    return folder


def cached_object(name: str) -> LocalPath:
    return use_cached(objects_folder() / name)


def use_cached(path: LocalPath) -> LocalPath:
    """Mark a cached file as used now, so that it is not evicted. It need not exist."""
    _evict_once(path.parent)
    with suppress(FileNotFoundError, PermissionError):
        if time.time() - path.stat().st_mtime > _HOUR:
            os.utime(path)
    return path


@contextmanager
def writing_cached(path: LocalPath) -> Iterator[LocalPath]:
    """As `atomic_write`, but without waiting for the disk: whoever reads the file checks it."""
    with path.parent.temp_file() as draft:
        yield draft
        draft.move_to(path)


@cache
def _evict_once(folder: LocalPath) -> None:
    """Remove the least recently used files. One used within a day stays, as it may be open."""
    found, total, now = [], 0, time.time()
    for path in folder.glob("*"):
        if _OURS.fullmatch(path.name):
            with suppress(OSError):
                status = path.status()
                found.append((now - status.modified, status.size, path))
    for age, size, path in sorted(found):
        total += size
        if age > _KEPT_SECONDS or (total > _KEPT_BYTES and age > 24 * _HOUR):
            with suppress(OSError):
                path.unlink()
