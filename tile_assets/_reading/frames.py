"""`scan`: any table as a lazy frame."""

import os
from collections.abc import Iterator, Sequence

import polars as pl
from polars.io.plugins import register_io_source

from tile_assets._errors import TileAssetsError
from tile_assets._features.examples import join_graphs
from tile_assets._reading.examples import EVERY_CONFIG, Parts, config_columns, graph_columns
from tile_assets._schema.collections import Collection, collection_named, splits_named
from tile_assets._schema.tables import AGGREGATES, table_named
from tile_assets._store.output import Output
from tile_assets._store.parquet import scan_parts

_BATCH_ROWS = 16_384


def scan(
    table: str,
    split: str | None = None,
    collection: str = "tile_xla",
    out: str | os.PathLike[str] | None = None,
) -> pl.LazyFrame:
    """A table as a lazy frame.

    `examples` is `training` over every config, joined as it is read. With no `split`, the frame
    has every built split, and a `split` column.
    """
    output, found = Output.at(out), collection_named(collection)
    if table != "examples":
        table_named(table, found.kind)
    if split is not None:
        return _scan_split(output, found, table, *splits_named(split))
    stored = "config" if table == "examples" else table
    if not (splits := output.built_splits(collection, stored)):
        raise output.not_built(collection, stored, None)
    return pl.concat(
        [
            _scan_split(output, found, table, name).with_columns(split=pl.lit(name))
            for name in splits
        ],
        parallel=False,
    )


def _scan_split(output: Output, collection: Collection, table: str, split: str) -> pl.LazyFrame:
    if table == "examples":
        return _examples(collection, example_shards(output, collection.name, split))
    return scan_parts(output.table_files(collection.name, table, split))


def example_shards(output: Output, collection: str, split: str) -> list[Parts]:
    """The files to join, shard by shard, provided that one build made them all."""
    tables = ("config", "node", *AGGREGATES)
    files = [output.table_files(collection, table, split) for table in tables]
    bases = [
        [
            record and (record.made_from or record.key)
            for record in output.records(collection, split, table).values()
        ]
        for table in ("config", *AGGREGATES)
    ]
    if len(set(map(len, files))) > 1 or any(keys != bases[0] for keys in bases):
        raise TileAssetsError(
            f"The aggregates of {collection} {split} in {output.root} are behind its configs, so "
            "they cannot be joined. Run `tile-assets build`."
        )
    return [dict(zip(tables, paths, strict=True)) for paths in zip(*files, strict=True)]


def _examples(collection: Collection, shards: Sequence[Parts]) -> pl.LazyFrame:
    def read(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        tested = set() if predicate is None else set(predicate.meta.root_names())
        for parts in shards:
            graphs = graph_columns(parts)
            # A filter on the graph alone, such as one file id, rules out whole shards unread.
            if (
                predicate is not None
                and limit is None
                and tested <= set(graphs.columns)
                and graphs.filter(predicate).is_empty()
            ):
                continue
            if columns is not None:
                needed = {"file_id", *columns, *tested}
                graphs = graphs[[name for name in graphs.columns if name in needed]]
            for configs in config_columns(collection.kind, parts, EVERY_CONFIG):
                for batch in configs.iter_slices(_BATCH_ROWS):
                    rows = join_graphs(batch if limit is None else batch.head(limit), graphs)
                    scanned = len(rows)
                    if predicate is not None:
                        rows = rows.filter(predicate)
                    yield rows if columns is None else rows[columns]
                    if limit is not None and (limit := limit - scanned) <= 0:
                        return

    return register_io_source(read, schema=table_named("training", collection.kind).schema)
