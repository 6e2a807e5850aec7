"""What a window holds. A value that is the same throughout a graph is held once, not once a row.

Nearly all of `training`'s columns are such, so a window has ten times the rows, and mixes better.
"""

from collections.abc import Container, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from tile_assets._src.loaders.order import Window
from tile_assets._src.loaders.ranges import Ranges
from tile_assets._src.loaders.rows.buffers import Block, WindowBuffer
from tile_assets._src.loaders.rows.decoder import Decoder
from tile_assets._src.loaders.rows.outputs import BatchOutput, DenseOutput
from tile_assets._src.utils.numbers import Ints, offsets


def split_by_graph(
    outputs: Sequence[BatchOutput], per_graph: Container[str]
) -> tuple[list[BatchOutput], list[BatchOutput]]:
    """Split each output into the part that varies by row and the part that varies by graph.

    Of an output that has both, the second leaves gaps for the first, which spares a batch a copy.
    """
    by_row: list[BatchOutput] = []
    by_graph: list[BatchOutput] = []
    for output in outputs:
        varying = tuple(each for each in output.sources if each.name not in per_graph)
        same = {at: each for at, each in enumerate(output.sources) if each.name in per_graph}
        if varying and same:
            assert isinstance(output, DenseOutput)
            by_row.append(replace(output, sources=varying, shape=(len(varying),)))
            by_graph.append(replace(output, sources=tuple(same.values()), places=tuple(same)))
        else:
            (by_graph if same else by_row).append(output)
    return by_row, by_graph


class WindowRows:
    def __init__(
        self,
        decoder: Decoder,
        outputs: Sequence[BatchOutput],
        capacity: int,
        per_graph: Container[str],
        graph_edges: Ints,
    ) -> None:
        """`graph_edges` are the stored rows at which `per_graph` columns may change."""
        by_row, by_graph = split_by_graph(outputs, per_graph)
        self._decoder, self._graph_edges = decoder, graph_edges
        self._rows, self._graphs = WindowBuffer(by_row, capacity), WindowBuffer(by_graph, 0)
        self._held_edges = np.zeros(1, np.int64)
        self._varying = {
            output.name: np.flatnonzero([each.name not in per_graph for each in output.sources])
            for output in outputs
        }
        self._with_graphs = {output.name for output in by_graph}

    def fill(self, pool: Sequence[Window]) -> Generator[Window, None, None]:
        """Yield each window while its rows are held."""
        graphs = [each.rows.split_at(self._graph_edges) for each in pool if self._graphs.outputs]
        firsts = [Ranges(each.starts, each.starts + 1) for each in graphs]
        with (
            closing(self._decoder.fill([each.rows for each in pool], self._rows)) as by_row,
            closing(self._decoder.fill(firsts, self._graphs)) as by_graph,
        ):
            for window, held, *_ in zip_longest(pool, graphs, by_row, by_graph):
                if held:
                    self._held_edges = offsets(held.sizes)
                yield window

    def take(self, positions: Ints) -> Iterator[Block]:
        """Return a copy of these rows, for each output in turn."""
        graphs = np.searchsorted(self._held_edges, positions, "right") - 1
        return (self._take(output, positions, graphs) for output in self._varying)

    def _take(self, output: str, positions: Ints, graphs: Ints) -> Block:
        if output not in self._with_graphs:
            return self._rows.take(output, positions)
        rows = self._graphs.take(output, graphs)
        if len(gaps := self._varying[output]):
            rows[:, gaps] = self._rows.take(output, positions)
        return rows
