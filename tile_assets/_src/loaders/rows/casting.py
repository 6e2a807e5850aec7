"""Arrow values to NumPy."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.utils.numbers import FLOAT32, Array, DType, Ints, assign, require_exact

_NUMBERS = (
    *("bool", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_DTYPES = {pa.from_numpy_dtype(np.dtype(name)).id: np.dtype(name) for name in _NUMBERS}


def dtype_of(arrow_type: pa.DataType) -> DType | None:
    """Return the NumPy type for an Arrow number type, and None for any other type."""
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
    """Return one type for several columns, which is float64 only if they all are."""
    distinct = set(dtypes)
    shared = np.result_type(*distinct)
    return FLOAT32 if shared == np.float64 and len(distinct) > 1 else shared


def view(array: pa.Array) -> Array:
    """View an Arrow array in NumPy, with any value at its nulls. `to_numpy` would import pandas."""
    dtype, data = _DTYPES[array.type.id], array.buffers()[1]
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _bits(data, array)
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def indices(positions: Ints) -> pa.Array:
    """Convert positions for Arrow's `take`, which would import pandas to do so."""
    return pa.Array.from_buffers(pa.int64(), len(positions), [None, pa.py_buffer(positions)])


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
            is_exact = target.dtype.kind != "f" or array.type.scale == 0
            whole = _as_integers(array) if is_exact else None
            if whole is None and target.dtype.kind != "f":
                raise _not_integers(column)
            array = array.cast(pa.string()).cast(pa.float64()) if whole is None else whole
        assign(view(array), target, f"Column {column!r}")


def _as_integers(decimals: pa.Array) -> pa.Array | None:
    for integers in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            return decimals.cast(integers)
    return None


def _not_integers(column: str) -> TileAssetsError:
    return TileAssetsError(
        f"Column {column!r} has a fraction, or a number beyond 64 bits. Ask for a float dtype."
    )


def require_whole_numbers_kept(array: pa.Array, dtype: DType, column: str) -> None:
    if pa.types.is_decimal(array.type) and array.type.scale == 0:
        if (whole := _as_integers(array)) is None:
            raise _not_integers(column)
        array = whole
    if pa.types.is_integer(array.type):
        present = array.drop_null() if array.null_count else array
        require_exact(view(present), dtype, f"Column {column!r}")


def fill_nulls(target: Array, column: str) -> None:
    if target.dtype.kind != "f":
        raise TileAssetsError(
            f"Column {column!r} has nulls, which {target.dtype} cannot hold. "
            "Ask for a float dtype, where they become NaN."
        )
    target[...] = np.nan
