"""Column statistics that are taken shard by shard and then merged.

Sums are rounded file by file and then added with twice float64's precision, so the result does
not depend on how files are grouped into shards.
"""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._features.computations import offsets
from tile_assets._schema.collections import Kind
from tile_assets._schema.graph import Ints
from tile_assets._schema.tables import feature_names, tables_of

Moments = dict[str, list[float]]
"""For each column with any value: count, min, max, and the sum and sum of squares in two parts."""


def moments(configs: pl.DataFrame, graphs: pl.DataFrame, counts: Ints) -> Moments:
    """Of the joined table, without building it: graph i has `counts[i]` rows in `configs`."""
    weights, starts = counts[counts > 0], offsets(counts)[:-1][counts > 0]
    if not len(weights):
        return {}
    result = {}
    for column in configs.get_columns():
        if count := column.count():
            values = column.to_numpy().astype(np.float64)
            low, high = np.nanmin(values), np.nanmax(values)
            values[np.isnan(values)] = 0
            sums = (_split_sum(np.add.reduceat(power, starts)) for power in (values, values**2))
            result[column.name] = [count, float(low), float(high), *next(sums), *next(sums)]
    matrix = graphs.to_numpy().astype(np.float64)[counts > 0].T
    extremes = zip(matrix.min(axis=1).tolist(), matrix.max(axis=1).tolist(), strict=True)
    for name, row, (low, high) in zip(graphs.columns, matrix, extremes, strict=True):
        parts = (
            [*_split_sum(row * weights), *_split_sum(row**2 * weights)] if low or high else [0] * 4
        )
        result[name] = [len(configs), low, high, *parts]
    return result


def _split_sum(values: NDArray[np.float64]) -> tuple[float, float]:
    terms = values.tolist()
    rounded = math.fsum(terms)
    return rounded, math.fsum([*terms, -rounded])


def column_stats(kind: Kind, shards: Iterable[Moments]) -> pl.DataFrame:
    parts: dict[str, list[NDArray[np.float64]]] = {
        name: [] for name in ("label", *feature_names(kind))
    }
    for shard in shards:
        for name, figures in zip(shard, np.array(list(shard.values()), np.float64), strict=True):
            parts[name].append(figures)
    rows = [(name, *_merged(np.array(figures))) for name, figures in parts.items()]
    return pl.DataFrame(rows, tables_of(kind)["column_stats"].schema, orient="row")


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
