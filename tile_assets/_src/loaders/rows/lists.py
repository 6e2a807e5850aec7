"""List columns as N-d arrays: regular ones as they are, and ragged ones padded."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.rows.casting import (
    fill_nulls,
    store,
    valid,
    view,
)
from tile_assets._src.utils.numbers import Array, DType


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def plain_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type without dictionary encoding or an extension's wrapping."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return arrow_type.storage_type
    return arrow_type.value_type if isinstance(arrow_type, pa.DictionaryType) else arrow_type


def plain(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def levels(arrow_type: pa.DataType) -> list[pa.DataType]:
    """Return the list types from the outside in, and then the type of the values."""
    arrow_type = plain_type(arrow_type)
    return [arrow_type, *levels(arrow_type.value_type)] if is_list(arrow_type) else [arrow_type]


def leaf_type(arrow_type: pa.DataType) -> pa.DataType:
    return levels(arrow_type)[-1]


def first_shape(array: pa.Array) -> tuple[int, ...] | None:
    """Return the lengths of the first list at each level, or None if a level has only nulls."""
    shape = []
    while is_list((array := plain(array)).type):
        lengths = pc.list_value_length(array).drop_null()
        if not len(lengths) and 0 not in shape:
            return None
        shape.append(lengths[0].as_py() if len(lengths) else 0)
        array = array.flatten()
    return None if pa.types.is_null(array.type) and not shape else tuple(shape)


def store_regular(array: pa.Array, shape: tuple[int, ...], target: Array, column: str) -> None:
    """Write lists of one shape into a flat, contiguous `target`."""
    array = plain(array)
    if not shape:
        store(array, target, column)
    elif array.null_count:
        fill_nulls(target, column)
        if count := len(array) - array.null_count:
            present = np.empty((count, math.prod(shape)), target.dtype)
            store_regular(array.drop_null(), shape, present.reshape(-1), column)
            target.reshape(len(array), present.shape[1])[valid(array)] = present
    elif len(array):
        lengths = view(pc.list_value_length(array))
        if (odd := lengths != shape[0]).any():
            raise TileAssetsError(
                f"Column {column!r} is ragged: it has lists of {shape[0]:,} and of "
                f"{lengths[odd][0]:,} values. Make it an output of its own and pass pad=True, "
                "to get it padded and with its lengths."
            )
        store_regular(array.flatten(), shape[1:], target, column)


def leaf_values(array: pa.Array) -> pa.Array:
    while is_list((array := plain(array)).type):
        array = array.flatten()
    return array


def ragged_type(depth: int, leaf: pa.DataType) -> pa.DataType:
    return pa.large_list(ragged_type(depth - 1, leaf)) if depth else leaf


def padded(
    array: pa.Array, dtype: DType | None, fill: Any, column: str
) -> tuple[Array, list[Array]]:
    """Pad lists to the longest at each level, and return the lengths too. A null list is empty.

    With no `dtype`, the values are text, bytes or times.
    """
    used = np.ones(len(array), np.bool_)
    all_lengths = []
    while is_list(array.type):
        lengths = np.zeros(used.shape, np.int64)
        lengths[used] = np.where(valid(array), view(pc.list_value_length(array)), 0)
        all_lengths.append(lengths)
        used = np.arange(lengths.max(initial=0)) < lengths[..., None]
        array = array.flatten()
    if dtype is None:
        values = objects(array)
        is_bytes = pa.types.is_large_binary(array.type) or pa.types.is_fixed_size_binary(array.type)
        empty = b"" if is_bytes else "" if pa.types.is_large_string(array.type) else None
        fill = np.array(fill if type(fill) is type(empty) else empty, values.dtype)
    else:
        store(array, values := np.empty(len(array), dtype), column)
    result = np.full(used.shape, fill, values.dtype)
    result[used] = values
    return result, all_lengths


def objects(rows: pa.Array) -> Array:
    if str(rows.type).startswith(("timestamp", "date", "duration")):
        return np.array(rows.to_numpy(zero_copy_only=False))
    return np.fromiter(rows.to_pylist(), object, len(rows))
