"""Finding collections, splits and files, wherever people usually keep them."""

import errno
import io
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, NamedTuple, cast

from tile_assets._src.errors import Option, TileAssetsError, format_list
from tile_assets._src.schema.collections import (
    FOLDERS_BELOW,
    OFFICIAL,
    SPLITS,
    TILE_XLA,
    Collection,
    in_order,
    is_collection,
)
from tile_assets._src.sources.npz import BadFileError
from tile_assets._src.storage.bucket_path import BucketPath, ObjectStat
from tile_assets._src.storage.client import RefusedError, prefetch
from tile_assets._src.storage.files import StoragePath, content_hash, digest, is_within, signature
from tile_assets._src.utils.machine import spill_folder

SYNTHETIC_MARKER = "SYNTHETIC.json"

_WRAPPERS = ("npz", "npz_all", "predict-ai-model-runtime")
_SPLIT_FOLDERS = {split: split for split in SPLITS} | {"val": "valid", "validation": "valid"}
_DENIED = "permission to read it is denied"
_READ_WHOLE = 8 << 20
_DEEPEST = len(_WRAPPERS) + 5

Entry = os.DirEntry[str] | BucketPath


class SourceFile(NamedTuple):
    file_id: str
    folder: str
    name: str
    size: int
    signature: str
    changed_at: float
    problem: str | None = None
    """What is wrong with it, if that shows without opening it."""
    content: bytes | None = None
    """Set for an object that has been fetched ahead."""

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    @property
    def _object(self) -> tuple[BucketPath, ObjectStat] | None:
        if "://" not in self.folder[:8]:
            return None
        stat = ObjectStat(self.size, self.changed_at, self.signature.partition(":")[2])
        return BucketPath.parse(self.folder) / self.name, stat

    def lasting_signature(self, listed_at: float) -> str | None:
        """The signature, unless another write could have landed in the same tick of the clock."""
        if self._object:
            return self.signature
        tick = 0.02 if self.changed_at % 1 else 2
        return self.signature if abs(listed_at - self.changed_at) > tick else None

    @contextmanager
    def opened(self) -> Iterator[tuple[BinaryIO, str, int]]:
        """The file with its hash and size, which are sure to describe the bytes read."""
        if self.problem:
            raise BadFileError(self.problem)
        if self._object:
            with SpooledTemporaryFile(_READ_WHOLE, dir=spill_folder()) as copy:
                pieces = (
                    [(0, self.content)] if self.content else self._object[0].pieces(self._object[1])
                )
                for _, piece in pieces:
                    copy.write(piece)
                copy.seek(0)
                yield cast(BinaryIO, copy), content_hash(copy), self.size
            return
        try:
            file = open(self.path, "rb")  # noqa: SIM115
        except PermissionError as error:
            raise BadFileError(_DENIED) from error
        with file:
            status = os.fstat(file.fileno())
            content = io.BytesIO(file.read()) if status.st_size <= _READ_WHOLE else file
            yield content, content_hash(content), status.st_size
            if signature(os.fstat(file.fileno())) != signature(status):
                raise OSError(errno.EAGAIN, "The file changed while it was being read", self.path)


def prefetch_files(files: Sequence[SourceFile]) -> Iterator[SourceFile]:
    """Small objects come many at once, or their latency would be all of a build's time."""

    def fetched(file: SourceFile) -> SourceFile:
        if file._object and not file.problem and file.size <= _READ_WHOLE:
            return file._replace(content=file._object[0].read_bytes(file._object[1]))
        return file

    return prefetch(fetched, files) if any(file._object for file in files) else iter(files)


def sample_listing(folder: StoragePath) -> list[str]:
    """The files that `tile-assets sample` wrote into a folder, if it did."""
    try:
        marker = folder / SYNTHETIC_MARKER
        return (
            [str(file) for file in json.loads(marker.read_bytes())["files"]]
            if marker.is_file()
            else []
        )
    except (ValueError, KeyError, TypeError):
        return []


