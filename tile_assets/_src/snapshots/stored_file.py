"""A file of a snapshot, which is checked against its hash before anyone reads it."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tile_assets._src.errors import DamagedError, TileAssetsError
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.client import prefetch
from tile_assets._src.storage.files import StoragePath, content_hash, signature
from tile_assets._src.storage.object_cache import fetch, mirrored


def fresh_hash(path: StoragePath) -> str | None:
    """None if there is no such file."""
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        return content_hash(file)
    return None


def hash_of(path: StoragePath) -> str | None:
    """A process hashes a file again only if it may have changed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return _hash_of(path, signature(path.stat()))
    return None


@lru_cache(1 << 16)
def _hash_of(path: StoragePath, _: str) -> str | None:
    return fresh_hash(path)


@dataclass(frozen=True)
class StoredFile:
    path: StoragePath
    hash: str
    label: str
    """What users know it as."""
    snapshot: StoragePath | None = None
    """The file of the snapshot that it was opened from."""
    unmigrated: Path | None = None
    """Where it is until an output of an older format is migrated."""

    def located(self) -> StoragePath:
        return self.unmigrated if self.unmigrated and not self.path.exists() else self.path

    def verified(self) -> Path:
        """A local file, which for one in a bucket is a copy."""
        path = self.located()
        local = path if isinstance(path, Path) else mirrored(self.hash.partition(":")[2])
        found = hash_of(local)
        if found != self.hash and isinstance(path, BucketPath):
            found = None
            with suppress(FileNotFoundError):
                found = hash_of(fetch(path, local.name))
        if found == self.hash:
            return local
        if found is None and self.snapshot and not self.snapshot.exists():
            raise collected_error(int(self.snapshot.stem))
        raise DamagedError(
            f"{self.label} is damaged: {path} is {'altered' if found else 'missing'}. "
            "Run `tile-assets build` to write it anew, if the latest snapshot has it. Where that "
            "finds nothing stale, run `tile-assets status --verify` first."
        )

    def json(self) -> Any:
        return json.loads(self.verified().read_bytes())


def fetch_all(files: Iterable[StoredFile]) -> None:
    """Those that are in a bucket, many at once. Damage is left for whoever reads one to name."""

    def try_to_fetch(file: StoredFile) -> None:
        with suppress(TileAssetsError):
            file.verified()

    remote = (file for file in files if isinstance(file.path, BucketPath))
    list(
        prefetch(
            try_to_fetch, (f for f in remote if not mirrored(f.hash.partition(":")[2]).exists())
        )
    )


def collected_error(number: int) -> TileAssetsError:
    return TileAssetsError(
        f"Snapshot {number} has been collected, so its rows are gone. Open the tables again for "
        "the latest ones. To keep a snapshot, name it with `tile-assets tag`."
    )
