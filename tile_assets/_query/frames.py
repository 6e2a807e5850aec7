"""`scan`: any table as a lazy frame."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Iterator
from functools import partial

import polars as pl
from polars.io.plugins import register_io_source

from tile_assets._arguments import one_of
from tile_assets._files import Location
from tile_assets._parquet import scan_parquet
from tile_assets._query.examples import scan_examples
from tile_assets._query.opening import open_snapshot, stored_tables
from tile_assets._schema.collections import splits_named
from tile_assets._store.cache import Cache
from tile_assets._store.snapshot import Snapshot
from tile_assets._store.stored_file import StoredFile


def scan(
    table: str,
    split: str | None = None,
    collection: str = "tile_xla",
    out: Location | None = None,
    *,
    snapshot: int | str | None = None,
) -> pl.LazyFrame:
    """A table or a feature as a lazy frame, which stays on the snapshot that it opened.

    `examples` is `training` over every config, joined as it is read. With no `split`, the frame
    has every built split, and a `split` column. `snapshot` is a number or a tag.
    """
    opened = open_snapshot(out, snapshot)
    one_of("table", table, [*stored_tables(opened, collection), "examples"])
    if split is not None:
        return scan_table(opened, collection, table, *splits_named(split))
    stored = "config" if table == "examples" else table
    if not (splits := opened.splits(collection, stored)):
        raise opened.not_built(collection, stored, None)
    frames = [
        scan_table(opened, collection, table, s).with_columns(split=pl.lit(s)) for s in splits
    ]
    return pl.concat(frames, parallel=False)


def scan_table(snapshot: Snapshot, collection: str, table: str, split: str) -> pl.LazyFrame:
    if table == "examples":
        return scan_examples(snapshot, collection, split)
    files = list(snapshot.files(collection, table, split).values())
    cache = Cache(snapshot.disk, collection, split)
    schema = scan_parquet(files[0].verified()).collect_schema()
    if files[0].unmigrated:
        return register_io_source(partial(_wherever_they_are, files), schema=schema)

    def guard(*_: object) -> Iterator[pl.DataFrame]:
        """It has no rows. It runs first, whenever the frame is collected."""
        for file in files:
            if not cache.is_intact(file.path, file.hash):
                file.verified()
        yield from ()

    rows = scan_parquet(*(file.path for file in files), schema=schema)
    return pl.concat([register_io_source(guard, schema=schema), rows], parallel=False)


def _wherever_they_are(
    files: list[StoredFile],
    columns: list[str] | None,
    predicate: pl.Expr | None,
    limit: int | None,
    _: int | None,
) -> Iterator[pl.DataFrame]:
    """The files of format 1 move when it is migrated, which may happen before this is called."""
    rows = scan_parquet(*(file.verified() for file in files))
    rows = rows if limit is None else rows.head(limit)
    rows = rows if predicate is None else rows.filter(predicate)
    yield from (rows if columns is None else rows.select(columns)).collect_batches()
