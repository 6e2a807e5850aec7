"""A file of a snapshot, which is checked against its hash before anyone reads it."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol, Self

from tile_assets._src.errors import DamagedError, TileAssetsError
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.hashing import content_hash
from tile_assets._src.utils.prefetch import prefetch


def fresh_hash(path: StoragePath) -> str | None:
    """Hash a file without the cache. Returns None if there is no such file."""
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        return content_hash(file)
    return None


def hash_of(path: StoragePath) -> str | None:
    """Hash a file. A process does so again only if the file may have changed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return _hash_of(path, path.status().signature)
    return None


@lru_cache(1 << 16)
def _hash_of(path: StoragePath, _: str) -> str | None:
    return fresh_hash(path)


class Conversion(Protocol):
    def __call__(self, old: LocalPath, /) -> LocalPath:
        """Return a copy of a file of an older format, in today's."""

    def changes(self, columns: Collection[str]) -> bool:
        """Whether the older file lacks any of these columns."""


@dataclass(frozen=True)
class StoredFile:
    path: StoragePath
    hash: str
    label: str
    """What users know it as."""
    snapshot: StoragePath | None = None
    """The file of the snapshot that it was opened from."""
    content_id: str = ""
    """Stands for its rows. Unlike the hash, it stays the same when the format changes."""
    convert: Conversion | None = None

    def for_columns(self, columns: Collection[str]) -> Self:
        """Return it without a conversion that these columns do not need."""
        return (
            self if self.convert and self.convert.changes(columns) else replace(self, convert=None)
        )

    @property
    def is_read_in_place(self) -> bool:
        return not (self.path.is_remote or self.convert)

    @property
    def cache_name(self) -> str:
        return self.hash.partition(":")[2]

    def verified(self) -> LocalPath:
        """Check the hash, and return a local file. For an object in a bucket, that is a copy."""
        path = self.path
        local = path.cached_as(self.cache_name)
        found = hash_of(local)
        if found != self.hash:
            found = None
            with suppress(FileNotFoundError):
                found = hash_of(path.fetch_as(self.cache_name))
        if found == self.hash:
            return self.convert(local) if self.convert else local
        if found is None and self.snapshot and not self.snapshot.exists():
            raise collected_error(int(self.snapshot.stem))
        raise DamagedError(
            f"{self.label} is damaged: {path} is {'altered' if found else 'missing'}. "
            "Run `tile-assets build` to write it again, if the latest snapshot has it. Where that "
            "finds nothing stale, run `tile-assets status --verify` first."
        )

    def json(self) -> Any:
        return json.loads(self.verified().read_bytes())


def fetch_all(files: Iterable[StoredFile]) -> None:
    """Fetch the remote files, many at once. Damage is reported later, when a file is read."""

    def try_to_fetch(file: StoredFile) -> None:
        with suppress(TileAssetsError):
            replace(file, convert=None).verified()

    remote = [file for file in files if file.path.is_remote]
    missing = [file for file in remote if not file.path.cached_as(file.cache_name).exists()]
    list(prefetch(try_to_fetch, missing))


def collected_error(number: int) -> TileAssetsError:
    return TileAssetsError(
        f"Snapshot {number} has been removed by gc, so its rows are gone. Open the tables again "
        "for the latest ones. To keep a snapshot, name it with `tile-assets tag`."
    )