@dataclass(frozen=True)
class Source:
    root: StoragePath
    unnamed: str = TILE_XLA
    """The collection that `root` is, if it holds split folders and its path does not tell."""
    named: tuple[str, ...] = ()
    """The collections to take besides the official ones."""

    @cached_property
    def _top(self) -> StoragePath:
        return self.root.listed() if isinstance(self.root, BucketPath) else self.root

    def list_again(self) -> None:
        """A bucket is otherwise seen as it was at the first look."""
        if isinstance(self._top, BucketPath):
            self._top.list_again()

    @cached_property
    def folders(self) -> dict[str, StoragePath]:
        """The folder of each collection that is here."""
        root, official, named = self._top, dict[str, StoragePath](), dict[str, StoragePath]()
        while True:
            found: dict[str | None, StoragePath] = {}
            for folder in _split_parents(root, 1 + max(FOLDERS_BELOW.values())):
                found.setdefault(_collection_at(folder, root), folder)
            official = official or {name: found[name] for name in OFFICIAL if name in found}
            named = {n: found[n] for n in self.named if n in found and n not in OFFICIAL} | named
            wrappers = [child for child in _subfolders(root) if child.name.lower() in _WRAPPERS]
            if not wrappers:
                break
            root = wrappers[0]
        if not official and root in found.values() and root not in named.values():
            named[self.unnamed] = root
        return {name: (official | named)[name] for name in in_order(*official, *named)}

    def _also(self, name: str) -> "Source":
        source = replace(self, named=(*self.named, name))
        vars(source)["_top"] = self._top
        return source

    def _passed_over(self) -> dict[StoragePath, str]:
        """Each folder of npz files that no collection takes, with the way to include it."""
        found = {}
        for folder in _npz_folders(self._top, _DEEPEST):
            if folder.name.lower() not in _SPLIT_FOLDERS:
                found[folder] = "put its files in a collection's train, valid or test folder"
            elif (parent := folder.parent) not in self.folders.values():
                name = _collection_at(parent, parent)
                if name and self._also(name).folders.get(name) == parent:
                    found[parent] = f"run `tile-assets build --collection {name}` once"
                else:
                    found[parent] = (
                        "move it to tile/<name> or layout/<a>/<b> at the source's top, with a name "
                        "that no other has in any case and that does not end in _files"
                    )
        return found

    @cached_property
    def _sample(self) -> tuple[StoragePath, list[str]] | None:
        """The top of the synthetic sample that this is, and the files that it was written with."""
        for name, folder in self.folders.items():
            for path in dict.fromkeys((folder, folder.resolve())):
                for parent in path.parents[: len(Collection(name).folders)]:
                    # What lies above the source may be closed to us. Any other failure would
                    # make synthetic rows pass for real ones.
                    is_above = not is_within(parent, self.root)
                    with suppress(*(RefusedError, PermissionError) * is_above):
                        listing = sample_listing(parent)
                        if any((parent / file).exists() for file in listing):
                            return parent, listing
        return None

    @property
    def synthetic_id(self) -> str | None:
        """Tells one synthetic sample from another, and is None for any other data."""
        return self._sample and digest(self._sample[1])

    def notes(self) -> Iterator[str]:
        """What a user would not want to learn only later."""
        for folder, way in self._passed_over().items():
            yield f"Passed over the npz files in {folder}. To include them, {way}."
        if self._sample:
            names = {file.rpartition("/")[2] for file in self._sample[1]}
            files = (f for c in self.folders for s in SPLITS for f in self.files(c, s).values())
            if strangers := sorted(file.name for file in files if file.name not in names):
                yield (
                    f"Warning: the synthetic sample in {self.root} has gained "
                    f"{format_list(strangers, 3)}. Move any real files to a source of their own, "
                    "or their rows will be mixed with synthetic ones and called synthetic."
                )

    def splits(self, collection: str) -> list[str]:
        """The splits that have files. Nothing but dead links is what an unmounted disk leaves."""
        return [split for split in SPLITS if self._has_files(collection, split)]

    def _has_files(self, collection: str, split: str) -> bool:
        return any(
            isinstance(entry, BucketPath) or not entry.is_symlink() or os.path.exists(entry)
            for _, entry in self._entries(collection, split)
        )

    def require_readable(self, collection: str, split: str) -> None:
        """Raise if a folder or link on the way to a split is out of reach, and not absent."""
        names = {*_WRAPPERS, *Collection(collection).folders}
        names |= {name for name, meaning in _SPLIT_FOLDERS.items() if meaning == split}
        waiting = [(self.root, _DEEPEST)] if isinstance(self.root, Path) else []
        try:
            while waiting:
                folder, depth = waiting.pop()
                for child in folder.iterdir():
                    if depth and _normal_name(child.name) in map(_normal_name, names):
                        waiting += [(child, depth - 1)] * stat.S_ISDIR(child.stat().st_mode)
        except OSError as error:
            raise TileAssetsError(
                f"Whether the source still has {collection} {split} cannot be told, so its tables "
                f"were kept: {error}. Make that readable, or remove it."
            ) from None

    def count(self, collection: str, split: str) -> int:
        return sum(1 for _ in self._entries(collection, split))

    def files(self, collection: str, split: str) -> dict[str, SourceFile]:
        """A split's files by id, in id order."""
        files: dict[str, SourceFile] = {}
        if not self._has_files(collection, split):
            return files
        for folder, entry in self._entries(collection, split):
            try:
                file = describe_file(folder, entry)
            except FileNotFoundError:
                continue  # It was removed after the listing.
            if twin := files.get(file.file_id):
                file = min(file, twin)
                file = file._replace(
                    problem="two files have this id: "
                    + " and ".join(sorted(map(_short_name, (twin.path, f"{folder}/{entry.name}"))))
                )
            files[file.file_id] = file
        return dict(sorted(files.items()))

    def require_files(self) -> None:
        if not self._top.is_dir():
            cause = "is not a folder" if self.root.exists() else "does not exist"
            mend = "Mount it" if isinstance(self.root, Path) else "Upload it"
            raise TileAssetsError(
                f"The source {self.root} {cause}, so nothing was changed. {mend}, name another "
                "with ",
                Option("source"),
                ", or get data with `tile-assets download` or `tile-assets sample`.",
            )
        if not any(self.splits(collection) for collection in self.folders):
            raise TileAssetsError(
                f"The source {self.root} holds no npz files where they are expected, so nothing "
                "was changed. Point ",
                Option("source"),
                " at the folder that holds tile/xla/train, or at one "
                "that holds train, valid or test." + "".join(f"\n{note}" for note in self.notes()),
            )

    def _entries(self, collection: str, split: str) -> Iterator[tuple[str, Entry]]:
        if collection not in self.folders:
            return
        for child in _subfolders(self.folders[collection]):
            if _SPLIT_FOLDERS.get(child.name.lower()) == split:
                folder = str(child)
                with _scanned(child) as entries:
                    yield from ((folder, entry) for entry in entries if _is_npz(entry))


