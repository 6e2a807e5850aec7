"""The back end for S3, Google Cloud Storage and Azure.

A key is no `os.PathLike`, so it can never become a local folder by mistake.
"""

import errno
import glob
import io
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, ClassVar, Self, cast

from tile_assets._src.errors import Option, TileAssetsError
from tile_assets._src.storage.backend import (
    SMALL_FILE_BYTES,
    Backend,
    ChangedError,
    Entry,
    FileStatus,
    RefusedError,
)
from tile_assets._src.storage.bucket_lock import bucket_lock
from tile_assets._src.storage.client import requesting
from tile_assets._src.storage.credentials import CREDENTIALS
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.storage.object_cache import (
    cached_object,
    objects_folder,
    own_folder,
    writing_cached,
)
from tile_assets._src.storage.sparse_copy import SparseCopy
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.machine import spill_folder
from tile_assets._src.utils.prefetch import prefetch

_CONFLICT_RETRIES = 10
_PIECE = 4 << 20
_PIECES_AT_ONCE = 4
_QUICK_UPLOAD = 64 << 10
_LARGEST_COPY = 5 * 10**9
"""S3's."""


def _status_of(meta: Any) -> FileStatus:
    """Convert an object's metadata. The ETag is opaque, and often no hash of the content."""
    e_tag = (meta["e_tag"] or "").strip('"')  # Azure quotes it in a header, but not in a list.
    modified = meta["last_modified"].timestamp()
    return FileStatus(
        meta["size"], modified, modified, f"{meta['size']}:{e_tag or modified}", e_tag
    )


class _Tree:
    """All below one key, from one listing."""

    def __init__(self, top: "BucketPath") -> None:
        self.top = top
        self.refresh()

    def refresh(self) -> None:
        with requesting(self.top.bucket, self.top.key) as store:
            found = store.list(self.top.key or None).collect()
        self.files = {meta["path"]: _status_of(meta) for meta in found}
        self.children: dict[str, set[str]] = defaultdict(set)
        for key in self.files:
            while key != self.top.key and key:
                key, _, name = key.rpartition("/")
                self.children[key].add(name)
        # Consoles and some tools mark a folder with an empty object.
        self.files = {key: each for key, each in self.files.items() if key not in self.children}


