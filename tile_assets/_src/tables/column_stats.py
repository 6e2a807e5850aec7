"""`column_stats`: merges the moments that each shard of `training` has as its summary."""

from collections.abc import Container

import polars as pl

from tile_assets._src.kinds.kind import Kind
from tile_assets._src.schema.columns import BOOLEAN, FLOAT64, INT64, STRING, Column
from tile_assets._src.schema.runs import runs
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.statistics import Moments, describe_columns, moments_by_file
from tile_assets._src.tables.table import Tables, table
from tile_assets._src.utils.numbers import offsets


def _columns(_: Kind, earlier: Tables) -> list[Column]:
    described = tuple(f"training.{column.name}" for column in earlier["training"].values)
    return [
        Column("column", STRING, "A column of `training`."),
        Column("count", INT64, "Values that are not null, NaN or beyond ±1e140.", described),
        Column("min", FLOAT64, "The smallest value.", described),
        Column("max", FLOAT64, "The largest value.", described),
        Column("mean", FLOAT64, "The mean.", described),
        Column("std", FLOAT64, "The population standard deviation.", described),
        Column("is_constant", BOOLEAN, "True when all of train has one value, or none.", described),
    ]


@table(per="column", columns=_columns, version=1, reads=["training"], whole_split="train")
def column_stats(shard: Shard) -> pl.DataFrame:
    """Statistics of each feature and of the label, over the rows of `training` in train alone."""
    names = shard.tables["training"].schema.names()[2:]
    stats = describe_columns(names, [summary["moments"] for summary in shard.summaries])
    rows = [(name, *each) for name, each in stats.items()]
    return pl.DataFrame(rows, shard.tables["column_stats"].schema, orient="row")


def training_moments(training: pl.DataFrame, per_graph: Container[str]) -> Moments:
    """Return each column's moments. For a per-graph column, only a graph's first row is read."""
    if training.is_empty():
        return {}
    _, lengths = runs(training)
    names, starts = training.columns[2:], offsets(lengths)[:-1]
    graphs = training[[name for name in names if name in per_graph]][starts]
    firsts = dict(zip(graphs.columns, graphs.to_numpy().T, strict=False))
    columns = (
        (name, firsts[name] if name in firsts else training[name].to_numpy()) for name in names
    )
    return moments_by_file(columns, lengths)
