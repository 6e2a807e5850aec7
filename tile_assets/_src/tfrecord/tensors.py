"""A value that a user gives us, as an array of a type that an Example can hold."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.tfrecord.description import KEPT, NULLS, ROUNDED, Type

RAGGED = "is ragged. Pad it, or give its values and its row lengths"
_TOO_LARGE = "holds a number too large for int64. Store it as text"


class Unstorable(Exception):
    """The message completes "the feature ..."."""

    def at(self, where: str, name: object) -> TileAssetsError:
        return TileAssetsError(f"In {where}, the feature {name!r} {self}.")


class Tensor(NamedTuple):
    type: Type | None
    """None for an empty list, which agrees with every type."""
    values: NDArray[Any]
    notes: frozenset[str] = frozenset()


def to_tensor(value: object, keep_float64: bool) -> Tensor:
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise Unstorable("has masked values. Fill them")
    try:
        array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    except ValueError:
        raise Unstorable(RAGGED) from None
    if array.size == 0 and (array.dtype == object or isinstance(value, list | tuple)):
        return Tensor(None, array)
    kind = array.dtype.kind
    if kind == "f" and isinstance(value, list | tuple) and array.max() >= 2**63:
        items = np.asarray(value, object)
        if all(isinstance(item, int) for item in items.flat):  # NumPy rounded them to floats.
            raise Unstorable(_TOO_LARGE)
    if kind == "f" and array.itemsize <= 8:
        return _floats(array, keep_float64)
    if kind in "iub":
        if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
            raise Unstorable(_TOO_LARGE)
        return Tensor("bool" if kind == "b" else "int64", array.astype(np.int64, copy=False))
    if kind in "OUST":
        # Use `value` again: NumPy turns [1, "a"] into text, and strips NULs from bytes.
        return _objects(np.asarray(value, object), keep_float64, empty_is_bytes=kind == "S")
    raise Unstorable(f"has type {array.dtype}. Convert it to numbers or strings")


def _floats(array: NDArray[Any], keep_float64: bool) -> Tensor:
    if array.itemsize < 8:
        return Tensor("float32", array.astype(np.float32, copy=False))
    if keep_float64:
        return Tensor("float64", array, frozenset([KEPT]))
    try:
        with np.errstate(over="raise", under="ignore"):
            return Tensor("float32", array.astype(np.float32), frozenset([ROUNDED]))
    except FloatingPointError:
        raise Unstorable('holds a number too large for float32. Pass float64="keep"') from None


def _objects(array: NDArray[Any], keep_float64: bool, empty_is_bytes: bool) -> Tensor:
    items = array.ravel().tolist()
    if not items:
        return Tensor("bytes" if empty_is_bytes else "string", array)
    if all(isinstance(item, bytes) for item in items):
        return Tensor("bytes", array)
    if all(isinstance(item, str) for item in items):
        try:
            encoded = [item.encode() for item in items]
        except UnicodeEncodeError:
            raise Unstorable("holds text that is not valid Unicode. Give it as bytes") from None
        return Tensor("string", np.array(encoded, object).reshape(array.shape))
    if all(item is None or isinstance(item, float | np.floating) for item in items):
        tensor = _floats(array.astype(np.float64), keep_float64)
        return tensor._replace(notes=tensor.notes | {NULLS}) if None in items else tensor
    if all(isinstance(item, int | np.integer) for item in items):
        try:
            return Tensor("int64", array.astype(np.int64))
        except OverflowError:
            raise Unstorable(_TOO_LARGE) from None
    found = " and ".join(sorted({type(item).__name__ for item in items}))
    raise Unstorable(f"holds {found}. Give numbers, strings or bytes, all of one type")
