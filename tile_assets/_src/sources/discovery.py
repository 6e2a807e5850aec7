"""Finding collections, splits and files, wherever people usually keep them."""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import BinaryIO, NamedTuple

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
from tile_assets._src.storage.backend import SMALL_FILE_BYTES, Entry, FileStatus, RefusedError
from tile_assets._src.storage.local_path import PERMISSION_DENIED
from tile_assets._src.storage.uri import StoragePath, is_within
from tile_assets._src.utils.hashing import content_hash, digest
from tile_assets._src.utils.prefetch import prefetch

SYNTHETIC_MARKER = "SYNTHETIC.json"

_WRAPPERS = ("npz", "npz_all", "predict-ai-model-runtime")
_SPLIT_FOLDERS = {split: split for split in SPLITS} | {"val": "valid", "validation": "valid"}
_DEEPEST = len(_WRAPPERS) + 5


class SourceFile(NamedTuple):
    file_id: str
    folder: StoragePath
    name: str
    status: FileStatus
    content: bytes | None = None
    """Set for a remote file that has been prefetched."""

    @classmethod
    def of(cls, folder: StoragePath, name: str, status: FileStatus) -> "SourceFile":
        return cls(_text(name.rpartition(".")[0] or name), folder, name, status)

    @classmethod
    def at(cls, path: StoragePath) -> "SourceFile":
        return cls.of(path.parent, path.name, path.status())

    @property
    def path(self) -> StoragePath:
        return self.folder / self.name

    @property
    def size(self) -> int:
        return self.status.size

    @property
    def signature(self) -> str:
        return self.status.signature

    @property
    def problem(self) -> str | None:
        return self.status.problem

    def lasting_signature(self, listed_at: float) -> str | None:
        """Return the signature, unless another write could have had the same time stamp."""
        tick = 0.02 if self.status.changed % 1 else 2
        is_safe = self.folder.is_remote or abs(listed_at - self.status.changed) > tick
        return self.signature if is_safe else None

    @contextmanager
    def opened(self) -> Iterator[tuple[BinaryIO, str, int]]:
        """Give the file with its hash and size, which are sure to describe the bytes read."""
        if self.problem:
            raise BadFileError(self.problem)
        with ExitStack() as stack:
            if self.content:
                file: BinaryIO = io.BytesIO(self.content)
            else:
                try:
                    file = stack.enter_context(self.path.open_whole(self.status))
                except PermissionError as error:
                    raise BadFileError(PERMISSION_DENIED) from error
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            yield file, content_hash(file), size


def prefetch_files(files: Sequence[SourceFile]) -> Iterator[SourceFile]:
    """Fetch small remote files many at once, or their latency would be all of a build's time."""

    def fetch(file: SourceFile) -> SourceFile:
        if file.problem or file.size > SMALL_FILE_BYTES:
            return file
        with file.path.open_whole(file.status) as opened:
            return file._replace(content=opened.read())

    return prefetch(fetch, files) if files and files[0].folder.is_remote else iter(files)


