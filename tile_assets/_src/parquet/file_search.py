"""Finds the Parquet files that a path, folder or glob means."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.parquet.table_formats import live_files
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.files import Location, StoragePath, resolve_uri

FolderKeys = dict[str, str | None]

_SUFFIXES = (".parquet", ".parq", ".pq")
_WILDCARD = re.compile(r"[*?\[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def find_files(path: Location | Sequence[Location]) -> dict[StoragePath, FolderKeys]:
    """Each file once, in a fixed order, with the `key=value` folders on the way to it."""
    found: dict[StoragePath, tuple[StoragePath, FolderKeys]] = {}
    for location in [path] if isinstance(path, str) or not isinstance(path, Iterable) else path:
        if not isinstance(location, str | os.PathLike | BucketPath):
            raise TileAssetsError(
                f"Batches reads paths, and got a {type(path).__name__} that is not made of them. "
                "Write the data as Parquet, and pass a file, folder or glob."
            )
        text = str(location) if isinstance(location, BucketPath) else os.path.expanduser(location)
        if text.startswith("file:/") and not urlsplit(text).netloc:
            text = unquote(urlsplit(text).path)  # As table formats list their files.
        place = resolve_uri(text)
        root, matches = (
            _expand(Path(text).absolute()) if isinstance(place, Path) else _listed(place)
        )
        files = sorted((file for match in matches for file in _within(match, root)), key=_natural)
        if files != [root]:  # Whoever names a file knows it to be live.
            files = live_files(files)
        if not files:
            raise TileAssetsError(f"There is no Parquet file at {text}. Check the path.")
        for file in files:
            found.setdefault(file.resolve(), (file, _folder_keys(file, root)))
    if not found:
        raise TileAssetsError("The list of paths is empty. Name a Parquet file, folder or glob.")
    return dict(found.values())


def _expand(path: Path) -> tuple[Path, list[Path]]:
    """The part that exists as written, which is never taken for a pattern, and the matches."""
    root = next(part for part in (path, *path.parents) if os.path.exists(part))
    if root == path:
        return root, [path]
    pattern = str(path.relative_to(root))
    if not _WILDCARD.search(pattern):
        return root, []
    names = glob.glob(pattern, root_dir=root, recursive=True)
    wants_hidden = any(map(_is_hidden, Path(pattern).parts))
    return root, [
        root / name for name in names if wants_hidden or not any(map(_is_hidden, Path(name).parts))
    ]


def _listed(path: BucketPath) -> tuple[BucketPath, list[BucketPath]]:
    """As `_expand`. Each match knows its size and ETag, from one listing."""
    if path.is_file():
        return path, [path.pinned()]
    is_pattern = _WILDCARD.search(path.key) and not path.is_dir()
    root = next(
        p for p in (path, *path.parents) if not (is_pattern and _WILDCARD.search(p.key))
    ).listed()
    if root == path:
        return root, [root] * root.is_dir()
    pattern = path.relative_to(root)
    wants_hidden = any(map(_is_hidden, pattern.parts))
    found = root.glob(str(pattern))
    return root, [
        p for p in found if wants_hidden or not any(map(_is_hidden, p.relative_to(root).parts))
    ]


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
    """As for Spark: `_SUCCESS`, `_temporary` and `.crc` files, but not a `_key=value` folder."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _starts_as_parquet(path: StoragePath) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in (b"PAR1", b"PARE")  # The second is encrypted.


def _natural(path: StoragePath) -> tuple[list[str | int], str]:
    """Sorts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)


def _folder_keys(file: StoragePath, root: Any) -> FolderKeys:
    pairs = (name.split("=", 1) for name in file.relative_to(root).parts[:-1] if "=" in name)
    return {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, text in pairs}
