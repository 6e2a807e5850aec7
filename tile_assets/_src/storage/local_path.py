"""The back end for a disk, or any mounted file system."""

import errno
import glob
import io
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, BinaryIO, Self

from tile_assets._src.storage import local_files
from tile_assets._src.storage.backend import (
    SMALL_FILE_BYTES,
    Backend,
    ChangedError,
    Entry,
    FileStatus,
)
from tile_assets._src.utils.prefetch import prefetch

PERMISSION_DENIED = "permission to read it is denied"
_COPIES_AT_ONCE = 4


class LocalPath(PosixPath, Backend):
    is_remote = False

    def status(self) -> FileStatus:
        return _status(self.stat())

    def entries(self) -> Iterator[Entry]:
        with os.scandir(self) as found:
            for each in found:
                is_dead_link = each.is_symlink() and not os.path.exists(each)
                yield Entry(
                    each.name, _is_folder(each), is_dead_link, partial(_checked_status, each)
                )

    def folder_names(self) -> list[str]:
        with os.scandir(self) as found:  # Several times as fast as `entries`.
            return [each.name for each in found if _is_folder(each)]

    def files(self) -> dict[Self, FileStatus]:
        try:
            children = list(os.scandir(self))
        except (FileNotFoundError, NotADirectoryError):
            if self.is_symlink() or self.is_file():
                raise
            return {}
        found: dict[Self, FileStatus] = {}
        for child in children:
            if child.is_dir(follow_symlinks=False):
                found |= (self / child.name).files()
            else:
                with suppress(FileNotFoundError):  # It was removed after the listing.
                    found[self / child.name] = _status(child.stat(follow_symlinks=False))
        return found

    def expand(self) -> tuple[Self, list[Self]]:
        root = next(part for part in (self, *self.parents) if os.path.exists(part))
        if root == self:
            return root, [self]
        names = glob.glob(str(self.relative_to(root)), root_dir=root, recursive=True)
        return root, [root / name for name in sorted(names)]

    def listed(self) -> Self:
        return self

    def list_again(self) -> None:
        pass

    def pinned(self) -> Self:
        return self

    def is_readable(self) -> bool:
        return os.access(self, os.R_OK)

    def is_writable(self) -> bool:
        nearest = next(path for path in (self, *self.parents) if path.exists())
        return os.access(nearest, os.W_OK)

    @contextmanager
    def open_version(self, version: str | None) -> Iterator[BinaryIO]:
        # An open file keeps its content when another takes its name.
        with self.open("rb", buffering=1 << 18) as file:
            if version not in (None, _status(os.fstat(file.fileno())).version):
                raise ChangedError(errno.EAGAIN, "The file has been replaced", str(self))
            yield file

    @contextmanager
    def open_whole(self, listed: FileStatus) -> Iterator[BinaryIO]:
        with self.open("rb") as file:
            before = _status(os.fstat(file.fileno()))
            yield io.BytesIO(file.read()) if before.size <= SMALL_FILE_BYTES else file
            if _status(os.fstat(file.fileno())).signature != before.signature:
                raise ChangedError(
                    errno.EAGAIN, "The file changed while it was being read", str(self)
                )

    def local_copy(self) -> Path:
        return self

    def cached_as(self, name: str) -> "LocalPath":
        return self

    def fetch_as(self, name: str) -> "LocalPath":
        return self

    def sparse_copy(self) -> None:
        return None

    def make_folder(self) -> None:
        if not self.is_dir():
            self.parent.make_folder()
            self.mkdir(exist_ok=True)
            local_files.share_with_group(self)

    @contextmanager
    def temp_file(self) -> Iterator[Self]:
        self.make_folder()
        draft = self / f".{uuid.uuid4().hex}.draft"
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def publish(self, finished: Path) -> None:
        local_files.fsync(finished)
        self.parent.make_folder()
        LocalPath(finished).move_to(self)

    def publish_immutable(self, finished: Path, content_hash: str) -> None:
        if not self.exists():  # A task that runs twice must not replace a flushed file.
            LocalPath(finished).move_to(self)

    def create(self, content: bytes, temp: Any) -> bool:
        self.parent.make_folder()
        with temp.temp_file() as draft:
            draft.write_bytes(content)
            local_files.share_with_group(draft)
            local_files.fsync(draft)
            try:
                os.link(draft, self)
            except FileExistsError:
                return False
            except OSError:  # This file system has no hard links.
                with (temp / ".creating").lock():
                    if self.exists():
                        return False
                    draft.replace(self)
        return True

    def require_create_only(self) -> None:
        pass

    def copy_from(self, source: Any, temp: Any) -> None:
        with self.atomic_write(temp) as draft:
            local_files.copy_file(source, draft)

    def link_from(self, source: Any, temp: Any) -> None:
        self.parent.make_folder()
        try:
            os.link(source, self)
        except OSError:
            self.copy_from(source, temp)

    def move_to(self, target: Any) -> None:
        local_files.share_with_group(self)
        self.replace(target)

    def replace_files(
        self, remove: Collection[Any], copy: Mapping[Any, Any], *, together: bool, temp: Any
    ) -> list[Self]:
        folder = temp / "new" if together else self
        if together:
            for path in self.files().keys() - {*remove, *copy}:
                target = folder / path.relative_to(self)
                target.parent.make_folder()
                local_files.link_or_copy(path, target)
        else:
            for path in remove:
                path.unlink()

        def copy_one(path: Self) -> list[Self]:
            with suppress(FileNotFoundError):
                (folder / path.relative_to(self)).copy_from(copy[path], temp)
                return [path]
            return []

        written = [path for each in prefetch(copy_one, copy, _COPIES_AT_ONCE) for path in each]
        if together:
            folder.make_folder()
            if not local_files.swap_folders(folder, self):
                # NFS cannot swap. The folder is then absent for an instant, but never mixed.
                self.replace(temp / "old")
                folder.replace(self)
        temp.remove_tree()
        return written

    def recover_folder(self, temp: Any) -> None:
        if (temp / "old").exists() and not self.exists():  # It may hold a user's files.
            self.parent.make_folder()
            (temp / "old").replace(self)
        temp.remove_tree()

    def flush(self) -> None:
        local_files.fsync(self)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.rmdir()

    def remove_tree(self) -> None:
        shutil.rmtree(self, ignore_errors=True)

    def lock(self, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[None]:
        self.parent.make_folder()
        return local_files.file_lock(self, on_wait)

    @contextmanager
    def lock_among_machines(self) -> Iterator[Callable[[], bool]]:
        with self.lock():
            yield lambda: True


def _status(found: os.stat_result, problem: str | None = None) -> FileStatus:
    # No copy can restore a change time or an inode.
    signature = f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}:{found.st_ino}"
    version = f"{found.st_size}:{found.st_mtime_ns}:{found.st_ino}"
    return FileStatus(found.st_size, found.st_mtime, found.st_ctime, signature, version, problem)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _checked_status(entry: os.DirEntry[str]) -> FileStatus:
    """Return a file's status, with anything that would keep it from being read."""
    try:
        found = entry.stat()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.EACCES):
            raise
        found = entry.stat(follow_symlinks=False)
    problem = None
    if stat.S_ISLNK(found.st_mode):
        problem = "it is a link to a file that is missing or out of reach"
    elif not stat.S_ISREG(found.st_mode):
        problem = "it is not a regular file"
    elif not os.access(entry, os.R_OK):
        problem = PERMISSION_DENIED
    return _status(found, problem)
