"""Finds the Parquet files that a path, folder or glob means."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.parquet.table_formats import live_files
from tile_assets._src.storage.uri import Location, StoragePath, is_location, resolve_uri

FolderKeys = dict[str, str | None]

_SUFFIXES = (".parquet", ".parq", ".pq")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def find_files(path: Location | Sequence[Location]) -> dict[StoragePath, FolderKeys]:
    """Find each file once, in a fixed order, with the `key=value` folders above it."""
    found: dict[StoragePath, tuple[StoragePath, FolderKeys]] = {}
    for location in [path] if isinstance(path, str) or not isinstance(path, Iterable) else path:
        if not is_location(location):
            raise TileAssetsError(
                f"Batches reads paths, and got a {type(path).__name__} that is not made of them. "
                "Write the data as Parquet, and pass a file, folder or glob."
            )
        text = os.fspath(location) if isinstance(location, os.PathLike) else str(location)
        if text.startswith("file:/") and not urlsplit(text).netloc:
            text = unquote(urlsplit(text).path)  # As table formats list their files.
        root, matches = _expand(resolve_uri(text))
        files = sorted((file for match in matches for file in _within(match, root)), key=_natural)
        if files != [root]:  # A file that the user names is always read.
            files = live_files(files)
        if not files:
            raise TileAssetsError(f"There is no Parquet file at {text}. Check the path.")
        for file in files:
            found.setdefault(file.resolve(), (file, _folder_keys(file, root)))
    if not found:
        raise TileAssetsError("The list of paths is empty. Name a Parquet file, folder or glob.")
    return dict(found.values())


def _expand(path: StoragePath) -> tuple[StoragePath, list[StoragePath]]:
    """Return the part that exists as written, and the matches that are not hidden by accident."""
    root, matches = path.expand()

    def is_hidden(each: StoragePath) -> bool:
        return any(map(_is_hidden, each.parts[len(root.parts) :]))

    return root, [each for each in matches if is_hidden(path) or not is_hidden(each)]


def _within(
    path: StoragePath, root: StoragePath, above: tuple[StoragePath, ...] = ()
) -> Iterator[StoragePath]:
    if not path.is_dir():
        if path == root or path.suffix.lower() in _SUFFIXES or _starts_as_parquet(path):
            yield path
    elif (real := path.resolve()) not in above:
        for child in path.iterdir():
            if not _is_hidden(child.name):
                yield from _within(child, root, (*above, real))


def _is_hidden(name: str) -> bool:
    """Whether Spark would skip it: `_SUCCESS`, `_temporary` or `.crc`, but not `_key=value`."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _starts_as_parquet(path: StoragePath) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"PAR1", b"PARE")  # The second is encrypted.


def _natural(path: StoragePath) -> tuple[list[str | int], str]:
    """Return a sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)


def _folder_keys(file: StoragePath, root: Any) -> FolderKeys:
    pairs = (name.split("=", 1) for name in file.relative_to(root).parts[:-1] if "=" in name)
    return {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, text in pairs}
