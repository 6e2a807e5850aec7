"""Finding collections, splits and files, wherever people usually keep them."""

import errno
import io
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tile_assets._errors import TileAssetsError
from tile_assets._schema.collections import COLLECTIONS, SPLITS, TILE
from tile_assets._sources.fingerprint import content_hash, digest, signature
from tile_assets._sources.npz import BadFileError

SYNTHETIC_MARKER = "SYNTHETIC.json"

_WRAPPERS = ("npz", "npz_all", "predict-ai-model-runtime")
_SPLIT_FOLDERS = {split: split for split in SPLITS} | {"val": "valid", "validation": "valid"}
_DENIED = "permission to read it is denied"
_READ_WHOLE = 8 << 20


class SourceFile(NamedTuple):
    file_id: str
    folder: str
    name: str
    size: int
    signature: str
    changed_at: float
    problem: str | None = None
    """What is wrong with it, if that shows without opening it."""

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    @contextmanager
    def opened(self) -> Iterator[tuple[BinaryIO, str, os.stat_result]]:
        """The file with its hash and status, which are sure to describe the bytes read."""
        if self.problem:
            raise BadFileError(self.problem)
        try:
            file = open(self.path, "rb")  # noqa: SIM115
        except PermissionError as error:
            raise BadFileError(_DENIED) from error
        with file:
            status = os.fstat(file.fileno())
            content = io.BytesIO(file.read()) if status.st_size <= _READ_WHOLE else file
            yield content, content_hash(content), status
            if signature(os.fstat(file.fileno())) != signature(status):
                raise OSError(errno.EAGAIN, "The file changed while it was being read", self.path)


def sample_listing(folder: Path) -> list[str]:
    """The files that `tile-assets sample` wrote into a folder, if it did."""
    try:
        return [str(file) for file in json.loads((folder / SYNTHETIC_MARKER).read_bytes())["files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def absolute(path: str | os.PathLike[str]) -> Path:
    """Symlinks are kept, so that a remembered link follows its target when that changes."""
    expanded = Path(os.path.expanduser(path))
    return expanded.resolve() if ".." in expanded.parts else expanded.absolute()


@dataclass(frozen=True)
class Source:
    root: Path
    unnamed: str = TILE.name
    """The collection that `root` is, if it holds split folders and its path does not tell."""

    @cached_property
    def folders(self) -> dict[str, Path]:
        """The folder of each collection that is here."""
        root = self.root
        while True:
            found = {
                name: folder
                for name, collection in COLLECTIONS.items()
                if (folder := _locate(root, collection.folders))
            }
            if found:
                return found
            children = _subfolders(root)
            wrappers = [child for child in children if child.name.lower() in _WRAPPERS]
            if not wrappers:
                has_splits = any(child.name.lower() in _SPLIT_FOLDERS for child in children)
                return {self.unnamed: root} if has_splits else {}
            root = wrappers[0]

    @cached_property
    def _sample(self) -> tuple[Path, list[str]] | None:
        """The top of the synthetic sample that this is, and the files that it was written with."""
        for name, folder in self.folders.items():
            for path in (folder, folder.resolve()):
                for parent in path.parents[: len(COLLECTIONS[name].folders)]:
                    if any((parent / file).exists() for file in sample_listing(parent)):
                        return parent, sample_listing(parent)
        return None

    @property
    def synthetic_id(self) -> str | None:
        """Tells one synthetic sample from another, and is None for any other data."""
        return self._sample and digest(self._sample[1])

    def strangers(self) -> list[str]:
        """Files that were put into a synthetic sample, and would pass as part of it."""
        if not self._sample:
            return []
        names = {file.rpartition("/")[2] for file in self._sample[1]}
        entries = (
            entry
            for name in self.folders
            for split in SPLITS
            for _, entry in self._entries(name, split)
        )
        return sorted(entry.name for entry in entries if entry.name not in names)

    def splits(self, collection: str) -> list[str]:
        """The splits that have files. Nothing but dead links is what an unmounted disk leaves."""
        return [split for split in SPLITS if self._has_files(collection, split)]

    def _has_files(self, collection: str, split: str) -> bool:
        return any(os.path.exists(entry) for _, entry in self._entries(collection, split))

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
                    + " and ".join(sorted(map(_short_name, (twin.path, entry.path))))
                )
            files[file.file_id] = file
        return dict(sorted(files.items()))

    def require_files(self) -> None:
        if not self.root.is_dir():
            cause = "is not a folder" if self.root.exists() else "does not exist"
            raise TileAssetsError(
                f"The source {self.root} {cause}, so nothing was changed. Mount it, name another "
                "with --source, or get data with `tile-assets download` or `tile-assets sample`."
            )
        if not any(self.splits(collection) for collection in self.folders):
            raise TileAssetsError(
                f"The source {self.root} holds no npz files where they are expected, so nothing "
                "was changed. Point --source at the folder that holds tile/xla/train, or at one "
                "that holds train, valid or test."
            )

    def _entries(self, collection: str, split: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        if collection not in self.folders:
            return
        for child in _subfolders(self.folders[collection]):
            if _SPLIT_FOLDERS.get(child.name.lower()) == split:
                folder = str(child)
                with os.scandir(folder) as entries:
                    for entry in entries:
                        name = entry.name
                        if name.lower().endswith(".npz") and name[0] != "." and not entry.is_dir():
                            yield folder, entry


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in entries if entry.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _locate(root: Path, folders: tuple[str, ...]) -> Path | None:
    """Follow the part of a collection's path that `root` has not already covered."""
    spellings = {tuple(part.lower() for part in path.parts) for path in (root, root.resolve())}
    for covered in range(len(folders) + 1):
        if covered and all(parts[-covered:] != folders[:covered] for parts in spellings):
            continue
        found = [root]
        for name in folders[covered:]:
            found = [sub for at in found for sub in _subfolders(at) if sub.name.lower() == name]
        if found:
            return found[0]
    return None


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _short_name(path: str) -> str:
    return _text("/".join(Path(path).parts[-2:]))


def describe_file(folder: str, entry: os.DirEntry[str] | Path) -> SourceFile:
    file_id, problem = _text(entry.name.rpartition(".")[0] or entry.name), None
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
