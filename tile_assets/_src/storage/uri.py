"""Resolve a user's location to a path of the right back end."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeGuard

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.utils.prefetch import AT_ONCE, Item, Result, prefetch

StoragePath = LocalPath | BucketPath
Location = str | os.PathLike[str] | BucketPath

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")


def is_location(value: object) -> TypeGuard[Location]:
    return isinstance(value, str | os.PathLike | BucketPath)


def resolve_uri(location: Location) -> StoragePath:
    """Return an absolute local path, or a key in a bucket.

    Symlinks are kept, so that a saved link follows its target when that changes.
    """
    if not is_location(location):
        raise TileAssetsError(f"{location!r} is not a path. Give a string or a pathlib.Path.")
    if isinstance(location, BucketPath):
        return location
    if _URL.match(os.fspath(location)):  # `pathlib` may have made `s3://` into `s3:/`.
        return BucketPath.parse(os.fspath(location))
    path = LocalPath(os.path.expanduser(location))
    return path.resolve() if ".." in path.parts else path.absolute()


def resolve_local(location: Location) -> LocalPath:
    path = resolve_uri(location)
    if not isinstance(path, LocalPath):
        raise TileAssetsError(
            f"{path} is in a bucket, and this needs a local path. Give one, and copy the files "
            "with another tool."
        )
    return path


def is_within(path: StoragePath, folder: StoragePath) -> bool:
    return path.parts[: len(folder.parts)] == folder.parts


def map_requests(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    where: StoragePath,
    at_once: int = AT_ONCE,
) -> Iterator[Result]:
    """As `map`. On remote storage, several calls run at once to hide their latency."""
    return prefetch(function, items, at_once) if where.is_remote else map(function, items)


@contextmanager
def writing_result(path: Location) -> Iterator[Path]:
    """As `atomic_write`, for a file that the user has named. A failure says to name another."""
    try:
        with resolve_uri(path).atomic_write() as draft:
            yield draft
    except OSError as error:
        raise TileAssetsError(f"{path} cannot be written: {error}. Name another file.") from None
