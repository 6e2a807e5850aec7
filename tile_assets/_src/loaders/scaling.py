"""A fitted scaling, as plain data that can be saved with a model and handed to another loader.

It has, for each array, the origin and unit of each column that is kept.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.tables.column_stats import LARGEST
from tile_assets._src.utils.arguments import check_choice
from tile_assets._src.utils.numbers import Floats

Scaling = dict[str, Any]

METHODS = ("standard", "minmax")


class Moments(NamedTuple):
    """Of each of some columns."""

    present: Floats
    missing: Floats
    mean: Floats
    squares: Floats
    """Of the distances from the mean."""
    low: Floats
    high: Floats

    @classmethod
    def of(cls, rows: NDArray[Any], weights: Floats | None = None) -> Self:
        values = rows.astype(np.float64)
        counted = np.abs(values) < LARGEST
        weights = np.ones(len(rows)) if weights is None else weights
        low = values.min(0, where=counted, initial=np.inf)
        high = values.max(0, where=counted, initial=-np.inf)
        values[~counted] = 0
        present = weights @ counted
        mean = weights @ values / np.maximum(present, 1)
        squares = weights @ np.where(counted, values - mean, 0) ** 2
        return cls(present, weights.sum() - present, mean, squares, low, high)

    def merged(self, other: Self) -> Self:
        present, shift = self.present + other.present, other.mean - self.mean
        share = other.present / np.maximum(present, 1)
        return type(self)(
            present,
            self.missing + other.missing,
            self.mean + shift * share,
            self.squares + other.squares + shift**2 * share * self.present,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )

    def described(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        """As `column_stats` would. One value or none still tells rows apart."""
        deviations = np.sqrt(self.squares / np.maximum(self.present, 1))
        constant = (self.present == 0) | ((self.low == self.high) & (self.missing == 0))
        table = np.where(self.present > 0, [self.low, self.high, self.mean, deviations], 0)
        return {
            name: dict(zip(("min", "max", "mean", "std"), row, strict=True), is_constant=flag)
            for name, row, flag in zip(names, table.T.tolist(), constant.tolist(), strict=True)
        }


def fit_columns(
    stats: Mapping[str, Mapping[str, Any]], method: str | None, drop_constant: bool
) -> dict[str, list[float]]:
    """One array's part of a scaling, from rows of `column_stats`."""

    def pair(row: Mapping[str, Any]) -> list[float]:
        if method is None:
            return [0.0, 1.0]
        low, spread = row["min"] or 0.0, (row["max"] or 0.0) - (row["min"] or 0.0)
        # Rounding can leave a constant column a trace of deviation, which would be blown up.
        if method == "standard":
            return [row["mean"] or 0.0, (spread and row["std"]) or 1.0]
        return [low, spread or 1.0]

    return {
        name: pair(row) for name, row in stats.items() if not (drop_constant and row["is_constant"])
    }


def given_scaling(scale: object, columns: Mapping[str, Sequence[str]]) -> Scaling | None:
    """`scale`, checked, if it is another loader's scaling rather than the name of a method."""
    if not isinstance(scale, Mapping):
        if scale is not None:
            check_choice("scale", scale, METHODS)
        return None
    try:
        kept = {
            array: {name: [float(origin), float(unit)] for name, (origin, unit) in pairs.items()}
            for array, pairs in scale["columns"].items()
        }
        method = scale["method"] and check_choice("scale", scale["method"], METHODS)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise TileAssetsError(
            f"scale is {reprlib.repr(scale)}. Pass {' or '.join(METHODS)}, or the `scaling` of "
            "another loader."
        ) from None
    unknown = kept.keys() ^ columns.keys() or {
        name for array in kept for name in kept[array].keys() - columns[array]
    }
    if unknown:
        raise TileAssetsError(
            f"The scaling was fitted on other features: {format_list(sorted(unknown))} differ. "
            "Take it from a loader of the same class, kind of collection and features."
        )
    return {"method": method, "columns": kept}
