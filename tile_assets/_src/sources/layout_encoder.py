"""Turning a stream of layouts into each node's choices, and a code for each config and node.

A node's choices are numbered in the order in which its configs first use them. So the numbers
depend on the file's content alone.
"""

import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.schema.choices import SLOTS, Choices, Codes, Layouts
from tile_assets._src.sources.layout_stream import narrowed, regrouped
from tile_assets._src.utils.machine import spill_folder
from tile_assets._src.utils.numbers import Ints, offsets

_MOST_LAYOUTS = 2048
"""The distinct layouts in a file that `_FewLayouts` takes. Real files have up to 121."""
_MOST_PAIRS = 1 << 25
_HASH_SIZE = 1 << 20
_WEIGHTS = (np.random.PCG64(0).random_raw(SLOTS) >> np.uint64(47)).astype(np.float32)
"""Whole numbers that are small enough for a usual layout's weighted sum to be exact in float32."""
_BATCH_CODES, _BATCH_CONFIGS = 500_000, 32_768
_SPILL_BYTES = 8 << 20
_ROW = np.dtype((np.void, SLOTS))


class Encoded(NamedTuple):
    choices: Choices
    codes: Iterator[Codes]
    """Batches of consecutive configs."""


@contextmanager
def encode_layouts(blocks: Iterable[NDArray[Any]], configs: int, nodes: int) -> Iterator[Encoded]:
    """Validate and encode rows of 18 values, which come config by config and node by node."""
    with ExitStack() as stack:

        def new_file() -> IO[bytes]:
            return stack.enter_context(tempfile.TemporaryFile(dir=spill_folder()))

        spool = stack.enter_context(tempfile.SpooledTemporaryFile(_SPILL_BYTES, dir=spill_folder()))
        few, remaining = _FewLayouts(nodes, spool), iter(blocks)
        step = max(1, min(_BATCH_CONFIGS, _BATCH_CODES // max(nodes, 1)))
        sizes = [min(step, configs - first) for first in range(0, configs, step)]
        for block in remaining:
            if len(block) and not few.add(block):
                rest = map(narrowed, itertools.chain([block], remaining))
                yield _encode_many(itertools.chain(few.replay(), rest), sizes, nodes, new_file)
                return
        choices = few.choices()
        yield Encoded(choices, few.codes(sizes, choices.code_type))


class _FewLayouts:
    """The fast way, for a file with few distinct layouts.

    A hash guesses each row's layout, and the guesses are compared with the block. Only rows that
    differ are validated and looked up, since all others equal a layout that is already valid.
    """

    def __init__(self, nodes: int, spool: IO[bytes]) -> None:
        self._nodes, self._spool, self._rows = nodes, spool, 0
        self._room = max(2, min(_MOST_LAYOUTS, _MOST_PAIRS // max(nodes, 1)))
        self._layouts = np.full((self._room, SLOTS), -1, np.float32)
        self._numbers = {self._layouts[0].astype(np.int8).tobytes(): 0}
        self._by_hash = np.zeros(_HASH_SIZE, np.intp)
        self._ids = np.zeros(self._room * nodes, np.uint16)
        """By layout and node, 1 more than the choice's id, or 0 if the node has not had it."""
        self._counts = np.zeros(nodes, np.int64)
        self._guess = bytearray()
        self._node_of_row = np.zeros(0, np.intp)

    def add(self, block: NDArray[Any]) -> bool:
        """Encode more rows. Returns False, and encodes none, if there are too many layouts."""
        if block.dtype != np.float32:
            block = narrowed(block).astype(np.float32)
        numbers = self._numbers_of(block)
        if numbers is None:
            return False
        first = self._rows % self._nodes
        if len(self._node_of_row) < first + len(block):
            self._node_of_row = np.arange(self._nodes + 2 * len(block)) % self._nodes
        pairs = np.multiply(numbers, self._nodes, out=numbers)
        pairs += self._node_of_row[first : first + len(block)]
        ids = self._ids.take(pairs, mode="clip")
        if not ids.min():
            self._number_new_choices(pairs[ids == 0])
            ids = self._ids.take(pairs)
        self._spool.write(ids.data)
        self._rows += len(block)
        return True

    def _numbers_of(self, block: NDArray[np.float32]) -> NDArray[np.intp] | None:
        """Return the number of each row's layout in the file."""
        numbers = self._by_hash.take(_hashes(block), mode="clip")
        if len(self._guess) < block.nbytes:
            self._guess = bytearray(2 * block.nbytes)
        guess = np.frombuffer(self._guess, np.float32, block.size).reshape(block.shape)
        self._layouts.take(numbers, 0, guess, "clip")
        if self._guess.startswith(block.data):  # The quickest comparison of bytes.
            return numbers

        from tile_assets._src.parquet.arrow_io import factorize

        wrong = np.flatnonzero((guess != block).any(axis=1))
        places, distinct = factorize(narrowed(block[wrong]))
        new = [row for row in map(bytes, distinct[: 2 * self._room]) if row not in self._numbers]
        if len(self._numbers) + len(new) > self._room:
            return None
        self._numbers |= {row: number for number, row in enumerate(new, len(self._numbers))}
        found = np.array([self._numbers[bytes(row)] for row in distinct], np.intp)
        self._layouts[found] = distinct
        self._by_hash[_hashes(self._layouts[found])] = found
        numbers[wrong] = found[places]
        return numbers

    def _number_new_choices(self, pairs: NDArray[np.intp]) -> None:
        new, first_rows = np.unique(pairs, return_index=True)
        new = new[np.lexsort((first_rows, new % self._nodes))]
        nodes = new % self._nodes
        earlier = np.arange(len(new)) - np.searchsorted(nodes, nodes)
        self._ids[new] = self._counts[nodes] + earlier + 1
        self._counts += np.bincount(nodes, minlength=self._nodes)

    def choices(self) -> Choices:
        used = self._ids[: len(self._numbers) * self._nodes]
        pairs = np.flatnonzero(used)
        numbers, nodes = np.divmod(pairs, max(self._nodes, 1))
        values = self._layouts.astype(np.int8)[numbers[np.lexsort((used[pairs], nodes))]]
        return Choices.gather([(values, offsets(self._counts)[:-1])])

    def codes(self, sizes: Iterable[int], dtype: np.dtype[Any]) -> Iterator[Codes]:
        self._spool.seek(0)
        for size in sizes:
            ids = np.frombuffer(self._spool.read(2 * size * self._nodes), np.uint16)
            yield (ids - np.uint16(1)).astype(dtype).reshape(size, self._nodes)

    def replay(self) -> Iterator[Layouts]:
        """Yield the rows that have been added."""
        choices, done = self.choices(), 0
        self._spool.seek(0)
        while content := self._spool.read(2 * _BATCH_CODES):
            ids = np.frombuffer(content, np.uint16)
            nodes = np.arange(done, done := done + len(ids)) % self._nodes
            yield choices.values[choices.starts[nodes] + ids - 1]


def _hashes(layouts: NDArray[np.float32]) -> NDArray[np.intp]:
    with np.errstate(all="ignore"):  # A value may be NaN or huge, and is refused later.
        hashes: NDArray[np.intp] = (layouts @ _WEIGHTS).astype(np.intp)
    hashes &= _HASH_SIZE - 1
    return hashes


def _encode_many(
    blocks: Iterable[Layouts], sizes: list[int], nodes: int, new_file: Callable[[], IO[bytes]]
) -> Encoded:
    """The way for any file. Temporary files bring each node's layouts together."""
    from tile_assets._src.parquet.arrow_io import factorize

    configs, firsts = sum(sizes), offsets(sizes)[:-1].tolist()
    by_node, ids_file = new_file(), new_file()
    for batch in regrouped(blocks, [size * nodes for size in sizes]):
        by_node.write(
            np.ascontiguousarray(batch.view(_ROW).reshape(-1, nodes).T).view(np.int8).data
        )
    by_node.flush()
    step = max(1, _SPILL_BYTES // (configs * SLOTS))
    groups = [(first, min(step, nodes - first)) for first in range(0, nodes, step)]
    id_type = np.min_scalar_type(configs - 1)

    def distinct_by_node() -> Iterator[tuple[Layouts, Ints]]:
        for node, count in groups:
            pieces = [
                _read(by_node, first * nodes + node * size, (count, size), _ROW)
                for first, size in zip(firsts, sizes, strict=True)
            ]
            ids = np.empty((count, configs), id_type)
            for own, rows in zip(ids, np.concatenate(pieces, axis=1), strict=True):
                own[:], distinct = factorize(rows.view(np.int8).reshape(-1, SLOTS))
                yield distinct, np.zeros(1, np.int64)
            ids_file.write(np.ascontiguousarray(ids.T).data)
        ids_file.flush()

    def codes(dtype: np.dtype[Any]) -> Iterator[Codes]:
        for first, size in zip(firsts, sizes, strict=True):
            pieces = [
                _read(ids_file, node * configs + first * count, (size, count), id_type)
                for node, count in groups
            ]
            yield np.concatenate(pieces, axis=1).astype(dtype)

    choices = Choices.gather(distinct_by_node())
    by_node.close()
    return Encoded(choices, codes(choices.code_type))


def _read(
    file: IO[bytes], start: int, shape: tuple[int, int], dtype: np.dtype[Any]
) -> NDArray[Any]:
    content = os.pread(file.fileno(), math.prod(shape) * dtype.itemsize, start * dtype.itemsize)
    return np.frombuffer(content, dtype).reshape(shape)
