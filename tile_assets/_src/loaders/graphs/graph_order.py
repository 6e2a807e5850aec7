"""The entries that make up a step. Each is a graph, or one chunk of its configs."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tile_assets._src.errors import TileAssetsError, plural
from tile_assets._src.loaders.graphs.batch_axes import Sizes
from tile_assets._src.loaders.graphs.graph_catalog import GraphCatalog
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.ranges import Ranges
from tile_assets._src.loaders.units import Packs, Rows
from tile_assets._src.utils.numbers import Ints, offsets


class Entries:
    def __init__(
        self, catalog: GraphCatalog, chunk: int | None, most: int | None, max_nodes: int | None
    ) -> None:
        """`chunk` is an entry's number of configs when all are read. A batch has `most` entries."""
        counts = -(-catalog.candidates // chunk) if chunk else np.ones(len(catalog), np.int64)
        self.graphs = np.repeat(np.arange(len(catalog)), counts)
        self.first_configs = Ranges(np.zeros_like(counts), counts).numbers() * (chunk or 0)
        self._catalog, self._most, self._max_nodes = catalog, most, max_nodes
        # With this minimum weight, at most `most` entries fit in a batch.
        least = (max_nodes or 0) // (most + 1) + 1 if most else 1
        self._weights = np.maximum(catalog.nodes[self.graphs], least)
        if not len(self.graphs):
            raise TileAssetsError(
                "None of these graphs has a config, or a curation drops them all. Choose other "
                "files."
            )

    def order(self, world_size: int, seed: int | None, drop_last: bool) -> Order:
        """Return an order with equal steps. It drops entries only if there is no other way."""
        count = len(self.graphs)
        for drops in (False, True) if drop_last else (False,):
            with suppress(TileAssetsError):
                if self._max_nodes:
                    packs = Packs(None, self._max_nodes, world_size, offsets(self._weights), drops)
                    return Order(packs, world_size, int(self._weights.sum()), seed)
                rows = Rows(np.arange(count + 1), self._most or 1, world_size, drops)
                return Order(rows, world_size, count, seed)
        way_out = "Use fewer ranks, or world_size=1 to read all on each"
        if count >= world_size:
            larger = "max_nodes" if self._max_nodes else "number of graphs"
            way_out = f"Use drop_last=True, fewer ranks, or a larger {larger}"
        raise TileAssetsError(
            f"Equal steps are impossible: {plural(count, 'graph')} cannot give "
            f"{plural(world_size, 'rank')} the same number of batches. {way_out}."
        )

    def steps(self, order: Order, epoch: int, rank: int, steps: range) -> Iterator[Ints]:
        for pool in order.pools(epoch, rank, steps):
            for window in pool:
                held = None if self._max_nodes else window.rows.numbers()
                for step in order.iter_batches(epoch, rank, window, steps):
                    yield np.asarray(step.groups) if held is None else held[step.positions]

    def largest(self) -> Sizes:
        """An upper bound for any batch of any epoch."""
        catalog = self._catalog
        counts = (np.ones(len(catalog), np.int64), catalog.nodes, catalog.edges)
        return Sizes(*(self._bound(each[self.graphs]) for each in (*counts, catalog.config_nodes)))

    def _bound(self, values: Ints) -> int:
        bound = int(np.sort(values)[::-1][: self._most].sum())
        if self._max_nodes:
            # The densest entries first, and a fraction of the one that no longer fits.
            order = np.argsort(-values / self._weights)
            filled = np.interp(
                self._max_nodes, offsets(self._weights[order]), offsets(values[order])
            )
            bound = min(bound, max(int(filled + 1e-6), int(values.max())))
        return bound
