"""Any table as a lazy frame, and the names of its features."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl
from polars.io.plugins import register_io_source

from tile_assets._src.kinds import kind_of
from tile_assets._src.kinds.layout_rows import read_choices, with_layouts
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.read.examples import example_inputs, scan_examples
from tile_assets._src.read.output import open_snapshot, stored_tables
from tile_assets._src.read.selection import (
    FileIds,
    Splits,
    StoredShard,
    file_ids,
    named_splits,
    require_ids,
    select,
)
from tile_assets._src.schema.choices import Choices
from tile_assets._src.snapshots.lineage import require_one_version
from tile_assets._src.snapshots.sharding import Sharding
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.storage.uri import Location
from tile_assets._src.tables.training import not_features
from tile_assets._src.utils.arguments import check_choice
from tile_assets._src.utils.prefetch import AT_ONCE, prefetch

_POINTERS = ("computation_id", "first_node", "root_node", "layout_index", "from", "to")


def scan(
    table: str,
    split: Splits | None = None,
    collection: str = "tile_xla",
    out: Location | None = None,
    *,
    files: FileIds | None = None,
    snapshot: int | str | None = None,
) -> pl.LazyFrame:
    """Open a table or a feature as a lazy frame, which stays on the snapshot that it opened.

    `examples` is `training` over every config, joined as it is read. `split` is one, several, or
    None for all that are built. Unless it is one, the frame has a `split` column. `files` takes
    those ids, from whichever split has them. `snapshot` is a number or a tag.
    """
    opened, ids = open_snapshot(out, snapshot), file_ids(files)
    declared = stored_tables(opened, collection)
    check_choice("table", table, [*declared, "examples"])
    stored = "config" if table == "examples" else table
    splits = opened.splits(collection, stored) if split is None else named_splits(split)
    if not splits:
        raise opened.not_built(collection, stored, None)
    chosen: dict[str, list[StoredShard]] = {name: [] for name in splits}
    if ids is not None:
        require_ids(declared[stored])
        chosen = {}
        for shard in select(opened, [collection], splits, ids):
            chosen.setdefault(shard.split, []).append(shard)
    # One split of a named snapshot can always be looked at, even if its project is gone.
    if snapshot is None or len(chosen) > 1:
        first = next(iter(chosen))
        read = example_inputs(opened, collection, first) if table == "examples" else [table]
        require_one_version(opened, [(collection, name) for name in chosen], read)
    frames = []
    for name, shards in chosen.items():
        rows = scan_table(opened, collection, table, name, [shard.name for shard in shards])
        if only := [file_id for shard in shards for file_id in shard.only or ()]:
            rows = rows.filter(pl.col("file_id").is_in(only))
        frames.append(rows if isinstance(split, str) else rows.with_columns(split=pl.lit(name)))
    return pl.concat(frames, parallel=False) if len(frames) > 1 else frames[0]


def feature_names(
    table: str = "training",
    collection: str = "tile_xla",
    out: Location | None = None,
    *,
    snapshot: int | str | None = None,
) -> list[str]:
    """Return a table's numeric columns that a model may take: no key, no runtime and no label."""
    opened = open_snapshot(out, snapshot)
    declared = stored_tables(opened, collection)
    name = check_choice("table", "training" if table == "examples" else table, declared)
    if not opened.splits(collection, name):
        raise opened.not_built(collection, name, None)
    columns = (c for c in declared[name].values if c.dtype.is_numeric() and not c.measured)
    others = (*not_features(declared[name].schema.names()), *_POINTERS)
    return [] if declared[name].is_curation else [c.name for c in columns if c.name not in others]


def scan_table(
    snapshot: Snapshot, collection: str, table: str, split: str, shards: Sequence[str] = ()
) -> pl.LazyFrame:
    """If `shards` of the `file` table are named, the frame may leave out other files' rows."""
    if table == "examples":
        return scan_examples(snapshot, collection, split)
    files = snapshot.files(collection, table, split)
    if shards and _is_sharded_like_file(snapshot, collection, table, split):
        files = {name: files[name] for name in shards}
    rows = _scan_stored(list(files.values()))
    if table != "config" or not kind_of(collection).has_config_nodes:
        return rows

    def choices_of(file_id: str) -> Choices:
        shard = Sharding(None).shard_of(file_id)
        return read_choices(snapshot.shard_file(collection, "choice", split, shard).verified())

    return with_layouts(rows, choices_of)


def _is_sharded_like_file(snapshot: Snapshot, collection: str, table: str, split: str) -> bool:
    """A table that is behind `file` may have fewer shards, or other files under the same names."""
    own, of_file = (snapshot.table(collection, name, split) for name in (table, "file"))
    return own.sharding == of_file.sharding and own.parts.keys() == of_file.parts.keys()


def _scan_stored(files: list[StoredFile]) -> pl.LazyFrame:
    schema = scan_parquet(files[0].verified()).collect_schema()
    if not files[0].is_read_in_place:
        return register_io_source(partial(_read_copies, files), schema=schema)

    def guard(*_: object) -> Iterator[pl.DataFrame]:
        """Verify the files, and yield no rows. It runs first whenever the frame is collected."""
        for file in files:
            file.verified()
        yield from ()

    rows = scan_parquet(*(file.path for file in files), schema=schema)
    return pl.concat([register_io_source(guard, schema=schema), rows], parallel=False)


def _narrowed(
    rows: pl.LazyFrame, columns: list[str] | None, predicate: pl.Expr | None
) -> pl.LazyFrame:
    rows = rows if predicate is None else rows.filter(predicate)
    return rows if columns is None else rows.select(columns)


def _read_copies(
    files: list[StoredFile],
    columns: list[str] | None,
    predicate: pl.Expr | None,
    limit: int | None,
    _: int | None,
) -> Iterator[pl.DataFrame]:
    """Fetch or convert files in turn, so that a table's first rows cost only its first files."""
    ahead = AT_ONCE if limit is None and not files[0].convert else 1
    for path in prefetch(StoredFile.verified, files, ahead):
        rows = scan_parquet(path) if limit is None else scan_parquet(path).head(limit)
        limit = None if limit is None else limit - rows.select(pl.len()).collect().item()
        yield _narrowed(rows, columns, predicate).collect()
        if limit == 0:
            return
