"""All that the store does to its folder. Each operation is atomic, and one that a bucket has."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tile_assets._files import create, flush, replacing

DRAFTS = "drafts"


@dataclass(frozen=True)
class Disk:
    root: Path

    def path(self, name: str) -> Path:
        return self.root / name

    def unmigrated(self, name: str) -> Path | None:
        """Where an output of an older format has this file."""
        return None

    def get(self, name: str) -> bytes | None:
        try:
            return self.path(name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def list(self, folder: str) -> dict[str, os.stat_result]:
        """Everything below a folder, by name."""
        found = {}
        for parent, _, names in os.walk(self.path(folder)):
            prefix = os.path.relpath(parent, self.root)
            for name in names:
                with suppress(FileNotFoundError):
                    found[f"{prefix}/{name}"] = os.stat(os.path.join(parent, name))
        return found

    def put(self, name: str, content: bytes) -> None:
        self._replace(name, lambda draft: draft.write_bytes(content))

    def copy(self, source: Path, name: str) -> None:
        self._replace(name, lambda draft: duplicate(source, draft))

    def put_if_absent(self, name: str, content: bytes) -> bool:
        if not create(self.path(name), content, self.path(DRAFTS)):
            return False
        self._flush_folders(name)
        return True

    def delete(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)
        if name.count("/") > 1:  # As in a bucket, a nested folder goes with its last file.
            with suppress(OSError):
                self.path(name).parent.rmdir()

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path(name), self.path(DRAFTS)) as draft:
            write(draft)
        self._flush_folders(name)

    def _flush_folders(self, name: str) -> None:
        for folder in self.path(name).parents[: name.count("/") + 2]:
            flush(folder)


def duplicate(source: Path, target: Path) -> None:
    """A second name for a file, which costs nothing where the file system has hard links."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
