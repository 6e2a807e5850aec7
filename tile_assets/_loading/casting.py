"""Arrow values to NumPy, refusing any cast that would change more than a float's precision."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tile_assets._errors import TileAssetsError

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT32 = np.dtype("float32")
_NUMBERS = (
    *("bool", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_DTYPES = {pa.from_numpy_dtype(np.dtype(name)).id: np.dtype(name) for name in _NUMBERS}


def dtype_of(arrow_type: pa.DataType) -> DType | None:
    """The NumPy twin of a number type, and None for any other type."""
    return _DTYPES.get(arrow_type.id)


def parse_dtype(dtype: Any) -> DType:
    try:
        name: str = np.dtype(dtype).name
        if name in _NUMBERS:
            return np.dtype(name)
    except (TypeError, ValueError):
        pass
    raise TileAssetsError(f"dtype {dtype!r} is not a NumPy number type. Use {', '.join(_NUMBERS)}.")


def shared_dtype(dtypes: Iterable[DType]) -> DType:
    """One type for several columns, which is float64 only if they all are."""
    distinct = set(dtypes)
    shared = np.result_type(*distinct)
    return FLOAT32 if shared == np.float64 and len(distinct) > 1 else shared


def view(array: pa.Array) -> Array:
    """The numbers of an array, with anything at its nulls. `to_numpy` would import pandas."""
    dtype, data = _DTYPES[array.type.id], array.buffers()[1]
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(data, array)
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def valid(array: pa.Array) -> NDArray[np.bool_]:
    return view(array.is_valid())


def _bits(data: pa.Buffer, array: pa.Array) -> Array:
    stop = array.offset + len(array)
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")
    return bits[array.offset :].view(np.bool_)


def store(array: pa.Array, target: Array, column: str) -> None:
    """Write a flat Arrow array into `target`, with NaN for nulls."""
    if array.null_count:
        fill_nulls(target, column)
        if array.null_count < len(array):
            present = np.empty(len(array) - array.null_count, target.dtype)
            store(array.drop_null(), present, column)
            target[valid(array)] = present
    elif len(array):
        if pa.types.is_decimal(array.type):
            # Through text, because Arrow's direct cast can miss the nearest float.
            whole = array.type.scale == 0 and array.type.precision <= 18
            array = array.cast(pa.int64()) if whole else array.cast(pa.string()).cast(pa.float64())
        assign(view(array), target, f"Column {column!r}")


def fill_nulls(target: Array, column: str) -> None:
    if target.dtype.kind != "f":
        raise TileAssetsError(
            f"Column {column!r} has nulls, which {target.dtype} cannot hold. "
            "Ask for a float dtype, where they become NaN."
        )
    target[...] = np.nan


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
