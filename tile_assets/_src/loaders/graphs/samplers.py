"""Which configs of a graph an epoch takes: a pure function of seed, epoch and file id.

A whole batch is drawn at once, from a counter-based generator. One NumPy generator for each graph
would cost as much as reading the graph.
"""

import hashlib
from collections.abc import Callable, Iterable
from itertools import count

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tile_assets._src.utils.numbers import Ints

Keys = NDArray[np.uint64]
Sampler = Callable[[NDArray[np.float64], int, np.random.Generator], ArrayLike]
"""A user's: from a graph's labels, the most to take and a generator, to positions in the labels."""

_FEW = 4
"""With fewer candidates than this for each place, redrawing repeats would take too many rounds."""
_ROUNDS, _FEWEST_BITS = 6, 3


def keys_of(names: Iterable[str]) -> Keys:
    digests = b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in names)
    return np.frombuffer(digests, "<u8")


def _random(keys: Keys, counters: NDArray[np.integer]) -> Keys:
    """Return value number `counter` of the SplitMix64 stream that starts at `key`."""
    values = keys + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def _below(limits: Ints, keys: Keys, counters: NDArray[np.integer]) -> Ints:
    return (_random(keys, counters) % limits.astype(np.uint64)).astype(np.int64)


def uniform(keys: Keys, counts: Ints, size: int) -> Ints:
    """Draw ascending, distinct positions for each graph. Those past its count are meaningless."""
    drawn = np.empty((len(keys), size), np.int64)
    if (few := counts < _FEW * size).any():
        places = np.arange(max(size, counts[few].max()))
        lots = _random(keys[few, None], places)
        lots[places >= counts[few, None]] = np.iinfo(np.uint64).max
        drawn[few] = np.sort(np.argpartition(lots, size - 1)[:, :size])
    keys, counts = keys[~few], counts[~few]
    many = _below(counts[:, None], keys[:, None], np.arange(size))
    for start in count(size, size):
        many.sort()
        rows, columns = np.nonzero(many[:, 1:] == many[:, :-1])
        if not len(rows):
            break
        many[rows, columns] = _below(counts[rows], keys[rows], start + columns)
    drawn[~few] = many
    return drawn


def thirds(keys: Keys, counts: Ints, size: int) -> Ints:
    """Draw the fastest, the slowest and some between them. Positions are in label order."""
    third, taken = size // 3, np.maximum(counts, size)
    ends = np.broadcast_to(np.arange(third), (len(keys), third))
    between = third + uniform(keys, taken - 2 * third, size - 2 * third)
    return np.hstack([ends, between, taken[:, None] - third + ends])


def neighbours(keys: Keys, counts: Ints, size: int) -> Ints:
    """Draw consecutive positions from a random start. Positions are in label order."""
    starts = _below(np.maximum(counts - size, 0) + 1, keys, np.zeros(1, np.int64))
    return starts[:, None] + np.arange(size)


def shuffled(keys: Keys, counts: Ints, positions: Ints) -> Ints:
    """Look up positions in a random order of each graph's candidates, without making all of it.

    The order is a Feistel network over the next power of four. It is applied again until the
    result is in range. Positions past a graph's count stay as they are. Rows come back ascending.
    """
    values = positions.astype(np.uint64)
    bits = np.maximum(np.ceil(np.log2(counts + 1) / 2), _FEWEST_BITS).astype(np.uint64)
    pending = positions < counts[:, None]
    while len(rows := np.nonzero(pending)[0]):
        half = bits[rows]
        mask = (np.uint64(1) << half) - np.uint64(1)
        left, right = values[pending] >> half, values[pending] & mask
        for number in range(_ROUNDS):
            left, right = right, left ^ _random(keys[rows], right + np.uint64(number << 32)) & mask
        values[pending] = left << half | right
        pending &= values >= counts[:, None].astype(np.uint64)
    return np.sort(values.astype(np.int64))


SAMPLERS = {"uniform": uniform, "thirds": thirds, "neighbours": neighbours}
