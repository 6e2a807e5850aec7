"""Local copies of objects, for libraries that read files. One that is lost is fetched again."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.files import (
    StoragePath,
    digest,
    make_folder,
    publish,
    resolve_local,
    signature,
    temp_file,
)
from tile_assets._src.utils.machine import own_folder

_HOUR = 3600
_OURS = re.compile(r"[0-9a-f]{64}|[0-9a-f]{24}(\.footer)?|\.[0-9a-f]{32}\.draft")
_KEPT_SECONDS, _KEPT_BYTES = 7 * 24 * _HOUR, 20 * 10**9


def cache_folder() -> Path:
    if chosen := os.environ.get("TILE_ASSETS_CACHE"):
        make_folder(resolve_local(chosen))
        return resolve_local(chosen)
    return own_folder()


def mirrored(name: str) -> Path:
    """Where the copy of this name is, or would be."""
    folder = cache_folder() / "objects"
    if not os.access(folder, os.W_OK) and folder.exists():  # Another user's.
        folder = folder.with_name(f"objects-{os.getuid()}")
    path = _swept(folder) / name
    with suppress(FileNotFoundError, PermissionError):
        if time.time() - path.stat().st_mtime > _HOUR:
            os.utime(path)
    return path


@contextmanager
def mirroring(name: str) -> Iterator[Path]:
    with temp_file(mirrored(name).parent) as draft:
        yield draft
        publish(draft, mirrored(name))


def fetch(path: BucketPath, name: str) -> Path:
    with mirroring(name) as draft, draft.open("wb") as file:
        file.writelines(piece for _, piece in path.pieces(path.stat()))
    return mirrored(name)


def local_copy(path: StoragePath) -> Path:
    if isinstance(path, Path):
        return path
    copy = mirrored(digest(str(path), signature(stat := path.stat())))
    return copy if copy.exists() and copy.stat().st_size == stat.st_size else fetch(path, copy.name)


@cache
def _swept(folder: Path) -> Path:
    """What was used within a day stays whatever its size, since a reader may have it open."""
    found, total, now = [], 0, time.time()
    for path in filter(lambda path: _OURS.fullmatch(path.name), folder.glob("*")):
        with suppress(OSError):
            found.append((now - (stat := path.stat()).st_mtime, stat.st_size, path))
    for age, size, path in sorted(found):
        total += size
        if age > _KEPT_SECONDS or (total > _KEPT_BYTES and age > 24 * _HOUR):
            with suppress(OSError):
                path.unlink()
    return folder
