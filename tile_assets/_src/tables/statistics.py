"""Column statistics, for `column_stats` and for every fitted scaling.

Sums are rounded file by file, and then added with twice float64's precision. So the result does
not depend on how files are grouped into shards.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tile_assets._src.utils.numbers import Array, Floats, Ints, offsets

Moments = dict[str, list[float]]
"""For each column with any value: count, min, max, and the sum and sum of squares in two parts."""

LARGEST = 1e140
"""Values beyond this are left out, as NaN and infinity are, since their squares would overflow."""


class ColumnStats(NamedTuple):
    present: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    is_constant: bool


def moments_by_file(columns: Iterable[tuple[str, Array]], lengths: Ints) -> Moments:
    """Return the moments of some files, which have these numbers of rows.

    Each column has a value for each row, or one for each file if that holds for all its rows.
    """
    starts, result = offsets(lengths)[:-1], {}
    for name, column in columns:
        values = column.astype(np.float64)
        if not values.any():
            result[name] = [int(lengths.sum()), 0.0, 0.0, 0, 0, 0, 0]
        elif (counted := np.abs(values) < LARGEST).any():
            low, high = float(values[counted].min()), float(values[counted].max())
            values[~counted] = 0
            terms = counted, values, values**2
            if len(values) == len(lengths):
                count, total, squares = (each * lengths for each in terms)
            else:
                count, total, squares = (
                    np.add.reduceat(each, starts, dtype="f8") for each in terms
                )
            result[name] = [int(count.sum()), low, high, *_split_sum(total), *_split_sum(squares)]
    return result


def matrix_moments(rows: Array, weights: Floats | None = None) -> Floats:
    """Return the moments of one file's matrix, with a row for each of its columns."""
    values = rows.astype(np.float64)
    weights = np.ones(len(rows)) if weights is None else weights
    counted = np.abs(values) < LARGEST
    low = values.min(0, where=counted, initial=np.inf)
    high = values.max(0, where=counted, initial=-np.inf)
    values[~counted] = 0
    zeros = np.zeros_like(low)
    return np.stack(
        [weights @ counted, low, high, weights @ values, zeros, weights @ values**2, zeros], 1
    )


def describe_columns(names: Sequence[str], parts: Sequence[Moments]) -> dict[str, ColumnStats]:
    """Merge the moments of `training`'s columns."""
    by_column = {name: np.array([each[name] for each in parts if name in each]) for name in names}
    stats = {name: describe_column(moments) for name, moments in by_column.items()}
    rows = max((each.present for each in stats.values()), default=0)
    return {
        name: each if name == "label" else count_nulls(each, rows) for name, each in stats.items()
    }


def describe_column(parts: Floats) -> ColumnStats:
    """Merge one column's moments, which are the rows of `parts`."""
    count = int(parts[:, 0].sum()) if len(parts) else 0
    if not count:
        return ColumnStats(0, None, None, None, None, True)
    low, high = float(parts[:, 1].min()), float(parts[:, 2].max())
    if low == high:
        return ColumnStats(count, low, high, low, 0.0, True)
    mean = Fraction(math.fsum(parts[:, 3:5].ravel())) / count
    mean_square = Fraction(math.fsum(parts[:, 5:7].ravel())) / count
    std = math.sqrt(max(float(mean_square - mean**2), 0))
    return ColumnStats(count, low, high, float(mean), std, False)


def count_nulls(stats: ColumnStats, rows: float) -> ColumnStats:
    """Count the nulls. A feature that is null in only some rows is not constant."""
    return stats._replace(is_constant=stats.is_constant and stats.present in (0, rows))


def _split_sum(values: Array) -> tuple[float, float]:
    terms = values.tolist()
    rounded = math.fsum(terms)
    return rounded, math.fsum([*terms, -rounded])
