"""A key in a bucket. It is no `os.PathLike`, so it can never become a local folder by mistake."""

import errno
import io
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self, cast

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.client import CREDENTIALS, prefetch, requesting
from tile_assets._src.utils.machine import spill_folder

_PIECE = 4 << 20
_PIECES_AT_ONCE = 4
_LARGEST_COPY = 5 * 10**9
"""S3's."""


class ObjectStat(NamedTuple):
    st_size: int
    st_mtime: float
    e_tag: str
    """Opaque. That of a multipart upload, or of any Azure blob, is no hash of the content."""

    @classmethod
    def of(cls, meta: Any) -> Self:
        e_tag = (meta["e_tag"] or "").strip('"')  # Azure quotes it in a header, but not in a list.
        return cls(meta["size"], meta["last_modified"].timestamp(), e_tag)

    @property
    def st_ctime(self) -> float:
        return self.st_mtime


class _Tree:
    """All below one key, from one listing."""

    def __init__(self, top: "BucketPath") -> None:
        self.top = top
        self.refresh()

    def refresh(self) -> None:
        with requesting(self.top.bucket, self.top.key) as store:
            found = store.list(self.top.key or None).collect()
        self.files = {meta["path"]: ObjectStat.of(meta) for meta in found}
        self.children: dict[str, set[str]] = defaultdict(set)
        for key in self.files:
            while key != self.top.key and key:
                key, _, name = key.rpartition("/")
                self.children[key].add(name)
        # Consoles and some tools mark a folder with an empty object.
        self.files = {key: each for key, each in self.files.items() if key not in self.children}


@dataclass(frozen=True, order=True)
class BucketPath:
    bucket: str
    """With its scheme."""
    key: str = ""
    _tree: _Tree | None = field(default=None, compare=False, repr=False)
    _stat: ObjectStat | None = field(default=None, compare=False, repr=False)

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
        return type(self), (self.bucket, self.key, None, self._stat)

    def __truediv__(self, name: str | PurePosixPath) -> Self:
        return replace(self, key=f"{self.key}/{name}".strip("/"), _stat=None)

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
        return replace(self, key=self.key.rpartition("/")[0], _tree=tree, _stat=None)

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
        """The same path, from which all below is known by one listing, as it is now."""
        return replace(self, _tree=_Tree(BucketPath(self.bucket, self.key)))

    def pinned(self) -> Self:
        """The same object, as it is now."""
        return replace(self, _stat=self.stat())

    def list_again(self) -> None:
        if self._tree:
            self._tree.refresh()

    def files(self) -> dict[Self, ObjectStat]:
        """At every depth."""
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

    def stat(self) -> ObjectStat:
        if self._stat:
            return self._stat
        if not self._tree and self.key:
            with requesting(self.bucket, self.key) as store:
                return ObjectStat.of(store.head(self.key))
        if self._tree and (found := self._tree.files.get(self.key)):
            return found
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        if self._tree:
            return self.key in self._tree.children
        return not self._stat and any(self.iterdir())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is there once a key is in it."""

    def read_bytes(self, stat: ObjectStat | None = None, part: range | None = None) -> bytes:
        """With `stat`, only of that version."""
        options: dict[str, Any] = {"if_match": f'"{stat.e_tag}"'} if stat and stat.e_tag else {}
        options |= {"range": (part.start, part.stop)} if part else {}
        with requesting(self.bucket, self.key) as store:
            return bytes(store.get(self.key, options=options).bytes())

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def pieces(
        self, stat: ObjectStat, parts: Iterable[range] | None = None
    ) -> Iterator[tuple[int, bytes]]:
        """Each with its offset, in order. Several are fetched at once."""
        wanted = [
            range(start, min(start + _PIECE, part.stop))
            for part in ([range(stat.st_size)] if parts is None else parts)
            for start in part[::_PIECE]
        ]
        return prefetch(
            lambda part: (part.start, self.read_bytes(stat, part)), wanted, _PIECES_AT_ONCE
        )

    def write_bytes(self, content: bytes | Path, *, if_absent: bool = False) -> None:
        """Of a local file, if it is given one. Nobody ever sees a part."""
        if not self.key:
            raise TileAssetsError(f"{self} is a bucket. Add the name of a file in it.")
        with requesting(self.bucket, self.key) as store:
            store.put(
                self.key, content, mode="create" if if_absent else "overwrite", max_concurrency=4
            )

    def write_text(self, text: str, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.write_bytes(text.encode(encoding, errors))

    @contextmanager
    def open(self, mode: str = "rb", buffering: int = -1) -> Iterator[BinaryIO]:
        if "r" in mode:
            with io.BufferedReader(_Stream(self, self.stat())) as stream:
                yield stream
        else:
            with tempfile.NamedTemporaryFile(dir=spill_folder()) as draft:
                yield cast(BinaryIO, draft)
                draft.flush()
                self.write_bytes(Path(draft.name))

    def copy_to(self, target: "BucketPath") -> None:
        """Within the server, if it can."""
        stat = self.stat()
        if target.bucket != self.bucket or stat.st_size > _LARGEST_COPY:
            with target.open("wb") as file:
                file.writelines(piece for _, piece in self.pieces(stat))
            return
        with requesting(self.bucket, self.key) as store:
            store.copy(self.key, target.key)
            # Azure may answer before it has finished, and shows an empty blob until then.
            is_unsure = self.bucket.startswith("az:")
            if is_unsure and store.head(target.key)["size"] != stat.st_size:
                raise OSError(errno.EAGAIN, "The server has not finished copying it", str(target))

    def replace(self, target: Any) -> None:
        self.copy_to(target)
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), requesting(self.bucket, self.key) as store:
            store.delete(self.key)


class _Stream(io.RawIOBase):
    """One version of an object. It reads ahead once the reads have passed its first piece."""

    def __init__(self, path: BucketPath, stat: ObjectStat) -> None:
        self._path, self._stat, self._at = path, stat, 0
        self._start, self._piece = 0, b""
        self._following: Iterator[tuple[int, bytes]] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._stat.st_size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        end, size = self._start + len(self._piece), self._stat.st_size
        if self._at >= size:
            return 0
        if self._piece and self._at == end:
            self._following = self._following or self._path.pieces(self._stat, [range(end, size)])
            self._start, self._piece = next(self._following)
        elif not self._start <= self._at < end:
            part = range(self._at, min(self._at + _PIECE // 16, size))
            self._start, self._piece = self._at, self._path.read_bytes(self._stat, part)
            self._following = None
        found = memoryview(self._piece)[self._at - self._start :][: len(buffer)]
        buffer[: len(found)] = found
        self._at += len(found)
        return len(found)
