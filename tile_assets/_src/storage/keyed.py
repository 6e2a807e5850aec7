"""A folder as files under string keys, on any back end. Each operation is atomic."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from tile_assets._src.storage.backend import FileStatus
from tile_assets._src.storage.uri import StoragePath, is_within, map_requests

DRAFTS = "drafts"


@dataclass(frozen=True)
class Storage:
    root: StoragePath
    _listings: dict[str, StoragePath] = field(default_factory=dict, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_listings": {}}

    def path(self, name: str) -> StoragePath:
        return self.root / name

    def is_writable(self) -> bool:
        return self.path(DRAFTS).is_writable()

    def get(self, name: str) -> bytes | None:
        try:
            return self.path(name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            if self.path(name).is_symlink():  # Its target may only be unmounted.
                raise
            return None

    def list(self, folder: str) -> dict[str, FileStatus]:
        """Return everything below a folder, by key."""
        start = len(str(self.root)) + 1
        return {str(path)[start:]: status for path, status in self.path(folder).files().items()}

    def now(self) -> float:
        """Return the time by the storage's own clock, which is the one that dates its files."""
        name = f"{DRAFTS}/clock-{uuid.uuid4().hex}"
        self.put(name, b"")
        try:
            return self.path(name).status().modified
        finally:
            self.delete(name)

    def listed(self, path: StoragePath) -> StoragePath:
        """Return the same path, known from one listing of its top folder, in or beside the root."""
        if not path.is_remote:
            return path
        base = self.root if is_within(path, self.root) else self.root.parent
        top, *rest = path.parts[len(base.parts) :]
        if (key := str(base / top)) not in self._listings:
            self._listings[key] = (base / top).listed()
        return self._listings[key] / "/".join(rest)

    def forget(self) -> None:
        """Drop the listings that `listed` has made."""
        self._listings.clear()

    def put(self, name: str, content: bytes) -> None:
        with self.path(name).atomic_write(self.path(DRAFTS)) as draft:
            draft.write_bytes(content)
        self._flush_folders(name)

    def put_if_absent(self, name: str, content: bytes) -> bool:
        is_created = self.path(name).create(content, self.path(DRAFTS))
        if is_created:
            self._flush_folders(name)
        return is_created

    def copy(self, source: StoragePath, name: str) -> None:
        self.path(name).copy_from(source, self.path(DRAFTS))
        self._flush_folders(name)

    def link(self, existing: str, name: str) -> None:
        self.path(name).link_from(self.path(existing), self.path(DRAFTS))
        self._flush_folders(name)

    def delete(self, *names: str) -> None:
        def delete_one(name: str) -> None:
            self.path(name).unlink(missing_ok=True)
            if name.count("/") > 1:  # As in a bucket, a nested folder goes with its last file.
                self.path(name).parent.remove_if_empty()

        for _ in map_requests(delete_one, names, self.root):
            pass

    def _flush_folders(self, name: str) -> None:
        for folder in self.path(name).parents[: name.count("/") + 2]:
            folder.flush()
