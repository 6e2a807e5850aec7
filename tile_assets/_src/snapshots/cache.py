"""What a build has learned about one split's files. Losing it costs only their hashing."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from tile_assets._src.snapshots.manifest import to_json_bytes
from tile_assets._src.snapshots.stored_file import StoredFile, fetch_all, hash_of
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.uri import StoragePath


def cache_name(collection: str, split: str) -> str:
    return f"cache/{collection}.{split}.json"


class Cache:
    def __init__(self, storage: Storage, collection: str, split: str) -> None:
        self._storage, self._name = storage, cache_name(collection, split)
        self._saved = _load(storage, self._name)
        self.sources: dict[str, Any] = self._saved.get("sources", {})
        self.failures: dict[str, list[str]] = self._saved.get("failures", {})
        """The offending file ids for each `table/check` that stopped the last build."""
        self._trusted: dict[str, str] = self._saved.get("hashes", {})
        self._hashes: dict[str, str] = {}

    def is_intact(self, path: StoragePath, expected: str) -> bool:
        """Whether a file has this hash. It is hashed only if its signature is new."""
        try:
            now = self._signature(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        if not (found := self._hashes.get(now) or self._trusted.get(now)):
            found = hash_of(path)
            if path.is_remote and found:  # The listing may be of an older version.
                now = _signature_of(path)
        if found == expected:
            self._hashes[now] = expected
        return found == expected

    def mark_verified(self, path: StoragePath, expected: str) -> None:
        """Record the hash of a file that was just written, so that it is not read back."""
        with suppress(FileNotFoundError):
            self._hashes[self._signature(path)] = expected

    def require_intact(self, files: Collection[StoredFile]) -> None:
        fetch_all(files)
        for file in files:
            if file.path.is_remote or not self.is_intact(file.path, file.hash):
                file.verified()

    def _signature(self, path: StoragePath) -> str:
        try:
            return _signature_of(self._storage.listed(path))
        except FileNotFoundError:  # Another build may have written it since the listing.
            return _signature_of(path)

    def distrust(self) -> None:
        self._trusted, self._hashes = {}, {}

    def save(self) -> None:
        content = {"sources": self.sources, "failures": self.failures, "hashes": self._hashes}
        if content != self._saved:
            self._storage.put(self._name, to_json_bytes(content))


def _signature_of(path: StoragePath) -> str:
    """Return a signature that no other file has. An ETag is unique only within its key."""
    signature = path.status().signature
    return f"{signature}:{'/'.join(path.parts[1:])}" if path.is_remote else signature


def _load(storage: Storage, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(storage.get(name) or "{}"))
    except (ValueError, TypeError):
        return {}
