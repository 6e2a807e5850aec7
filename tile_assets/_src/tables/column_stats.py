"""Moments are taken shard by shard, as `training`'s summary, and merged here.

Sums are rounded file by file and then added with twice float64's precision, so the result does
not depend on how files are grouped into shards.
"""

import math
from collections.abc import Container
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.kind import Kind
from tile_assets._src.schema.columns import BOOLEAN, FLOAT64, INT64, STRING, Column
from tile_assets._src.schema.runs import runs
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import Tables, table
from tile_assets._src.utils.numbers import offsets

Moments = dict[str, list[float]]
"""For each column with any value: count, min, max, and the sum and sum of squares in two parts."""

LARGEST = 1e140
"""Beyond this, as for NaN and infinity, a sum of squares would be no number."""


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
    shards = [summary["moments"] for summary in shard.summaries]
    rows = [
        (name, *_merged(np.array([each[name] for each in shards if name in each], np.float64)))
        for name in shard.tables["training"].schema.names()[2:]
    ]
    stats = pl.DataFrame(rows, shard.tables["column_stats"].schema, orient="row")
    # A feature that is one value or null still tells rows apart.
    count, is_label = pl.col("count"), pl.col("column") == "label"
    return stats.with_columns(
        pl.col("is_constant") & (is_label | (count == 0) | (count == count.max()))
    )


def moments(training: pl.DataFrame, per_graph: Container[str]) -> Moments:
    """Of a column that is the same throughout a graph, only each graph's first row is read."""
    _, lengths = runs(training)
    starts, result = offsets(lengths)[:-1], {}
    names = training.columns[2:] if len(training) else []
    graphs = training[[name for name in names if name in per_graph]][starts] if names else training
    firsts = dict(zip(graphs.columns, graphs.to_numpy().astype(np.float64).T, strict=False))
    for name in names:
        values = firsts[name] if name in firsts else training[name].to_numpy().astype(np.float64)
        if not values.any():
            result[name] = [len(training), 0.0, 0.0, 0, 0, 0, 0]
        elif (counted := np.abs(values) < LARGEST).any():
            low, high = float(values[counted].min()), float(values[counted].max())
            values[~counted] = 0
            count, total, squares = (
                each * lengths if name in firsts else np.add.reduceat(each, starts, dtype="f8")
                for each in (counted, values, values**2)
            )
            result[name] = [int(count.sum()), low, high, *_split_sum(total), *_split_sum(squares)]
    return result


def _split_sum(values: NDArray[Any]) -> tuple[float, float]:
    terms = values.tolist()
    rounded = math.fsum(terms)
    return rounded, math.fsum([*terms, -rounded])


def _merged(parts: NDArray[np.float64]) -> tuple[object, ...]:
    if not len(parts):
        return 0, None, None, None, None, True
    count, low, high = int(parts[:, 0].sum()), parts[:, 1].min(), parts[:, 2].max()
    if low == high:
        return count, low, high, low, 0.0, True
    mean, mean_square = (
        Fraction(math.fsum(parts[:, at : at + 2].ravel())) / count for at in (3, 5)
    )
    return count, low, high, float(mean), math.sqrt(max(float(mean_square - mean**2), 0)), False
