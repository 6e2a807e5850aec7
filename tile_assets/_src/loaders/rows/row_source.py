"""Rows of Parquet files as a source of batches: sizes the window, and fills and collates it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.rows.catalog import Catalog
from tile_assets._src.loaders.rows.collate import Collator
from tile_assets._src.loaders.rows.decoder import Decoder
from tile_assets._src.loaders.rows.groups import group_edges
from tile_assets._src.loaders.rows.outputs import Columns, name_outputs
from tile_assets._src.loaders.rows.subset import TableFiles
from tile_assets._src.loaders.rows.window_rows import WindowRows, split_by_graph
from tile_assets._src.loaders.source import Batch, BatchSource
from tile_assets._src.loaders.units import Packs, Rows
from tile_assets._src.storage.uri import Location
from tile_assets._src.utils.arguments import as_tuple
from tile_assets._src.utils.numbers import Ints
from tile_assets._src.utils.sizes import format_sizes

# Shares of the memory budget. The rest is for what allocators keep.
_WINDOW_SHARE = 0.7
_DECODING_SHARE = 0.2
_ORDER_BYTES_PER_ROW = 8


@dataclass(frozen=True)
class Batching:
    """The options that decide which rows go into which batch."""

    batch_size: int
    seed: int | None
    """None keeps the stored order."""
    group_by: str | None
    drop_last: bool
    memory: int

    def __post_init__(self) -> None:
        if self.group_by is not None and not isinstance(self.group_by, str):
            raise TileAssetsError(f"group_by is {self.group_by!r}. Pass the name of one column.")
        if self.group_by is not None and self.drop_last:
            raise TileAssetsError(
                "drop_last cannot make batches of whole groups full. Turn it off: with group_by, "
                "ranks take equal steps without it."
            )


def open_catalog(
    path: Location | Sequence[Location], columns: Columns | None, dtype: object, batching: Batching
) -> tuple[Catalog, dict[str, str | list[str]]]:
    """Read the footers. Returns the catalog, and the columns of each output."""
    outputs = {} if columns is None else name_outputs(columns)
    # A folder key is read as a number if it is given a dtype or is stacked with other columns.
    typed = [outputs.get(name, name) for name in dtype] if isinstance(dtype, Mapping) else []
    stacked = [names for names in outputs.values() if isinstance(names, list)]
    numeric = {name for names in (*typed, *stacked) for name in as_tuple(names)}
    catalog = Catalog(path, batching.memory, numbers=numeric)
    outputs = outputs or name_outputs(catalog.usual_names)
    used = [name for names in (*outputs.values(), batching.group_by) for name in as_tuple(names)]
    catalog = catalog.for_times_in(used)
    catalog.require_modern_calendar(used)
    return catalog, outputs


class RowSource(BatchSource):
    data: Catalog

    def __init__(
        self,
        catalog: Catalog,
        columns: dict[str, str | list[str]],
        collator: Collator,
        batching: Batching,
        table: TableFiles | None,
    ) -> None:
        self.data, self.columns, self.is_remote = catalog, columns, catalog.is_remote
        self._collator, self._batching = collator, batching
        self._per_graph: frozenset[str] = frozenset()
        self._graph_edges = catalog.edges
        if table is None:
            return
        self.snapshot, self.scaling = table.snapshot, table.scaling
        self.is_remote = any(file.path.is_remote for file in table)
        if batching.seed is not None and table.per_graph:
            self._per_graph = table.per_graph
            # Two splits may each have a graph of one name.
            graph_starts = group_edges(catalog, "file_id", may_repeat=True)
            self._graph_edges = np.union1d(graph_starts, catalog.edges)

    def order(self, world_size: int, window_rows: int | None = None) -> Order:
        catalog, batching = self.data, self._batching
        edges, share = self._renumber(catalog.edges), -(-catalog.rows // world_size)
        rows, rows_by_graph = self._capacity(min(batching.batch_size, share))
        if not (window_rows and window_rows <= max(rows, rows_by_graph)):
            window_rows = rows_by_graph
            if self._per_graph and window_rows < share:
                # A small last window would mix little. Each one ends with a row group.
                count = -(-share // window_rows)
                even = -(-share // count) + int(np.diff(edges).max()) + batching.batch_size
                window_rows = min(window_rows, even)
        units: Rows | Packs
        if batching.group_by is None:
            units = Rows(edges, batching.batch_size, world_size, batching.drop_last)
        else:
            groups = self._renumber(group_edges(catalog, batching.group_by))
            units = Packs(edges, batching.batch_size, world_size, groups)
        return Order(units, world_size, window_rows, batching.seed)

    def settings(self, order: Order) -> dict[str, Any]:
        batching = self._batching
        return {
            "batch_size": batching.batch_size,
            "world_size": order.world_size,
            "group_by": batching.group_by,
            "drop_last": batching.drop_last,
            "shuffle": batching.seed is not None,
            "seed": batching.seed,
            "window_rows": None if batching.seed is None else order.window_rows,
        }

    def read(self, order: Order, epoch: int, rank: int, steps: range) -> Iterator[Batch]:
        decoder = Decoder(self.data, int(self._batching.memory * _DECODING_SHARE))
        capacity, subset = min(order.window_rows, self.data.rows), self.data.subset
        held = WindowRows(
            decoder, self._collator.outputs, capacity, self._per_graph, self._graph_edges
        )
        for pool in order.pools(epoch, rank, steps):
            stored = [subset.stored(window) for window in pool] if subset else pool
            with closing(held.fill(stored)) as windows:
                for window in windows:
                    for step in order.iter_batches(epoch, rank, window, steps):
                        yield self._collator.batch(held, step)

    def _renumber(self, edges: Ints) -> Ints:
        """Turn boundaries between stored rows into boundaries between the rows that are read."""
        return self.data.subset.edges(edges) if self.data.subset else edges

    def _capacity(self, batch_rows: int) -> tuple[int, int]:
        """Return the rows that fit in memory: as stored, and with graph columns held once."""
        memory, outputs = self._batching.memory, self._collator.outputs
        row_bytes = sum(output.row_bytes for output in outputs)
        if batch_rows * row_bytes > memory:
            needed, budget = format_sizes(batch_rows * row_bytes, memory)
            raise TileAssetsError(
                f"One batch of {batch_rows:,} rows takes {needed}, and memory is {budget}. "
                "Raise memory, or lower batch_size."
            )
        # The caller still holds one batch while the next is made.
        room = memory * _WINDOW_SHARE - 2 * batch_rows * row_bytes
        # A wide file's footer may be larger than decoding has room for.
        excess = self.data.footer_bytes - memory * _DECODING_SHARE
        room -= min(max(excess, 0), room / 2)
        rows = rows_by_graph = int(room / (row_bytes + _ORDER_BYTES_PER_ROW))

        graph_sizes = np.sort(np.diff(self._renumber(self._graph_edges)))
        if self._per_graph and len(graph_sizes):
            varying, constant = split_by_graph(outputs, self._per_graph)
            per_row = sum(output.row_bytes for output in varying) + _ORDER_BYTES_PER_ROW
            per_graph = sum(output.row_bytes for output in constant)
            # As if a window had all the smallest graphs. Cutting a pool into runs can add about
            # a hundred more, which only a budget far under a megabyte would notice.
            held = np.cumsum(graph_sizes)
            sizes = held * per_row + per_graph * np.arange(1, len(held) + 1)
            rows_by_graph = int(np.interp(room, sizes, held, left=rows))

        def clip(count: int) -> int:
            return max(1, min(max(count, batch_rows), self.data.rows))

        return clip(rows), clip(rows_by_graph)
