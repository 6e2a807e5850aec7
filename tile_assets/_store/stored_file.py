"""A file of a snapshot, which is checked against its hash before anyone reads it."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tile_assets._errors import TileAssetsError
from tile_assets._files import content_hash, signature


def fresh_hash(path: Path) -> str | None:
    """None if there is no such file."""
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        return content_hash(file)
    return None


def hash_of(path: Path) -> str | None:
    """A process hashes a file again only if it may have changed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return _hash_of(path, signature(os.stat(path)))
    return None


@lru_cache(1 << 16)
def _hash_of(path: Path, _: str) -> str | None:
    return fresh_hash(path)


@dataclass(frozen=True)
class StoredFile:
    path: Path
    hash: str
    label: str
    """What users know it as."""
    snapshot: Path | None = None
    """The file of the snapshot that it was opened from."""
    unmigrated: Path | None = None
    """Where it is until an output of an older format is migrated."""

    def located(self) -> Path:
        return self.unmigrated if self.unmigrated and not self.path.exists() else self.path

    def verified(self) -> Path:
        if (found := hash_of(path := self.located())) == self.hash:
            return path
        if found is None and self.snapshot and not self.snapshot.exists():
            raise collected(int(self.snapshot.stem))
        raise TileAssetsError(
            f"{self.label} is damaged: {path} is {'altered' if found else 'missing'}. "
            "Run `tile-assets build` to write it anew, if the latest snapshot has it. Where that "
            "finds nothing stale, run `tile-assets status --verify` first."
        )

    def json(self) -> Any:
        return json.loads(self.verified().read_bytes())


def collected(number: int) -> TileAssetsError:
    return TileAssetsError(
        f"Snapshot {number} has been collected, so its rows are gone. Open the tables again for "
        "the latest ones. To keep a snapshot, name it with `tile-assets tag`."
    )
