"""The wire format of `tf.train.Example`, from flat arrays.

To fill a message, the protobuf library visits each number in Python. Here, floats are one copy.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Flat = NDArray[Any]
"""One feature's values: float32, int64, or objects that are bytes."""

BYTES, FLOATS, INTS = 1, 2, 3
"""The fields of `tf.train.Feature`."""

MAX_BYTES = 2**31 - 1
_SIZED = 2
_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)
_FEW = 24  # Below this many numbers, a loop beats NumPy.


class TooLarge(Exception):
    """The record passes protobuf's limit."""


def encode(lists: Mapping[str, Flat | None]) -> bytes:
    """Encode an Example. None stands for an empty list of unknown type."""
    parts: list[Any] = []
    for key in sorted(lists):
        values = lists[key]
        if values is None:
            parts.append(entry_head(key, None, 0))
        elif values.dtype == object:
            body = [part for item in values for part in (_head(1, len(item)), item)]
            parts += [entry_head(key, BYTES, sum(map(len, body))), *body]
        else:
            is_float = values.dtype.kind == "f"
            data = np.ascontiguousarray(values, "<f4").view("u1") if is_float else _varints(values)
            parts += [value_head(key, FLOATS if is_float else INTS, len(data)), data]
    size = sum(map(len, parts))
    if size + len(example_head(size)) > MAX_BYTES:
        raise TooLarge
    return b"".join([example_head(size), *parts])


def example_head(size: int) -> bytes:
    """Return the bytes that precede entries of this total size."""
    return _head(1, size)


@lru_cache(4096)
def entry_head(key: str, field: int | None, size: int) -> bytes:
    """Return the bytes that precede a list of this size. Nothing follows the list."""
    feature = _head(field, size) if field else b""
    name = key.encode()
    entry = _head(1, len(name)) + name + _head(2, len(feature) + size) + feature
    return _head(1, len(entry) + size) + entry


@lru_cache(4096)
def value_head(key: str, field: int, size: int) -> bytes:
    """Return the bytes that precede packed numbers, or a list's only string, of this size."""
    head = _head(1, size) if size or field == BYTES else b""
    return entry_head(key, field, len(head) + size) + head


def varint_widths(values: NDArray[np.int64]) -> NDArray[np.intp]:
    return np.searchsorted(np.uint64(1) << _SHIFTS[1:], values.view(np.uint64), side="right") + 1


def varint_matrix(values: NDArray[np.int64], widths: NDArray[np.intp]) -> NDArray[np.uint8]:
    """Return a row for each value, whose first `widths` bytes are its encoding."""
    unsigned = values.view(np.uint64)
    matrix = np.empty((len(values), widths.max()), np.uint8)
    for place, column in enumerate(matrix.T):
        column[:] = (unsigned >> _SHIFTS[place]).astype(np.uint8) & 0x7F
        column[widths > place + 1] |= 0x80
    return matrix


def _varints(values: NDArray[np.int64]) -> bytes:
    if len(values) < _FEW:
        return b"".join([_varint(value % 2**64) for value in values.tolist()])
    widths = varint_widths(values)
    matrix = varint_matrix(values, widths)
    return matrix[np.arange(matrix.shape[1]) < widths[:, None]].tobytes()


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _head(field: int, size: int) -> bytes:
    return bytes([field << 3 | _SIZED]) + _varint(size)