@dataclass(frozen=True, order=True)
class BucketPath(Backend):
    is_remote: ClassVar[bool] = True

    bucket: str
    """The bucket's URL, with its scheme."""
    key: str = ""
    _tree: _Tree | None = field(default=None, compare=False, repr=False)
    _status: FileStatus | None = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        scheme, _, rest = url.partition(":")
        name, _, key = rest.lstrip("/").partition("/")
        if scheme.lower() not in CREDENTIALS:
            raise TileAssetsError(
                f"{scheme}:// is not a known scheme. Give a folder, or a URL that starts "
                f"with {', '.join(f'{each}://' for each in CREDENTIALS)}."
            )
        parts = [part for part in key.split("/") if part not in ("", ".")]
        if not name or {"@", ":", "?"} & set(name) or ".." in parts or not key.isprintable():
            raise TileAssetsError(
                f"Write the {scheme}:// URL as {scheme}://bucket/folder, with no '..'. Credentials "
                f"come from the environment: {CREDENTIALS[scheme.lower()]}."
            )
        return cls(f"{scheme.lower()}://{name}", "/".join(parts))

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.bucket, self.key, None, self._status)

    def __truediv__(self, name: str | PurePosixPath) -> Self:
        return replace(self, key=f"{self.key}/{name}".strip("/"), _status=None)

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.bucket, *filter(None, self.key.split("/")))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        tree = self._tree if self._tree and self != self._tree.top else None
        return replace(self, key=self.key.rpartition("/")[0], _tree=tree, _status=None)

    @property
    def parents(self) -> list[Self]:
        return [self.parent, *self.parent.parents] if self.key else []

    def is_relative_to(self, other: object) -> bool:
        return isinstance(other, BucketPath) and self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Any) -> PurePosixPath:
        return PurePosixPath(*self.parts[len(other.parts) :])

    def resolve(self) -> Self:
        return self

    def listed(self) -> Self:
        return replace(self, _tree=_Tree(BucketPath(self.bucket, self.key)))

    def pinned(self) -> Self:
        return replace(self, _status=self.status())

    def list_again(self) -> None:
        if self._tree:
            self._tree.refresh()

    def files(self) -> dict[Self, FileStatus]:
        tree = self._tree or _Tree(self)
        start = f"{self.key}/".lstrip("/")
        return {
            replace(self, key=key): each
            for key, each in tree.files.items()
            if key.startswith(start)
        }

    def iterdir(self) -> Iterator[Self]:
        if self._tree:
            names: Iterable[str] = self._tree.children.get(self.key, ())
        else:
            with requesting(self.bucket, self.key) as store:
                found = store.list_with_delimiter(self.key or None)
            keys = {*found["common_prefixes"], *(meta["path"] for meta in found["objects"])}
            names = [key.rpartition("/")[2] for key in keys - {self.key}]
        return (self / name for name in sorted(names))

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        if first == "**":
            yield from self.glob(rest or "*")
        for child in self.iterdir():
            if first == "**":
                yield from child.glob(pattern)
            elif fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def status(self) -> FileStatus:
        if self._status:
            return self._status
        if not self._tree and self.key:
            with requesting(self.bucket, self.key) as store:
                return _status_of(store.head(self.key))
        if self._tree and (found := self._tree.files.get(self.key)):
            return found
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.status())
        return False

    def is_dir(self) -> bool:
        if self._tree:
            return self.key in self._tree.children
        return not self._status and any(self.iterdir())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def read_bytes(self, status: FileStatus | None = None, part: range | None = None) -> bytes:
        """Read the object. With `status`, it fails unless the object still has that version."""
        options: dict[str, Any] = (
            {"if_match": f'"{status.version}"'} if status and status.version else {}
        )
        options |= {"range": (part.start, part.stop)} if part else {}
        with requesting(self.bucket, self.key) as store:
            return bytes(store.get(self.key, options=options).bytes())

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def pieces(
        self, status: FileStatus, parts: Iterable[range] | None = None
    ) -> Iterator[tuple[int, bytes]]:
        """Yield pieces with their offsets, in order. Several are fetched at once."""
        wanted = [
            range(start, min(start + _PIECE, part.stop))
            for part in ([range(status.size)] if parts is None else parts)
            for start in part[::_PIECE]
        ]
        return prefetch(
            lambda part: (part.start, self.read_bytes(status, part)), wanted, _PIECES_AT_ONCE
        )

    def write_bytes(self, content: bytes | Path, *, if_absent: bool = False) -> None:
        """Upload bytes or a local file. A reader never sees a partial object."""
        if not self.key:
            raise TileAssetsError(f"{self} is a bucket. Add the name of a file in it.")
        is_large = isinstance(content, Path) or len(content) > _QUICK_UPLOAD
        with requesting(self.bucket, self.key, is_slow=is_large) as store:
            store.put(
                self.key, content, mode="create" if if_absent else "overwrite", max_concurrency=4
            )

    def write_text(self, text: str, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.write_bytes(text.encode(encoding, errors))

    @contextmanager
    def open(self, mode: str = "rb", buffering: int = -1) -> Iterator[BinaryIO]:
        if "r" in mode:
            with self.open_version(None) as stream:
                yield stream
        else:
            with tempfile.NamedTemporaryFile(dir=spill_folder()) as draft:
                yield cast(BinaryIO, draft)
                draft.flush()
                self.write_bytes(Path(draft.name))

    def entries(self) -> Iterator[Entry]:
        for child in self.iterdir():
            yield Entry(child.name, child.is_dir(), False, child.status)

    def expand(self) -> tuple[Self, list[Self]]:
        if self.is_file():
            return self, [self.pinned()]
        is_pattern = glob.has_magic(self.key) and not self.is_dir()
        candidates = (self, *self.parents)
        root = next(p for p in candidates if not (is_pattern and glob.has_magic(p.key))).listed()
        if root == self:
            return root, [root] if root.is_dir() else []
        return root, list(root.glob(str(self.relative_to(root))))

    def is_symlink(self) -> bool:
        return False

    def is_readable(self) -> bool:
        return True  # A request that is refused raises.

    def is_writable(self) -> bool:
        with suppress(RefusedError):  # Only a write shows whether it is allowed.
            (self / "probe").write_bytes(b"")
            return True
        return False

    @contextmanager
    def open_version(self, version: str | None) -> Iterator[BinaryIO]:
        status = self.status()
        if version not in (None, status.version):
            raise ChangedError(errno.EAGAIN, "The object has been replaced", str(self))
        with io.BufferedReader(_Stream(self, status)) as stream:
            yield stream

    @contextmanager
    def open_whole(self, listed: FileStatus) -> Iterator[BinaryIO]:
        with tempfile.SpooledTemporaryFile(SMALL_FILE_BYTES, dir=spill_folder()) as copy:
            for _, piece in self.pieces(listed):
                copy.write(piece)
            copy.seek(0)
            yield cast(BinaryIO, copy)

    def local_copy(self) -> Path:
        status = self.status()
        copy = self.cached_as(digest(str(self), status.signature))
        if copy.exists() and copy.status().size == status.size:
            return copy
        return self.fetch_as(copy.name)

    def cached_as(self, name: str) -> LocalPath:
        return cached_object(name)

    def fetch_as(self, name: str) -> LocalPath:
        copy = cached_object(name)
        with writing_cached(copy) as draft, draft.open("wb") as file:
            file.writelines(piece for _, piece in self.pieces(self.status()))
        return copy

    def sparse_copy(self) -> SparseCopy:
        status = self.status()
        return SparseCopy(status.size, partial(self.pieces, status), f"{self}:{status.signature}")

    def make_folder(self) -> None:
        """Do nothing. A folder exists as soon as a key is in it."""

    def temp_file(self) -> AbstractContextManager[Path]:
        return objects_folder().temp_file()

    def publish(self, finished: Path) -> None:
        self.write_bytes(finished)

    def publish_immutable(self, finished: Path, content_hash: str) -> None:
        self.write_bytes(finished)
        LocalPath(finished).move_to(cached_object(content_hash))

    def create(self, content: bytes, temp: Any) -> bool:
        for _ in range(_CONFLICT_RETRIES):
            with suppress(FileExistsError):
                self.write_bytes(content, if_absent=True)
                return True
            with suppress(FileNotFoundError):  # S3 also refuses a put that overlaps another.
                return self.read_bytes() == content  # It is ours if a lost reply caused a retry.
        raise OSError(errno.EBUSY, "The server keeps reporting a conflict", str(self))

    def require_create_only(self) -> None:
        cause = "it replaced an object that it was told to create only if absent"
        try:
            self.write_bytes(self.read_bytes(), if_absent=True)
        except FileExistsError:
            return
        except TileAssetsError as error:
            cause = str(error).partition(". Check")[0]
        raise TileAssetsError(
            f"The server of {self.bucket} lacks conditional puts: {cause}. Two builds could then "
            "undo each other's commits, so nothing was built. Upgrade it, or give another ",
            Option("out"),
            ".",
        )

    def copy_from(self, source: Any, temp: Any) -> None:
        status = source.status()
        if source.bucket != self.bucket or status.size > _LARGEST_COPY:
            with self.open("wb") as file:
                file.writelines(piece for _, piece in source.pieces(status))
            return
        with requesting(self.bucket, source.key, is_slow=True) as store:
            store.copy(source.key, self.key)
            # Azure may answer before it has finished, and shows an empty blob until then.
            if self.bucket.startswith("az:") and store.head(self.key)["size"] != status.size:
                raise OSError(errno.EAGAIN, "The server has not finished copying it", str(self))

    def replace_files(
        self, remove: Collection[Any], copy: Mapping[Any, Any], *, together: bool, temp: Any
    ) -> list[Self]:
        """Remove and then copy files.

        The folder may lack rows for a moment, but never mixes them.
        """

        def copy_one(path: Self) -> list[Self]:
            with suppress(FileNotFoundError):
                path.copy_from(copy[path], temp)
                return [path]
            return []

        list(prefetch(BucketPath.unlink, remove))
        return [path for each in prefetch(copy_one, copy) for path in each]

    def recover_folder(self, temp: Any) -> None:
        pass

    def flush(self) -> None:
        pass

    def remove_if_empty(self) -> None:
        pass

    def remove_tree(self) -> None:
        list(prefetch(BucketPath.unlink, self.files()))

    def lock(self, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[None]:
        """Lock among one user's processes on one machine, which costs no request."""
        return (own_folder() / f"{digest(str(self))}.lock").lock(on_wait)

    def lock_among_machines(self) -> AbstractContextManager[Callable[[], bool]]:
        return bucket_lock(self)

    def move_to(self, target: Any) -> None:
        target.copy_from(self, None)
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), requesting(self.bucket, self.key) as store:
            store.delete(self.key)


class _Stream(io.RawIOBase):
    """One version of an object. It reads ahead once the reads have passed its first piece."""

    def __init__(self, path: BucketPath, status: FileStatus) -> None:
        self._path, self._status, self._at = path, status, 0
        self._start, self._piece = 0, b""
        self._following: Iterator[tuple[int, bytes]] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._status.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        end, size = self._start + len(self._piece), self._status.size
        if self._at >= size:
            return 0
        if self._piece and self._at == end:
            self._following = self._following or self._path.pieces(self._status, [range(end, size)])
            self._start, self._piece = next(self._following)
        elif not self._start <= self._at < end:
            part = range(self._at, min(self._at + _PIECE // 16, size))
            self._start, self._piece = self._at, self._path.read_bytes(self._status, part)
            self._following = None
        found = memoryview(self._piece)[self._at - self._start :][: len(buffer)]
        buffer[: len(found)] = found
        self._at += len(found)
        return len(found)
