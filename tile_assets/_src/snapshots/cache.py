"""What a build has learned about one split's files. Losing it costs only their hashing."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tile_assets._src.snapshots.disk import Disk
from tile_assets._src.snapshots.manifest import to_json_bytes
from tile_assets._src.snapshots.stored_file import StoredFile, fetch_all, hash_of
from tile_assets._src.storage.files import Stat, StoragePath, signature


def cache_name(collection: str, split: str) -> str:
    return f"cache/{collection}.{split}.json"


class Cache:
    def __init__(self, disk: Disk, collection: str, split: str) -> None:
        self._disk, self._name = disk, cache_name(collection, split)
        self._saved = _load(disk, self._name)
        self.sources: dict[str, Any] = self._saved.get("sources", {})
        self.failures: dict[str, list[str]] = self._saved.get("failures", {})
        """The offending file ids for each `table/check` that stopped the last build."""
        self._trusted: dict[str, str] = self._saved.get("hashes", {})
        self._hashes: dict[str, str] = {}

    def is_intact(self, path: StoragePath, expected: str) -> bool:
        """By its signature, if a file with that signature was once hashed."""
        try:
            now = self._signature(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        if not (found := self._hashes.get(now) or self._trusted.get(now)):
            found = hash_of(path)
            if not isinstance(path, Path) and found:  # The listing may be of an older version.
                now = _version(path, path.stat())
        if found == expected:
            self._hashes[now] = expected
        return found == expected

    def mark_verified(self, path: StoragePath, expected: str) -> None:
        """For a file that we have just written, which would otherwise be read back to hash it."""
        with suppress(FileNotFoundError):
            self._hashes[self._signature(path)] = expected

    def require_intact(self, files: Collection[StoredFile]) -> None:
        fetch_all(files)
        for file in files:
            if not (isinstance(file.path, Path) and self.is_intact(file.path, file.hash)):
                file.verified()

    def _signature(self, path: StoragePath) -> str:
        try:
            return _version(path, self._disk.listed(path).stat())
        except FileNotFoundError:  # Another build may have written it since the listing.
            return _version(path, path.stat())

    def distrust(self) -> None:
        self._trusted, self._hashes = {}, {}

    def save(self) -> None:
        content = {"sources": self.sources, "failures": self.failures, "hashes": self._hashes}
        if content != self._saved:
            self._disk.put(self._name, to_json_bytes(content))


def _version(path: StoragePath, stat: Stat) -> str:
    """An ETag tells apart the versions of one key only."""
    return signature(stat) if isinstance(path, Path) else f"{signature(stat)}:{path.key}"


def _load(disk: Disk, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(disk.get(name) or "{}"))
    except (ValueError, TypeError):
        return {}
