"""Find the described shards that a reader was pointed at."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tile_assets._src.errors import TileAssetsError, format_list, suggest
from tile_assets._src.storage.uri import Location, StoragePath, is_location, resolve_uri
from tile_assets._src.tfrecord.description import SUFFIX, Description, RecordFile, load_description
from tile_assets._src.tfrecord.destination import Destination
from tile_assets._src.tfrecord.framing import rewritten
from tile_assets._src.utils.arguments import as_tuple

Folders = Location | Sequence[Location] | Mapping[str, Location]


class Piece(NamedTuple):
    """A run of records within a shard."""

    path: StoragePath
    shard: RecordFile
    start: int
    stop: int
    version: str
    """The file's version when the reader was made."""


@dataclass(frozen=True)
class RecordSource:
    name: str
    folder: StoragePath
    description: Description
    stored_description: bytes
    versions: dict[str, str]
    """The version of each shard's file."""
    description_path: StoragePath

    def pieces(self, records: range) -> Iterator[Piece]:
        first = 0
        for shard in self.description.shards:
            start, stop = max(records.start - first, 0), min(records.stop - first, shard.records)
            if start < stop:
                yield Piece(self.folder / shard.file, shard, start, stop, self.versions[shard.file])
            first += shard.records


def is_several(folders: Folders, collection: str | Sequence[str] | None) -> bool:
    """Whether a list was given. One item counts, so that records have one form for any length."""
    return not (is_location(folders) and isinstance(collection, str | None))


def open_sources(
    folders: Folders, collection: str | Sequence[str] | None, split: str | None
) -> list[RecordSource]:
    if is_location(folders):
        root = resolve_uri(folders)
        if collection is None:
            folder = _only_collection(root)
            named = [(folder.name, folder)]
        else:
            names = map(str, as_tuple(collection))
            named = [(name, _collection_in(root, name)) for name in names]
    elif collection is not None:
        raise TileAssetsError("Give either several folders, or one folder and `collection`.")
    elif isinstance(folders, Mapping):
        named = [(name, resolve_uri(folder)) for name, folder in folders.items()]
    else:
        named = [(folder.name, folder) for folder in map(resolve_uri, as_tuple(folders))]

    if not named or len(dict(named)) < len(named):
        raise TileAssetsError(
            f"The collections are {[name for name, _ in named]}. Give at least one, each with a "
            "name of its own. A dict from names to folders sets the names."
        )
    if split is None:
        splits = _splits(named[0][1])
        split = splits[0] if len(splits) == 1 else "train"
    sources = [_open_source(name, folder, split) for name, folder in named]
    _require_same_features({str(each.folder): each.description for each in sources})
    return sources


def _splits(folder: StoragePath) -> list[str]:
    """Return a folder's splits. Unfinished ones count, so another is never read in their place."""
    described = {path.name.removesuffix(SUFFIX) for path in folder.glob(f"*{SUFFIX}")}
    return sorted(described | {path.stem[1:] for path in folder.glob(".*.staging")})


def _collections(root: StoragePath) -> list[str]:
    return sorted(path.name for path in root.glob("*") if _splits(path))


def _only_collection(root: StoragePath) -> StoragePath:
    names = [] if _splits(root) else _collections(root)
    if len(names) > 1:
        raise TileAssetsError(
            f"{root} holds {format_list(names)}. Pass `collection` with one, or a list to mix them."
        )
    return root / names[0] if names else root


def _collection_in(root: StoragePath, name: str) -> StoragePath:
    if not (root / name).is_dir():
        names = _collections(root)
        raise TileAssetsError(
            f"{root} has no collection {name!r}.{suggest(name, names)} "
            f"It has {format_list(names) or 'none'}. `tile-assets export` adds them."
        )
    return root / name


def _open_source(name: str, folder: StoragePath, split: str) -> RecordSource:
    place = Destination(folder, split)
    if (path := place.description_path).is_file():
        stored, description = path.read_bytes(), load_description(path)
        _require_splits_of_one_version(folder, description)
        folder = folder.listed()
        shards = [folder / shard.file for shard in description.shards]
        versions = {each.name: each.status().version for each in shards if each.is_file()}
        # A writer removes the description before it touches a shard.
        if not path.is_file() or path.read_bytes() != stored:
            raise rewritten(folder)
        if lost := [shard.name for shard in shards if shard.name not in versions]:
            raise TileAssetsError(
                f"{folder} lacks {format_list(lost, 3)}. Copy the folder again, or write it again."
            )
        return RecordSource(name, folder, description, stored, versions, path)
    if place.staging.exists():
        cause = "its writing is under way or was interrupted. Let it finish, or run it again"
    elif folder.is_file():
        cause = "it is a file. Give its folder, or give `read` this one file alone"
    elif glob.has_magic(str(folder)) and not folder.is_dir():
        cause = "there is no such folder, and only `read` takes a pattern, which must match a file"
    elif not folder.is_dir():
        cause = "there is no such folder. Give one that `tile-assets export` or `write` made"
    elif others := _splits(folder):
        cause = f"it has only {format_list(others)}. Pass one of those as `split`"
    else:
        cause = (
            f"it has no {place.description_path.name}. Export it again. To read files from "
            "elsewhere, give `read` a pattern such as 'folder/*.tfrecord'"
        )
    raise TileAssetsError(f"Cannot read the split {split!r} of {folder}: {cause}.")


def _require_splits_of_one_version(folder: StoragePath, description: Description) -> None:
    """Refuse a folder in which only some splits were exported again after a feature's edit."""
    if not description.feature_versions:
        return
    described = {}
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(TileAssetsError, FileNotFoundError):  # Its own reader reports that.
            described[str(folder / path.name.removesuffix(SUFFIX))] = load_description(path)
    _require_same_features(described)


def _require_same_features(descriptions: Mapping[str, Description]) -> None:
    first_seen: dict[str, tuple[str, str]] = {}
    for place, description in descriptions.items():
        for name, version in description.feature_versions.items():
            other_place, other_version = first_seen.setdefault(name, (place, version))
            if other_version != version:
                raise TileAssetsError(
                    f"{other_place} and {place} were exported with different versions of the "
                    f"feature {name}. Build all of them, and run `tile-assets export` again."
                )
