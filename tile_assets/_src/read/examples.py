"""`examples`: the columns of `training` for every config, joined shard by shard as it is read."""

from collections.abc import Callable, Iterator, Sequence

import polars as pl
from polars.io.plugins import register_io_source

from tile_assets._src.kinds import kind_of
from tile_assets._src.read.output import stored_features
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table, with_inputs
from tile_assets._src.tables.training import config_rows, graph_rows, join_graphs

_BATCH_ROWS = 16_384
_EVERY_CONFIG = Settings(max_configs=0)


def example_tables(snapshot: Snapshot, collection: str, split: str) -> dict[str, Table]:
    """Return the tables with the features that `training` has. Raises if they cannot be joined."""
    training = snapshot.manifest(collection, split).tables.get("training")
    features = stored_features(snapshot, collection)
    tables = tables_of(kind_of(collection), features)
    if training:
        joined = with_inputs(tables, training.made_from)
        tables = tables_of(kind_of(collection), [each for each in features if each.name in joined])
    snapshot.require_joinable(collection, tables["training"].inputs, split)
    return tables


def example_inputs(snapshot: Snapshot, collection: str, split: str) -> Sequence[str]:
    """Return the stored tables that `examples` is joined from."""
    return example_tables(snapshot, collection, split)["training"].inputs


def scan_examples(snapshot: Snapshot, collection: str, split: str) -> pl.LazyFrame:
    schema = example_tables(snapshot, collection, split)["training"].schema
    return register_io_source(example_batches(snapshot, collection, split), schema=schema)


def example_batches(
    snapshot: Snapshot, collection: str, split: str, only: str | None = None
) -> Callable[..., Iterator[pl.DataFrame]]:
    """Return a function that reads the rows when Polars asks for them. `only` names a shard."""
    kind, tables = kind_of(collection), example_tables(snapshot, collection, split)
    schema, inputs = tables["training"].schema, tables["training"].inputs
    shards = [only] if only else snapshot.table(collection, "config", split).parts
    files = [[snapshot.shard_file(collection, t, split, name) for t in inputs] for name in shards]

    def read(
        columns: list[str] | None,
        predicate: pl.Expr | None = None,
        limit: int | None = None,
        _: int | None = None,
    ) -> Iterator[pl.DataFrame]:
        tested = set() if predicate is None else set(predicate.meta.root_names())
        columns = schema.names() if columns is None else columns
        for parts in files:
            stored = {table: file.verified for table, file in zip(inputs, parts, strict=True)}
            shard = Shard(kind, tables, _EVERY_CONFIG, split, stored)
            graphs = graph_rows(shard)
            # A filter on the graph alone, such as one file id, rules out whole shards unread.
            if (
                predicate is not None
                and limit is None
                and tested <= set(graphs.columns)
                and graphs.filter(predicate).is_empty()
            ):
                continue
            needed = {"file_id", *columns, *tested}
            graphs = graphs[[name for name in graphs.columns if name in needed]]
            for configs in config_rows(shard):
                for batch in configs.iter_slices(_BATCH_ROWS):
                    rows = join_graphs(batch if limit is None else batch.head(limit), graphs)
                    yield (rows if predicate is None else rows.filter(predicate))[columns]
                    if limit is not None and (limit := limit - len(rows)) <= 0:
                        return

    return read