def sample_listing(folder: StoragePath) -> list[str]:
    """Return the files that `tile-assets sample` wrote into a folder, if it did."""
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
        return self.root.listed()

    def list_again(self) -> None:
        """Refresh the listing of a bucket, which is otherwise listed only once."""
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
        """Return each folder of npz files that no collection takes, with the way to include it."""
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
                    # The source's parent folders may be unreadable. Ignoring other failures would
                    # make synthetic rows pass for real ones.
                    is_above = not is_within(parent, self.root)
                    with suppress(*(RefusedError, PermissionError) * is_above):
                        listing = sample_listing(parent)
                        if any((parent / file).exists() for file in listing):
                            return parent, listing
        return None

    @property
    def synthetic_id(self) -> str | None:
        """An id for each synthetic sample, and None for any other data."""
        return self._sample and digest(self._sample[1])

    def notes(self) -> Iterator[str]:
        """Yield warnings about files that a build leaves out, or that were added to a sample."""
        for folder, way in self._passed_over().items():
            yield f"Skipped the npz files in {folder}. To include them, {way}."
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
        """Return the splits that have files.

        A split of only dead links, as from an unmounted disk, has none.
        """
        return [split for split in SPLITS if self._has_files(collection, split)]

    def _has_files(self, collection: str, split: str) -> bool:
        return any(not entry.is_dead_link for _, entry in self._entries(collection, split))

    def require_readable(self, collection: str, split: str) -> None:
        """Raise if a folder or link on the way to a split is out of reach, and not absent."""
        aliases = [name for name, meaning in _SPLIT_FOLDERS.items() if meaning == split]
        names = set(map(_normal_name, (*_WRAPPERS, *Collection(collection).folders, *aliases)))

        def visit(folder: StoragePath, depth: int) -> None:
            for entry in folder.entries():
                is_folder = entry.is_dir or entry.is_dead_link  # Listing a dead link raises.
                if depth and is_folder and _normal_name(entry.name) in names:
                    visit(folder / entry.name, depth - 1)

        try:
            visit(self._top, _DEEPEST)
        except OSError as error:
            raise TileAssetsError(
                f"Whether the source still has {collection} {split} is unknown, so its tables "
                f"were kept: {error}. Make that readable, or remove it."
            ) from None

    def files(self, collection: str, split: str) -> dict[str, SourceFile]:
        """Return a split's files by id, in id order."""
        files: dict[str, SourceFile] = {}
        if not self._has_files(collection, split):
            return files
        for folder, entry in self._entries(collection, split):
            try:
                file = SourceFile.of(folder, entry.name, entry.status())
            except FileNotFoundError:
                continue  # It was removed after the listing.
            if twin := files.get(file.file_id):
                names = " and ".join(sorted(_short_name(each.path) for each in (file, twin)))
                file = min(file, twin, key=lambda each: str(each.path))
                status = file.status._replace(problem=f"two files have this id: {names}")
                file = file._replace(status=status)
            files[file.file_id] = file
        return dict(sorted(files.items()))

    def require_files(self) -> None:
        if not self._top.is_dir():
            cause = "is not a folder" if self.root.exists() else "does not exist"
            way_out = "Upload it" if self.root.is_remote else "Mount it"
            raise TileAssetsError(
                f"The source {self.root} {cause}, so nothing was changed. {way_out}, name another "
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

    def _entries(self, collection: str, split: str) -> Iterator[tuple[StoragePath, Entry]]:
        if collection not in self.folders:
            return
        for child in _subfolders(self.folders[collection]):
            if _SPLIT_FOLDERS.get(child.name.lower()) == split:
                yield from ((child, entry) for entry in child.entries() if _is_npz(entry))


def _subfolders(folder: StoragePath) -> list[StoragePath]:
    try:
        return [folder / name for name in sorted(folder.folder_names())]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _split_parents(folder: StoragePath, depth: int) -> Iterator[StoragePath]:
    """Find the folders that hold split folders."""
    children = _subfolders(folder)
    if any(child.name.lower() in _SPLIT_FOLDERS for child in children):
        yield folder
    for child in children if depth else ():
        if child.is_readable():
            yield from _split_parents(child, depth - 1)


def _npz_folders(folder: StoragePath, depth: int) -> Iterator[StoragePath]:
    with suppress(OSError):
        if any(map(_is_npz, folder.entries())):
            yield folder
        for child in _subfolders(folder) if depth else ():
            if child.name[0] not in "._":
                yield from _npz_folders(child, depth - 1)


def _collection_at(folder: StoragePath, root: StoragePath) -> str | None:
    """Return the collection that a path names, if its kind's folder is `root`'s child or above."""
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
    return entry.name.lower().endswith(".npz") and entry.name[0] != "." and not entry.is_dir


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _short_name(path: StoragePath) -> str:
    return _text("/".join(path.parts[-2:]))
