"""Going straight to one file's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from tile_assets._errors import TileAssetsError, name_some, suggest
from tile_assets._parquet import scan_parquet
from tile_assets._query.frames import scan_table
from tile_assets._schema.collections import splits_named
from tile_assets._store.sharding import Sharding
from tile_assets._store.snapshot import Snapshot


@dataclass(frozen=True)
class FileRows:
    snapshot: Snapshot
    collection: str
    split: str
    file_id: str

    def _shards(self) -> list[str]:
        """Its shard, or every shard where an output of format 1 has lost track."""
        stored = self.snapshot.table(self.collection, "file", self.split)
        sharding = Sharding(self.snapshot.manifest(self.collection, self.split).bounds)
        if sharding.id != stored.sharding:
            return list(stored.parts)
        return [shard for shard in [sharding.shard_of(self.file_id)] if shard in stored.parts]

    def _path(self, table: str, shard: str) -> Path:
        if file := self.snapshot.files(self.collection, table, self.split).get(shard):
            return file.verified()
        raise TileAssetsError(
            f"The {table} table in {self.snapshot.root} has lost the shard that holds "
            f"{self.file_id}. Run `tile-assets build`."
        )

    @cached_property
    def found(self) -> tuple[str, pl.DataFrame] | None:
        """Its shard, and its row of `file`."""
        for shard in self._shards():
            if len(
                row := scan_parquet(self._path("file", shard))
                .filter(file_id=self.file_id)
                .collect()
            ):
                return shard, row
        return None

    def path(self, table: str) -> Path:
        assert self.found
        return self._path(table, self.found[0])

    def rows(self, table: str) -> pl.DataFrame:
        return scan_parquet(self.path(table)).filter(file_id=self.file_id).collect()

    def __str__(self) -> str:
        return f"--collection {self.collection} --split {self.split}"


def find_file(
    snapshot: Snapshot, collections: Sequence[str], split: str | None, file_id: str
) -> FileRows:
    """The one good file with this id."""
    if not isinstance(file_id, str):
        raise TileAssetsError(
            f'file_id is {file_id!r}. Pass the name of an npz file, as scan("file") has it.'
        )
    wanted = splits_named(split)
    everywhere = [(name, s) for name in snapshot.collections for s in snapshot.splits(name, "file")]
    places = [(name, s) for name, s in everywhere if name in collections and s in wanted]
    if not (matches := _matches(snapshot, places, file_id)):
        if elsewhere := _matches(snapshot, everywhere, file_id):
            having = " and ".join(f"{file.collection} {file.split}" for file in elsewhere)
            raise TileAssetsError(
                f"There is no file {file_id!r} in {name_some(collections)} {split or ''}".rstrip()
                + f", but {having} has it. Name that collection and split."
            )
        if not places:
            raise snapshot.not_built(collections[0], "file", split)
        raise _unknown(snapshot, places, file_id)
    if len(matches) > 1:
        raise TileAssetsError(
            f"Several files have the id {file_id}. Choose one: {'; '.join(map(str, matches))}."
        )
    (file,) = matches
    if file.found and (error := file.found[1]["error"].item()):
        raise TileAssetsError(
            f"{file.split}/{file.file_id}.npz was skipped because {error}. "
            "Replace it and build again."
        )
    return file


def _matches(snapshot: Snapshot, places: Sequence[tuple[str, str]], file_id: str) -> list[FileRows]:
    for spelling in dict.fromkeys((file_id, file_id.removesuffix(".npz"))):
        candidates = (FileRows(snapshot, *place, spelling) for place in places)
        if matches := [file for file in candidates if file.found]:
            return matches
    return []


def _unknown(
    snapshot: Snapshot, places: Sequence[tuple[str, str]], file_id: str
) -> TileAssetsError:
    known = {
        name: None
        for collection, split in places
        for name in scan_table(snapshot, collection, "file", split).collect()["file_id"]
    }
    partial = [name for name in known if file_id.lower() in name.lower()]
    hint = f" Did you mean {name_some(partial, 5)}?" if partial else suggest(file_id, known)
    collections, splits = (name_some(dict.fromkeys(names)) for names in zip(*places, strict=True))
    return TileAssetsError(
        f"There is no file {file_id!r} in {collections} ({splits})."
        + (hint or " `tile-assets peek file` lists the ids.")
    )
