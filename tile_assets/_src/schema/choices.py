"""One layout file's choices: the distinct layouts that its configs give each configurable node.

A config is then a code for each node, which is that node's `choice_id`. Nothing here runs Polars,
since a loader's worker may be a fork.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.schema.names import LAYOUT_SLOTS
from tile_assets._src.utils.machine import spill_folder
from tile_assets._src.utils.numbers import Ints, offsets

if TYPE_CHECKING:
    import pyarrow as pa

SLOTS = len(LAYOUT_SLOTS)
Layouts = NDArray[np.int8]
Codes = NDArray[np.unsignedinteger[Any]]
"""A row for each config, and a column for each configurable node."""

MOST_HELD = 200_000
"""More choices than this stay in a temporary file. Real files have a few thousand."""
_BLOCK_CODES = 1 << 16
"""The number of codes to look up at once. It keeps the work within the CPU's cache."""
_MAPPED_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class Choices:
    values: Layouts
    """A row for each choice: node by node in `layout_index` order, and then by `choice_id`."""
    counts: Ints
    """How many choices each node has."""
    _mapping: mmap.mmap | None = None

    @classmethod
    def gather(cls, parts: Iterable[tuple[Layouts, Ints]]) -> Self:
        """Join consecutive rows. Each part comes with the positions in it where a node begins."""
        held: list[Layouts] = [np.zeros((0, SLOTS), np.int8)]
        starts, total, spill = [np.zeros(0, np.int64)], 0, None
        with ExitStack() as stack:
            for values, firsts in parts:
                held.append(values)
                starts.append(firsts + total)
                total += len(values)
                if total > MOST_HELD:
                    spill = spill or stack.enter_context(tempfile.TemporaryFile(dir=spill_folder()))
                    spill.writelines(np.ascontiguousarray(each).data for each in held)
                    held.clear()
            counts: Ints = np.diff(np.concatenate([*starts, [total]]))
            if not spill:
                return cls(np.concatenate(held), counts)
            spill.flush()
            mapping = mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ)
        return cls(np.frombuffer(mapping, np.int8).reshape(-1, SLOTS), counts, mapping)

    @cached_property
    def starts(self) -> Ints:
        """Where each node's choices begin in `values`."""
        return offsets(self.counts)[:-1]

    @property
    def is_held(self) -> bool:
        """Whether they are few enough to be in memory, and to compute something for each."""
        return self._mapping is None

    @property
    def code_type(self) -> np.dtype[Any]:
        """The narrowest type that holds every `choice_id`."""
        return np.min_scalar_type(int(self.counts.max(initial=1)) - 1).newbyteorder("<")

    def codes_of(self, column: "pa.Array | pa.ChunkedArray") -> Codes:
        """Decode the column `choices` of some of the file's configs."""
        import pyarrow as pa

        shape = len(column), len(self.counts)
        if not all(shape):
            return np.zeros(shape, self.code_type)
        column = column.cast(pa.large_binary())
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        _, edges, content = column.buffers()
        start = int(np.frombuffer(edges, np.int64)[column.offset])
        return np.frombuffer(content, self.code_type, shape[0] * shape[1], start).reshape(shape)

    def layouts(self, codes: Codes) -> Layouts:
        """Expand configs to the 18 values of each node."""
        layouts = np.empty((*codes.shape, SLOTS), np.int8)
        if self.is_held:
            for configs, rows in self._rows(codes):
                self.values.take(rows, 0, layouts[configs], "clip")
            return layouts
        for nodes, _ in self.in_parts():
            layouts[:, nodes] = self.values.take(codes[:, nodes] + self.starts[nodes], 0)
        return layouts

    def in_parts(self) -> Iterator[tuple[slice, Layouts]]:
        """Yield runs of nodes with their choices. Memory that a run has mapped is then released."""
        first = 0
        while first < len(self.counts):
            limit = self.starts[first] + _MAPPED_BYTES // SLOTS
            stop = int(np.searchsorted(self.starts, limit))
            end = self.starts[stop - 1] + self.counts[stop - 1]
            yield slice(first, stop), self.values[self.starts[first] : end]
            if self._mapping:
                self._mapping.madvise(mmap.MADV_DONTNEED)
            first = stop

    def used_by(self, codes: Codes) -> tuple["Choices", Codes]:
        """Return choices in memory that cover these configs, and the codes into them."""
        if self.is_held:
            return self, codes
        configs, nodes = codes.shape
        values = self.layouts(codes).transpose(1, 0, 2).reshape(-1, SLOTS)
        own = np.broadcast_to(np.arange(configs, dtype=np.uint32)[:, None], codes.shape)
        return Choices(values, np.full(nodes, configs)), own

    def for_each_choice(self, of_nodes: NDArray[Any]) -> NDArray[Any]:
        """Repeat each node's row for each of its choices."""
        return np.repeat(of_nodes, self.counts, axis=0)

    def sums(
        self, codes: Codes, columns: Iterable[NDArray[Any]], nodes: Ints | None = None
    ) -> list[NDArray[Any]]:
        """Sum columns that have a value for each choice, over the nodes of each config."""
        tables = list(columns)
        totals = [np.zeros(len(codes), each[:0].sum().dtype) for each in tables]
        for configs, rows in self._rows(codes, nodes):
            for table, total in zip(tables, totals, strict=True):
                table.take(rows, mode="clip").sum(axis=1, out=total[configs])
        return totals

    def _rows(self, codes: Codes, nodes: Ints | None = None) -> Iterator[tuple[slice, Ints]]:
        """Yield blocks of configs, with the row in `values` of each of these nodes."""
        starts = self.starts if nodes is None else self.starts[nodes]
        step = max(1, _BLOCK_CODES // max(1, len(starts)))
        for first in range(0, len(codes), step):
            configs = slice(first, first + step)
            block = codes[configs] if nodes is None else codes[configs].take(nodes, 1)
            yield configs, block + starts


def as_binary(rows: NDArray[Any]) -> "pa.Array":
    """Return each row's bytes as one value, without a copy."""
    import pyarrow as pa

    width = rows[:1].nbytes
    edges = np.arange(len(rows) + 1, dtype=np.int64) * width
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(np.ascontiguousarray(rows).reshape(-1))]
    return pa.Array.from_buffers(pa.large_binary(), len(rows), buffers)
