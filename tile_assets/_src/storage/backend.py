"""What a storage back end does, besides the part of `pathlib.Path` that every path here has.

To add a back end, write a subclass, add it to `StoragePath`, and return it from `resolve_uri`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, NamedTuple, Self

from tile_assets._src.errors import TileAssetsError

if TYPE_CHECKING:
    from tile_assets._src.storage.local_path import LocalPath
    from tile_assets._src.storage.sparse_copy import SparseCopy

SMALL_FILE_BYTES = 8 << 20
"""A file up to this size is read into memory at once."""


class RefusedError(TileAssetsError):
    """The credentials do not allow the request."""


class ChangedError(OSError):
    """A file is no longer the version that was listed."""


class FileStatus(NamedTuple):
    size: int
    modified: float
    """By the storage's clock."""
    changed: float
    """As `modified`, but no copy can set it back."""
    signature: str
    """Equal signatures of one path mean equal content."""
    version: str
    """Changes when the file is written or replaced, but not with its links or its mode."""
    problem: str | None = None
    """Why it cannot be read, if that shows without opening it."""


class Entry(NamedTuple):
    """One name in a folder. Asking for its `status` may cost a system call."""

    name: str
    is_dir: bool
    is_dead_link: bool
    status: Callable[[], FileStatus]


class Backend(ABC):
    is_remote: ClassVar[bool]
    """Whether each operation is a request, which has a latency and does not survive a fork."""

    # Looking

    @abstractmethod
    def status(self) -> FileStatus: ...

    @abstractmethod
    def entries(self) -> Iterator[Entry]:
        """Yield what this folder holds."""

    def folder_names(self) -> list[str]:
        return [entry.name for entry in self.entries() if entry.is_dir]

    @abstractmethod
    def files(self) -> dict[Self, FileStatus]:
        """Return the files below, at every depth. Only an absent folder counts as empty."""

    @abstractmethod
    def expand(self) -> tuple[Self, list[Self]]:
        """Take this path as a glob. Return the part that exists as written, and the matches."""

    @abstractmethod
    def listed(self) -> Self:
        """Return the same path. A remote one then knows all that is below it from one listing."""

    @abstractmethod
    def list_again(self) -> None:
        """Renew that listing."""

    @abstractmethod
    def pinned(self) -> Self:
        """Return the same path. A remote one then reads only the version that is there now."""

    @abstractmethod
    def is_readable(self) -> bool: ...

    @abstractmethod
    def is_writable(self) -> bool:
        """Whether files can be written in this folder, which need not exist yet."""

    # Reading

    @abstractmethod
    def open_version(self, version: str | None) -> AbstractContextManager[BinaryIO]:
        """Open this version for reading, or any. Raises `ChangedError` if it is another."""

    @abstractmethod
    def open_whole(self, listed: FileStatus) -> AbstractContextManager[BinaryIO]:
        """Open a file for several passes. Raises `ChangedError` if it changes meanwhile."""

    @abstractmethod
    def local_copy(self) -> Path:
        """Return a file on this machine with the same content, for libraries that need one."""

    @abstractmethod
    def cached_as(self, name: str) -> "LocalPath":
        """Return where this machine would keep the content that `name` stands for."""

    @abstractmethod
    def fetch_as(self, name: str) -> "LocalPath":
        """Bring the content there anew."""

    @abstractmethod
    def sparse_copy(self) -> "SparseCopy | None":
        """Return an empty local copy to fetch ranges into, or None if the file is local."""

    # Writing. Each file appears whole or not at all. `temp` is a folder on the same storage.

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def temp_file(self) -> AbstractContextManager[Path]:
        """Give a local path from which `publish` can move a file into this folder."""

    @abstractmethod
    def publish(self, finished: Path) -> None:
        """Make a file from `temp_file` this path's content, so that it survives a power cut."""

    @abstractmethod
    def publish_immutable(self, finished: Path, content_hash: str) -> None:
        """Like `publish`, for a path that is named after its content. Call `flush` later."""

    @contextmanager
    def atomic_write(self, temp: Any = None) -> Iterator[Path]:
        """Give a local path to write to, which replaces this file if the block succeeds."""
        with (temp or self.parent).temp_file() as draft:
            yield draft
            self.publish(draft)

    @abstractmethod
    def create(self, content: bytes, temp: Any) -> bool:
        """Write this file unless it exists, and say whether it was written. This is the commit."""

    @abstractmethod
    def require_create_only(self) -> None:
        """Raise if `create` could replace a file. This one exists, and may be written again."""

    @abstractmethod
    def copy_from(self, source: Any, temp: Any) -> None: ...

    def link_from(self, source: Any, temp: Any) -> None:
        """Like `copy_from`, for files that never change, so the two may share their bytes."""
        self.copy_from(source, temp)

    @abstractmethod
    def move_to(self, target: Any) -> None: ...

    @abstractmethod
    def replace_files(
        self, remove: Collection[Any], copy: Mapping[Any, Any], *, together: bool, temp: Any
    ) -> list[Self]:
        """Remove and copy files below this folder. `copy` maps each target to its source.

        With `together`, no reader may see a removed file beside a new one. Returns the targets
        that were written, which are those whose source exists.
        """

    @abstractmethod
    def recover_folder(self, temp: Any) -> None:
        """Undo a `replace_files` that was killed halfway, and clear its `temp`."""

    @abstractmethod
    def flush(self) -> None:
        """Make this file's content, or this folder's list of names, survive a power cut."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    @abstractmethod
    def remove_tree(self) -> None: ...

    @abstractmethod
    def lock(self, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[None]:
        """Hold a lock of this name, which ends with its process."""

    @abstractmethod
    def lock_among_machines(self) -> AbstractContextManager[Callable[[], bool]]:
        """Hold a lock that other machines wait for too.

        It gives a function that says whether the lock is still held.
        """

    if TYPE_CHECKING:

        @property
        def parent(self) -> Self: ...
