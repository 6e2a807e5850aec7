"""Going straight to one file's rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from tile_assets._errors import TileAssetsError, name_some, suggest
from tile_assets._schema.collections import Collection, splits_named
from tile_assets._store.manifest import parts_in
from tile_assets._store.output import Output
from tile_assets._store.parquet import scan_parts


@dataclass(frozen=True)
class StoredFile:
    output: Output
    collection: Collection
    split: str
    file_id: str

    def _candidates(self, table: str) -> list[Path]:
        """The file's shard, or every shard while the manifest is behind the folder."""
        folder = self.output.folder(self.collection.name, table, self.split)
        parts = parts_in(folder)
        record = self.output.split_record(self.collection.name, self.split)
        if record and all(part.sharding == record.sharding.id for part in parts):
            shard = record.sharding.shard_of(self.file_id)
            parts = [part for part in parts if part.shard == shard]
        return [folder / str(part) for part in parts]

    def _matching(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.filter(pl.col("file_id") == self.file_id)

    def exists(self) -> bool:
        with self.output.reading(self.collection.name, ["file"], [self.split]):
            return bool(self._candidates("file")) and not self.rows("file").is_empty()

    def path(self, table: str) -> Path:
        paths = self._candidates(table)
        if not paths:
            raise TileAssetsError(
                f"The {table} table in {self.output.root} has lost the shard that holds "
                f"{self.file_id}. Run `tile-assets build`."
            )
        for path in paths[:-1]:
            if self._matching(scan_parts([path])).select(pl.len()).collect().item():
                return path
        return paths[-1]

    def scan(self, table: str, row_index: str | None = None) -> pl.LazyFrame:
        rows = scan_parts([self.path(table)])
        return self._matching(rows.with_row_index(row_index) if row_index else rows)

    def rows(self, table: str) -> pl.DataFrame:
        return self.scan(table).collect()

    def __str__(self) -> str:
        return f"--collection {self.collection.name} --split {self.split}"


@contextmanager
def find_file(
    output: Output, collections: Sequence[Collection], split: str | None, file_id: str
) -> Iterator[StoredFile]:
    """The one good file with this id, which no build can change until the block ends."""
    places = [
        (collection, name)
        for collection in collections
        for name in output.built_splits(collection.name, "file")
        if name in splits_named(split)
    ]
    if not places:
        splits_named(split)
        raise output.not_built(collections[0].name, "file", split)
    for spelling in dict.fromkeys((file_id, file_id.removesuffix(".npz"))):
        candidates = (StoredFile(output, *place, spelling) for place in places)
        if matches := [file for file in candidates if file.exists()]:
            break
    else:
        raise _unknown(output, places, file_id)
    if len(matches) > 1:
        raise TileAssetsError(
            f"Several files have the id {file_id}. Choose one: {'; '.join(map(str, matches))}."
        )
    (file,) = matches
    with output.reading(file.collection.name, ["file"], [file.split]):
        for error in file.rows("file")["error"].drop_nulls():
            raise TileAssetsError(
                f"{file.split}/{file.file_id}.npz was skipped because {error}. "
                "Replace it and build again."
            )
        yield file


def _unknown(
    output: Output, places: Sequence[tuple[Collection, str]], file_id: str
) -> TileAssetsError:
    known = {
        name: None
        for collection, split in places
        for paths in [output.table_files(collection.name, "file", split)]
        for name in scan_parts(paths).select("file_id").collect().to_series()
    }
    partial = [name for name in known if file_id.lower() in name.lower()]
    hint = f" Did you mean {name_some(partial, 5)}?" if partial else suggest(file_id, known)
    collections = name_some(dict.fromkeys(collection.name for collection, _ in places))
    splits = name_some(dict.fromkeys(split for _, split in places))
    return TileAssetsError(
        f"There is no file {file_id!r} in {collections} ({splits})."
        + (hint or " `tile-assets peek file` lists the ids.")
    )
