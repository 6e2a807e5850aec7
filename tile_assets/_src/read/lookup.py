"""Going straight to one file's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from tile_assets._src.errors import TileAssetsError, format_list, suggest
from tile_assets._src.kinds import kind_of
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.read.selection import StoredShard, shards_of
from tile_assets._src.read.shard_arrays import ShardArrays
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.snapshots.sharding import Sharding
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.utils.arguments import check_choice


@dataclass(frozen=True)
class FileRows:
    shard: StoredShard
    file_id: str

    @property
    def listed(self) -> Mapping[str, Any]:
        """The file's row in the `file` table."""
        return self.shard.listed()[self.file_id]

    def rows(self, table: str) -> pl.DataFrame:
        path = self.shard.file(table).verified()
        return scan_parquet(path).filter(file_id=self.file_id).collect()

    def arrays(self, *tables: str, hops: int | None = None) -> ShardArrays:
        files = {table: self.shard.file(table) for table in tables}
        for file in files.values():
            file.verified()  # Reports damage even if the arrays are cached.
        return ShardArrays(kind_of(self.shard.collection), files, hops)

    def __str__(self) -> str:
        return f"--collection {self.shard.collection} --split {self.shard.split}"


def find_file(
    snapshot: Snapshot, collections: Sequence[str], split: str | None, file_id: str
) -> FileRows:
    """Return the one good file with this id."""
    if not isinstance(file_id, str):
        raise TileAssetsError(
            f'file_id is {file_id!r}. Pass the name of an npz file, as scan("file") has it.'
        )
    wanted = SPLITS if split is None else (check_choice("split", split, SPLITS),)
    everywhere = [(name, s) for name in snapshot.collections for s in snapshot.splits(name, "file")]
    places = [(name, s) for name, s in everywhere if name in collections and s in wanted]
    if not (matches := _matches(snapshot, places, file_id)):
        if elsewhere := _matches(snapshot, everywhere, file_id):
            having = " and ".join(f"{f.shard.collection} {f.shard.split}" for f in elsewhere)
            raise TileAssetsError(
                f"There is no file {file_id!r} in {format_list(collections)} {split or ''}".rstrip()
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
    if error := file.listed["error"]:
        raise TileAssetsError(
            f"{file.shard.split}/{file.file_id}.npz was skipped because {error}. "
            "Replace it and build again."
        )
    return file


def _matches(snapshot: Snapshot, places: Sequence[tuple[str, str]], file_id: str) -> list[FileRows]:
    for spelling in dict.fromkeys((file_id, file_id.removesuffix(".npz"))):
        shards = (shard for place in places for shard in _homes(snapshot, *place, spelling))
        if matches := [FileRows(shard, spelling) for shard in shards if spelling in shard.listed()]:
            return matches
    return []


def _homes(snapshot: Snapshot, collection: str, split: str, file_id: str) -> list[StoredShard]:
    """Return the shard that would have a file, or every shard if their bounds are unknown."""
    stored = snapshot.table(collection, "file", split)
    sharding = Sharding(snapshot.manifest(collection, split).bounds)
    if sharding.id != stored.sharding:
        return shards_of(snapshot, collection, split)
    name = sharding.shard_of(file_id)
    return [StoredShard(snapshot, collection, split, name)] if name in stored.parts else []


def _unknown(
    snapshot: Snapshot, places: Sequence[tuple[str, str]], file_id: str
) -> TileAssetsError:
    shards = (shard for place in places for shard in shards_of(snapshot, *place))
    known = dict.fromkeys(name for shard in shards for name in shard.listed())
    partial = [name for name in known if file_id.lower() in name.lower()]
    hint = f" Did you mean {format_list(partial, 5)}?" if partial else suggest(file_id, known)
    collections, splits = (format_list(dict.fromkeys(names)) for names in zip(*places, strict=True))
    return TileAssetsError(
        f"There is no file {file_id!r} in {collections} ({splits})."
        + (hint or " `tile-assets peek file` lists the ids.")
    )