def _scanned(folder: StoragePath) -> AbstractContextManager[Iterator[Entry]]:
    return nullcontext(folder.iterdir()) if isinstance(folder, BucketPath) else os.scandir(folder)


def _subfolders(folder: StoragePath) -> list[StoragePath]:
    try:
        with _scanned(folder) as entries:
            return [folder / name for name in sorted(e.name for e in entries if e.is_dir())]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _split_parents(folder: StoragePath, depth: int) -> Iterator[StoragePath]:
    """The folders that hold split folders."""
    children = _subfolders(folder)
    if any(child.name.lower() in _SPLIT_FOLDERS for child in children):
        yield folder
    for child in children if depth else ():
        if isinstance(child, BucketPath) or os.access(child, os.R_OK):
            yield from _split_parents(child, depth - 1)


def _npz_folders(folder: StoragePath, depth: int) -> Iterator[StoragePath]:
    with suppress(OSError), _scanned(folder) as entries:
        if any(map(_is_npz, entries)):
            yield folder
        for child in _subfolders(folder) if depth else ():
            if child.name[0] not in "._":
                yield from _npz_folders(child, depth - 1)


def _collection_at(folder: StoragePath, root: StoragePath) -> str | None:
    """The name that a folder's path gives it, if its kind's folder is `root`'s child or above."""
    below = folder.parts[len(root.parts) :]
    for parts in (root.parts + below, root.resolve().parts + below):
        for kind, depth in FOLDERS_BELOW.items():
            first, *rest = map(_normal_name, parts[-depth - 1 :])
            name = "_".join([first, *rest])
            if first == kind and len(below) <= depth + 1 and is_collection(name):
                return name
    return None


def _normal_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", name.lower())


def _is_npz(entry: Entry) -> bool:
    return entry.name.lower().endswith(".npz") and entry.name[0] != "." and not entry.is_dir()


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _short_name(path: str) -> str:
    return _text("/".join(Path(path).parts[-2:]))


def describe_file(folder: str, entry: Entry | Path) -> SourceFile:
    file_id, problem = _text(entry.name.rpartition(".")[0] or entry.name), None
    if isinstance(entry, BucketPath):
        found = entry.stat()
        return SourceFile(
            file_id, folder, entry.name, found.st_size, signature(found), found.st_mtime
        )
    try:
        status = entry.stat()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.EACCES):
            raise
        status = entry.stat(follow_symlinks=False)
    if stat.S_ISLNK(status.st_mode):
        problem = "it is a link to a file that is missing or out of reach"
    elif not stat.S_ISREG(status.st_mode):
        problem = "it is not a regular file"
    elif not os.access(entry, os.R_OK):
        problem = _DENIED
    return SourceFile(
        file_id, folder, entry.name, status.st_size, signature(status), status.st_ctime, problem
    )
