"""The built-in transforms of a batch's arrays."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.utils.numbers import assign, limits

_Array = NDArray[Any]


def _float_type(values: _Array) -> np.dtype[Any]:
    return values.dtype if values.dtype.kind == "f" else np.dtype("float32")


def _numbers(name: str, value: object) -> NDArray[np.float64]:
    with suppress(TypeError, ValueError):
        if value is not None and not isinstance(value, str):
            return np.asarray(value, np.float64)
    raise TileAssetsError(f"{name} is {value!r}. Pass a number, or an array of numbers.")


class _Scaling:
    def __init__(self, origin: ArrayLike, unit: ArrayLike) -> None:
        self._origin = np.asarray(origin, np.float64)
        units = np.asarray(unit, np.float64)
        if not (
            np.isfinite(self._origin).all() and np.isfinite(units).all() and (units >= 0).all()
        ):
            raise TileAssetsError(
                f"{type(self).__name__} needs finite statistics, and a spread that is not "
                "negative. Check the values and their order."
            )
        self._unit = np.where(units == 0, 1, units)

    def __call__(self, values: _Array) -> _Array:
        result_type = _float_type(values)
        # The statistics of values that fit a type need not fit it, nor their differences.
        large = max(np.abs(self._origin).max(initial=0), self._unit.max(initial=0)) > 1e37
        working = np.result_type(values.dtype, np.float64 if large else np.float32)
        try:
            result: _Array = np.subtract(
                values, self._origin.astype(working), out=np.empty(values.shape, working)
            )
            result /= self._unit.astype(working)
        except ValueError:
            raise TileAssetsError(
                f"{type(self).__name__} has statistics of the shape {self._origin.shape}, and a "
                f"row has the shape {values.shape[1:]}. Give one number, or one for each column."
            ) from None
        if working == result_type:
            return result
        narrowed = np.empty(result.shape, result_type)
        assign(result, narrowed, f"The result of {type(self).__name__}")
        return narrowed


class MinMax(_Scaling):
    """Map `low` to 0 and `high` to 1, unclipped. Each is a number, or one for each column.

    Where they are equal, values are only shifted.
    """

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        least, most = _numbers("low", low), _numbers("high", high)
        if 1 < least.size != most.size > 1:
            raise TileAssetsError("low and high differ in length. Give both for each column.")
        super().__init__(least, most - least)


class Standardize(_Scaling):
    """Subtract `mean` and divide by `std`. Each is a number, or one for each column.

    Where `std` is 0, values are only shifted.
    """

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        super().__init__(_numbers("mean", mean), _numbers("std", std))


@dataclass(frozen=True)
class SignedLog:
    """`sign(x) * log(1 + |x|)`, which is defined for negative values too."""

    def __call__(self, values: _Array) -> _Array:
        values = values.astype(_float_type(values), copy=False)
        result: _Array = np.abs(values)
        np.log1p(result, out=result)
        return np.copysign(result, values, out=result)


@dataclass(frozen=True)
class Invert:
    """`high - x`. By default `high` is the largest value of an unsigned type, and else 1."""

    high: float | None = None

    def __post_init__(self) -> None:
        _numbers("high", 1 if self.high is None else self.high)

    def __call__(self, values: _Array) -> _Array:
        kind = values.dtype.kind
        if self.high is None and kind in "ub":
            return np.invert(values)
        high = 1 if self.high is None else self.high
        if kind != "f" and values.size:
            low, top = int(values.min()), int(values.max())
            needed = (high, high - top, high - low)
            least, most = limits(values.dtype)
            if kind == "b" or high % 1 or min(needed) < least or max(needed) > most:
                raise TileAssetsError(
                    f"Invert({high}) of values from {low} to {top} does not fit {values.dtype}. "
                    "Choose another high, or a float dtype."
                )
        result: _Array = np.subtract(values.dtype.type(high), values)
        return result


@dataclass(frozen=True)
class Threshold:
    """Set the values below `level` to 0, to remove noise. NaN stays NaN."""

    level: float

    def __post_init__(self) -> None:
        _numbers("level", self.level)

    def __call__(self, values: _Array) -> _Array:
        with np.errstate(over="ignore"):
            return np.where(values < self.level, values.dtype.type(0), values)


@dataclass(frozen=True)
class BlockReduce:
    """Downsample to the mean or max of each block.

    `block` has a size for each axis of a row, or is one size for all. A block at the edge may be
    smaller than the rest. The mean of integers is rounded to the nearest.
    """

    block: int | Sequence[int]
    how: Literal["mean", "max"] = "mean"

    def __post_init__(self) -> None:
        if self.how not in ("mean", "max"):
            raise TileAssetsError(f"BlockReduce cannot reduce by {self.how!r}. Use mean or max.")
        sizes = _numbers("block", self.block)
        if np.asarray(self.block).dtype.kind not in "iu" or sizes.ndim > 1 or (sizes < 1).any():
            raise TileAssetsError(f"{self.block!r} is not a block. Use whole numbers from 1 up.")

    def __call__(self, values: _Array) -> _Array:
        count = values.ndim - 1
        block = np.full(count, self.block) if np.ndim(self.block) == 0 else np.asarray(self.block)
        if len(block) != count:
            raise TileAssetsError(
                f"The block {self.block} does not match rows of the shape {values.shape[1:]}. "
                "Give a size for each axis of a row, with 1 to keep an axis as it is."
            )
        result = values
        for axis, size in enumerate(block.tolist(), 1):
            if size > 1:
                result = self._reduced(result, axis, size)
        if self.how == "mean" and values.dtype.kind != "f" and result is not values:
            result = np.rint(result)
        return result.astype(values.dtype, order="C")

    def _reduced(self, values: _Array, axis: int, size: int) -> _Array:
        """Reduce blocks by strided slices, which is far faster than `reduceat`."""
        values = np.moveaxis(values, axis, 0)
        mean = self.how == "mean"
        result = values[::size].astype(np.result_type(values, np.float32) if mean else values.dtype)
        for place in range(1, min(size, len(values))):
            part = values[place::size]
            (np.add if mean else np.maximum)(result[: len(part)], part, out=result[: len(part)])
        if mean and len(values):
            result[:-1] /= size
            result[-1] /= len(values) - size * (len(result) - 1)
        return np.moveaxis(result, 0, axis)
