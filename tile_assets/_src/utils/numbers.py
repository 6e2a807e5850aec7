"""Copying numbers between NumPy types, refusing any change but to a float's precision."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError

Array = NDArray[Any]
Arrays = dict[str, Array]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
DType = np.dtype[Any]

FLOAT32 = np.dtype("float32")


def offsets(counts: Sequence[int] | Ints) -> Ints:
    """Return where each run starts when they are concatenated, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def assign(values: Array, target: Array, what: str) -> None:
    if _is_safe(values.dtype, target.dtype) or not values.size:
        target[...] = values
        return
    if target.dtype.kind == "f":
        try:
            with np.errstate(over="raise", under="ignore", invalid="ignore"):
                target[...] = values
        except FloatingPointError:
            finite = values[np.isfinite(values)]
            worst = max(finite.min().item(), finite.max().item(), key=abs)
            raise _overflow(what, worst, target.dtype) from None
        return
    if values.dtype.kind == "f" and (broken := values != np.trunc(values)).any():
        raise TileAssetsError(
            f"{what} holds {values[broken][0]}, which {target.dtype} cannot hold. "
            "Ask for a float dtype."
        )
    low, high = limits(target.dtype)
    # As Python numbers, which compare exactly.
    for extreme in (values.min().item(), values.max().item()):
        if not low <= extreme <= high:
            raise _overflow(what, extreme, target.dtype)
    target[...] = values


def require_exact(values: Array, dtype: DType, what: str) -> None:
    """Raise if a float type that the user did not ask for would round these whole numbers."""
    if values.dtype.kind not in "iu" or dtype.kind != "f" or not values.size:
        return
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    if values.min().item() < -limit or values.max().item() > limit:
        with np.errstate(all="ignore"):
            rounded = values.astype(dtype)
            # Casting back saturates on some processors, which would hide a rounded-up maximum.
            is_over = rounded.astype(np.float64) >= float(limits(values.dtype)[1] + 1)
            changed = is_over | (rounded.astype(values.dtype) != values)
        if changed.any():
            raise TileAssetsError(
                f"{what} holds {values[changed][0]}, which would be rounded as {dtype}, the type "
                "that it gets when none is asked for. Give it an output of its own and an integer "
                "dtype, or ask for a float dtype to accept the rounding."
            )


def limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@cache
def _is_safe(source: DType, target: DType) -> bool:
    return np.can_cast(source, target) or (source.kind in "iu" and target == FLOAT32)


def _overflow(what: str, value: float, dtype: DType) -> TileAssetsError:
    return TileAssetsError(
        f"{what} holds {value}, which would overflow {dtype}. Ask for a wider dtype, or leave "
        "the column out."
    )
