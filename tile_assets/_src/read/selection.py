"""Which files of which shards a reader takes: whole splits, or files by id across them."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tile_assets._src.errors import TileAssetsError, format_list, plural, suggest
from tile_assets._src.parquet.arrow_io import read_arrow
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.lineage import Place
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.tables.table import Table
from tile_assets._src.utils.arguments import as_tuple, check_choice

Splits = str | Sequence[str]
FileIds = Iterable[str]


@dataclass(frozen=True)
class StoredShard:
    snapshot: Snapshot
    collection: str
    split: str
    name: str
    only: frozenset[str] | None = None
    """The files that are chosen, unless all are."""

    @property
    def place(self) -> Place:
        return self.collection, self.split

    def has(self, file_id: str) -> bool:
        return self.only is None or file_id in self.only

    def file(self, table: str) -> StoredFile:
        return self.snapshot.shard_file(self.collection, table, self.split, self.name)

    def listed(self) -> Mapping[str, Mapping[str, Any]]:
        """All of the shard's rows in the `file` table, by id."""
        file = self.file("file")
        return _rows_by_id(file.verified(), file.hash)

    def metadata(self) -> dict[str, FileMetadata]:
        """The metadata of the chosen files that are good."""
        blob = self.snapshot.table(self.collection, "file", self.split).parts[self.name].summary
        summary = self.snapshot.summary(blob) if blob else {}
        if not summary and self.listed():
            raise TileAssetsError(
                f"{self.snapshot.root} has lost its record of {self.file('file').label}. "
                "Run `tile-assets build`."
            )
        chosen = filter(self.has, summary)
        return {
            name: metadata
            for name in chosen
            if not (metadata := FileMetadata(*summary[name])).error
        }


@lru_cache(256)
def _rows_by_id(path: Path, _: str) -> dict[str, dict[str, Any]]:
    return {row["file_id"]: row for row in read_arrow(path).to_pylist()}


def named_splits(split: object) -> list[str]:
    """Return the given split or splits as a list without repeats."""
    names = as_tuple(split) or [split]
    return list(dict.fromkeys(check_choice("split", name, SPLITS) for name in names))


def file_ids(files: object, option: str = "files") -> list[str] | None:
    """Return `files=` as a list, so that it can be iterated more than once."""
    if files is None:
        return None
    ids = as_tuple(files)
    if not ids or not all(isinstance(name, str) for name in ids):
        raise TileAssetsError(
            f"{option} is {reprlib.repr(files)}. Pass one or more file ids, "
            'as scan("file") has them.'
        )
    return list(dict.fromkeys(map(str, ids)))


class FoldFiles(list[str]):
    """One side of a fold. It knows the files that a scaling for it is fitted on."""

    train: list[str] | None = None
    """The fold's training side, unless this is that side."""


def files_to_fit_on(
    files: object, fit_on: object, scale: object, drop_constant: bool
) -> list[str] | None:
    """Return the ids that a loader fits its scaling on. None stands for the train split."""
    fits = not isinstance(scale, Mapping) and (scale is not None or drop_constant)
    if fit_on is not None and not fits:
        raise TileAssetsError(
            'fit_on is only for scale="standard", scale="minmax" and drop_constant, and there is '
            "nothing to fit. Leave it out."
        )
    if fit_on is not None or files is None or not fits:
        return file_ids(fit_on, "fit_on")
    if isinstance(files, FoldFiles):
        return file_ids(files if files.train is None else files.train)
    raise TileAssetsError(
        "With files, scale and drop_constant need fit_on, so that validation files are never "
        "fitted on. Pass the ids of your training files as fit_on, to the loaders of both sides. "
        "Or pass the training loader's `scaling` as scale."
    )


def require_ids(table: Table) -> None:
    if "file_id" not in table.schema:
        raise TileAssetsError(f"{table.name} has no file_id to choose rows by. Leave out files.")


def select(
    snapshot: Snapshot,
    collections: Sequence[str],
    split: Splits,
    files: Sequence[str] | None,
    table: str = "file",
) -> list[StoredShard]:
    """Select shards. `files` come from whichever split has them, and `split` decides if several do.

    `table` is the one to be read.
    """
    splits = named_splits(split)
    if files is None:
        return [s for c in collections for n in splits for s in shards_of(snapshot, c, n, table)]
    shards = _holding(snapshot, collections, splits, files)
    for collection, name in {(shard.collection, shard.split) for shard in shards}:
        snapshot.require_joinable(collection, [table], name)
    return shards


def _holding(
    snapshot: Snapshot, collections: Sequence[str], splits: Sequence[str], files: Sequence[str]
) -> list[StoredShard]:
    chosen: list[StoredShard] = []
    known: dict[str, str | None] = {}
    for collection in collections:
        built = snapshot.splits(collection, "file") or splits
        shards = [shard for name in built for shard in shards_of(snapshot, collection, name)]
        rows = [{name: row["error"] for name, row in shard.listed().items()} for shard in shards]
        good = [{name for name, error in errors.items() if not error} for errors in rows]
        wanted = set(files)
        elsewhere = wanted.difference(
            *(ids for shard, ids in zip(shards, good, strict=True) if shard.split in splits)
        )
        for shard, ids, errors in zip(shards, good, rows, strict=True):
            known |= errors
            if only := frozenset(ids & (wanted if shard.split in splits else elsewhere)):
                chosen.append(StoredShard(snapshot, collection, shard.split, shard.name, only))
    found = set[str]().union(*(shard.only or () for shard in chosen))
    if lacking := [name for name in files if name not in found]:
        if error := known.get(lacking[0]):
            raise TileAssetsError(
                f"{lacking[0]}.npz was skipped because {error}. Leave it out of files, or replace "
                "it and build again."
            )
        raise TileAssetsError(
            f"files has {plural(len(lacking), 'id')} that {format_list(collections)} lacks: "
            f"{format_list(lacking)}.{suggest(lacking[0], known)} Name the right collection, or "
            'take the ids from scan("file").'
        )
    return chosen


def shards_of(
    snapshot: Snapshot, collection: str, split: str, table: str = "file"
) -> list[StoredShard]:
    parts = snapshot.table(collection, table, split).parts
    return [StoredShard(snapshot, collection, split, name) for name in parts]
