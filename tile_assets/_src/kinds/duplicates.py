"""Finding the identical configs of one file."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tile_assets._src.utils.numbers import Array, Ints

_MULTIPLIERS = np.random.PCG64(0).random_raw(12) | np.uint64(1)
"""One for each eight bytes of the widest rows, which are a tile's."""


def digest_rows(rows: Iterable[Any]) -> NDArray[np.uint64]:
    """Return 16 bytes for each row, which stand in for rows that are too wide to keep."""
    return np.frombuffer(b"".join(map(xxh3_128_digest, rows)), np.uint64).reshape(-1, 2)


def short_rows(rows: Array) -> NDArray[np.uint64]:
    """Return short rows that are equal only where these are: padded copies, or else digests."""
    content = rows.view(np.uint8)
    if content.shape[1] >= _MULTIPLIERS.nbytes:
        return digest_rows(rows)
    padded = np.zeros((len(rows), content.shape[1] // 8 * 8 + 8), np.uint8)
    padded[:, : content.shape[1]] = content
    return padded.view(np.uint64)


def duplicate_pairs(rows: Array) -> Ints:
    """Return two rows of positions. A group of n equal rows gives a chain of n - 1 pairs."""
    order, repeats = _sort_duplicates(rows)
    return np.stack([order[repeats], order[repeats + 1]])


def group_duplicates(rows: Array) -> Ints:
    """Return a number from 0 up for each row, which only equal rows share."""
    order, repeats = _sort_duplicates(rows)
    is_new = np.ones(len(order), np.int64)
    is_new[repeats + 1] = 0
    groups = np.empty_like(is_new)
    groups[order] = np.cumsum(is_new) - 1
    return groups


def _sort_duplicates(rows: Array) -> tuple[Ints, Ints]:
    """Return an order that puts equal rows together, and the places whose next row is equal."""
    if rows.dtype == np.float32 and rows.view(np.int32).min(initial=0) < 0:
        rows = rows + np.float32(0)  # This gives -0.0 the same bits as 0.0.
    words = rows.view(np.uint64)
    # Only the high bits of a float vary if it is a whole number, so they are folded down.
    folded = words ^ (words >> np.uint64(41))
    hashes = np.einsum("ij,j->i", folded, _MULTIPLIERS[: words.shape[1]])
    order = np.argsort(hashes)
    ordered = hashes.take(order)
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1])
    if not np.array_equal(rows.take(order[repeats], 0), rows.take(order[repeats + 1], 0)):
        order = np.lexsort(rows.T)  # Two hashes collided.
        repeats = np.flatnonzero((rows[order[1:]] == rows[order[:-1]]).all(axis=1))
    return order, repeats
