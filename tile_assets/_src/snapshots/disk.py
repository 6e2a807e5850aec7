"""All that the store does to its folder. Each operation is atomic, and one that a bucket has."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from tile_assets._src.storage.files import (
    Stat,
    StoragePath,
    atomic_write,
    copy_file,
    create,
    files_below,
    fsync,
    make_folder,
)

DRAFTS = "drafts"


@dataclass(frozen=True)
class Disk:
    root: StoragePath

    def path(self, name: str) -> StoragePath:
        return self.root / name

    def is_writable(self) -> bool:
        nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        return os.access(cast(Path, nearest), os.W_OK)

    def unmigrated(self, name: str) -> Path | None:
        """Where an output of an older format has this file."""
        return None

    def get(self, name: str) -> bytes | None:
        try:
            return self.path(name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            if os.path.islink(str(self.path(name))):  # Its target may only be unmounted.
                raise
            return None

    def list(self, folder: str) -> dict[str, Stat]:
        """Everything below a folder, by name."""
        found: dict[str, Stat] = {}
        for path in files_below(self._local(folder)):
            with suppress(FileNotFoundError):  # It was removed after the listing.
                found[path.relative_to(self._local("")).as_posix()] = path.lstat()
        return found

    def now(self) -> float:
        """The time by the storage's own clock, which is the one that dates its files."""
        self.put(name := f"{DRAFTS}/clock-{uuid.uuid4().hex}", b"")
        try:
            return self.path(name).stat().st_mtime
        finally:
            self.delete(name)

    def listed(self, path: StoragePath) -> StoragePath:
        """The path, for looking at it and at many near it. A bucket answers from one listing."""
        return path

    def forget(self) -> None:
        """Drop those listings."""

    def require_conditional_puts(self, existing: str) -> None:
        """Refuse to go on if a commit could replace another."""

    def put(self, name: str, content: bytes) -> None:
        self._replace(name, lambda draft: draft.write_bytes(content))

    def copy(self, source: Any, name: str) -> None:
        self._replace(name, lambda draft: copy_file(source, draft))

    def put_if_absent(self, name: str, content: bytes) -> bool:
        if not create(self.path(name), content, self.path(DRAFTS)):
            return False
        self._flush_folders(name)
        return True

    def delete(self, *names: str) -> None:
        for name in names:
            self._local(name).unlink(missing_ok=True)
            if name.count("/") > 1:  # As in a bucket, a nested folder goes with its last file.
                with suppress(OSError):
                    self._local(name).parent.rmdir()

    def _local(self, name: str) -> Path:
        return cast(Path, self.root / name)

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        make_folder(self.path(name).parent)
        with atomic_write(self.path(name), self.path(DRAFTS)) as draft:
            write(draft)
        self._flush_folders(name)

    def _flush_folders(self, name: str) -> None:
        for folder in self._local(name).parents[: name.count("/") + 2]:
            fsync(folder)
