"""`Batches`: puts the plan, the reader and the finishing together."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from inspect import signature
from typing import Any, Literal, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.loader import Loader
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.rows.catalog import Catalog
from tile_assets._src.loaders.rows.collate import Axes, Batch, Collator, Transforms
from tile_assets._src.loaders.rows.decoder import Decoder
from tile_assets._src.loaders.rows.groups import group_edges
from tile_assets._src.loaders.rows.outputs import Columns, describe_outputs, name_outputs
from tile_assets._src.loaders.rows.subset import TableFiles
from tile_assets._src.loaders.rows.window_rows import WindowRows, divided
from tile_assets._src.loaders.units import Packs, Rows
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.files import Location
from tile_assets._src.utils.arguments import as_tuple, check_choice, check_int
from tile_assets._src.utils.numbers import Ints
from tile_assets._src.utils.sizes import format_sizes, parse_size

# Shares of the memory budget. The rest is for what allocators keep.
_WINDOW_SHARE = 0.7
_DECODING_SHARE = 0.2
_ORDER_BYTES_A_ROW = 8


class Batches(Loader):
    """Dicts of NumPy arrays from Parquet, in bounded memory, with equal steps on every rank.

    Args:
        path: A Parquet file, a folder or a glob, or a list of them.
        batch_size: The most rows in a batch, except for one that is a single larger group.
        columns: A list of names gives one array each, and None takes every column. A mapping
            names the outputs, and a list of names in it becomes one 2-D array.
        shuffle: Whether to shuffle, by `seed` and the epoch.
        seed: Must be the same on every rank.
        rank: This process's number. By default PyTorch's, or the launcher's.
        world_size: How many processes share the data. The same default.
        group_by: Rows with the same value in this column stay in one batch, which then carries
            `group_sizes`. They must be next to each other in the files.
        drop_last: Leave out a few rows each epoch, so that every batch is full.
        dtype: One type for all numeric outputs, or a mapping with one for each.
        shape: For an output, the shape to give each row.
        axes: For an output, the order to put each row's axes in, after `shape`.
        pad: The list outputs to pad to the batch's longest, or True for all. Each comes with
            `<output>_lengths`.
        pad_value: What to pad with. Beside a number, text and bytes get an empty value.
        transforms: For an output, a function of its array or a list of them.
        memory: The budget for held and decoded rows, in bytes or as in "500MB".
    """

    _catalog: Catalog

    def __init__(
        self,
        path: Location | Sequence[Location],
        batch_size: int = 1024,
        columns: Columns | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group_by: str | None = None,
        drop_last: bool = False,
        dtype: DTypeLike | Mapping[str, DTypeLike] | None = None,
        shape: Axes | None = None,
        axes: Axes | None = None,
        pad: bool | Collection[str] = False,
        pad_value: float | str | bytes = 0,
        transforms: Transforms | None = None,
        memory: int | str = "256MB",
    ) -> None:
        batch_size, seed = check_int("batch_size", batch_size, 1), check_int("seed", seed, 0)
        super().__init__(rank, world_size)
        if group_by is not None and not isinstance(group_by, str):
            raise TileAssetsError(f"group_by is {group_by!r}. Pass the name of one column.")
        if group_by is not None and drop_last:
            raise TileAssetsError(
                "drop_last cannot make batches of whole groups full. Turn it off: with group_by, "
                "ranks take equal steps without it."
            )
        self._memory = parse_size(memory)
        named = {} if columns is None else name_outputs(columns)
        typed = (
            [named.get(output, output) for output in dtype] if isinstance(dtype, Mapping) else []
        )
        sides = [each for each in named.values() if isinstance(each, list)]
        catalog = Catalog(
            path, self._memory, numbers={n for e in (*typed, *sides) for n in as_tuple(e)}
        )
        self._columns = named or name_outputs(catalog.usual_names)
        chosen = [name for each in (*self._columns.values(), group_by) for name in as_tuple(each)]
        self._catalog = catalog = catalog.for_times_in(chosen)
        self._is_remote = catalog.is_remote
        self._collator = Collator(
            describe_outputs(catalog, self._columns, dtype, pad),
            dtype=dtype,
            shape=shape or {},
            axes=axes or {},
            pad_value=pad_value,
            transforms=transforms or {},
            grouped=group_by is not None,
        )
        self._batch_size, self._seed = batch_size, seed if shuffle else None
        self._group_by, self._drop_last = group_by, bool(drop_last)
        self._per_graph, self._graph_edges = frozenset[str](), catalog.edges
        if shuffle and isinstance(path, TableFiles) and path.per_graph:
            self._per_graph, self._counts_graphs_once = path.per_graph, True
            # Two splits may each have a graph of one name.
            runs = group_edges(catalog, "file_id", may_repeat=True)
            self._graph_edges = np.union1d(runs, catalog.edges)
        self._plans[self.world_size] = self._make_plan(self.world_size)

    @classmethod
    def from_table(
        cls,
        table: str = "training",
        split: str | Sequence[str] = "train",
        *,
        collection: str = "tile_xla",
        out: Location | None = None,
        files: Iterable[str] | None = None,
        scale: Literal["standard", "minmax"] | Mapping[str, Any] | None = None,
        drop_constant: bool = False,
        snapshot: int | str | None = None,
        **options: Any,
    ) -> Self:
        """Batches of a built table. `training` gives its features as `x` and its label as `y`.

        `files` takes those ids, from whichever split has them. `scale` scales the features, and
        `drop_constant` leaves out those that never vary. Both go by `files`, or else by train,
        whatever the split. `scale` may also be another loader's `scaling`, which then decides the
        features too. `snapshot` is a number or a tag. By default the batches open the latest, and
        stay on it. Other options are those of `Batches`.
        """
        # Not at the top: the schema imports Polars, which plain Parquet has no need of.
        from tile_assets._src.loaders.rows.from_table import table_arguments
        from tile_assets._src.read.output import open_snapshot
        from tile_assets._src.read.selection import file_ids

        for name in options:
            check_choice("option", name, list(signature(cls).parameters)[1:])
        opened, ids = open_snapshot(out, snapshot), file_ids(files)
        stored, filled, scaling = table_arguments(
            opened, table, split, collection, ids, scale, drop_constant, options
        )
        batches = cls(cast(Any, stored), **filled)
        batches._snapshot, batches._scaling = opened.number, scaling
        batches._snapshot_id = opened.id
        batches._is_remote = isinstance(opened.root, BucketPath)
        if snapshot is None:
            options |= {"out": opened.root, "files": ids}
            options |= {"collection": collection, "scale": scale, "drop_constant": drop_constant}
            batches._reopen = partial(cls.from_table, table, split, **options)
        return batches

    @property
    def columns(self) -> dict[str, str | list[str]]:
        """The column of each output, or its columns in order."""
        return name_outputs(self._columns)

    def __repr__(self) -> str:
        return (
            f"<Batches of {self._catalog.rows:,} rows: {len(self):,} steps "
            f"on rank {self.rank} of {self.world_size}>"
        )

    def _make_plan(self, world_size: int) -> Order:
        catalog, size = self._catalog, self._batch_size
        renumbered = catalog.subset.edges if catalog.subset else np.asarray
        edges, share = renumbered(catalog.edges), -(-catalog.rows // world_size)
        window_rows = self._window_rows(min(size, share), np.diff(renumbered(self._graph_edges)))
        if self._counts_graphs_once and 0 < window_rows < share:
            # Equal windows, as a small last one would mix little. Each ends with a row group.
            even = -(-share // -(-share // window_rows))
            window_rows = min(window_rows, even + int(np.diff(edges).max()) + size)
        units = (
            Rows(edges, size, world_size, self._drop_last)
            if self._group_by is None
            else Packs(edges, size, world_size, renumbered(group_edges(catalog, self._group_by)))
        )
        return Order(units, world_size, window_rows, self._seed)

    def _settings(self) -> dict[str, Any]:
        return {
            "batch_size": self._batch_size,
            "world_size": self.world_size,
            "group_by": self._group_by,
            "drop_last": self._drop_last,
            "shuffle": self._seed is not None,
            "seed": self._seed,
            "window_rows": None if self._seed is None else self._plan.window_rows,
        }

    def _read(self, epoch: int, steps: range) -> Iterator[Batch]:
        plan, rank, outputs = self._plan, self.rank, self._collator.outputs
        held = WindowRows(
            Decoder(self._catalog, int(self._memory * _DECODING_SHARE)),
            outputs,
            min(plan.window_rows, self._catalog.rows),
            self._per_graph,
            self._graph_edges,
        )
        for pool in plan.pools(epoch, rank, steps):
            subset = self._catalog.subset
            with closing(held.fill(list(map(subset.stored, pool)) if subset else pool)) as windows:
                for window in windows:
                    for step in plan.iter_batches(epoch, rank, window, steps):
                        yield self._collator.batch(held, step)

    def _window_rows(self, batch_rows: int, graph_rows: Ints) -> int:
        row_bytes = sum(output.row_bytes for output in self._collator.outputs)
        if batch_rows * row_bytes > self._memory:
            needed, budget = format_sizes(batch_rows * row_bytes, self._memory)
            raise TileAssetsError(
                f"One batch of {batch_rows:,} rows takes {needed}, and memory is {budget}. "
                "Raise memory, or lower batch_size."
            )
        # The caller still holds one batch while the next is made.
        room = self._memory * _WINDOW_SHARE - 2 * batch_rows * row_bytes
        # A wide file's footer is more than decoding has room for.
        excess = self._catalog.footer_bytes - self._memory * _DECODING_SHARE
        room -= min(max(excess, 0), room / 2)
        rows = int(room / (row_bytes + _ORDER_BYTES_A_ROW))
        if self._counts_graphs_once and len(graph_rows):
            by_row, by_graph = (
                sum(output.row_bytes for output in part)
                for part in divided(self._collator.outputs, self._per_graph)
            )
            # As if a window had all the smallest graphs. Cutting a pool into runs can add about
            # a hundred more, which only a budget far under a megabyte would notice.
            held = np.cumsum(np.sort(graph_rows))
            sizes = held * (by_row + _ORDER_BYTES_A_ROW) + by_graph * np.arange(1, len(held) + 1)
            rows = int(np.interp(room, sizes, held, left=rows))
        return max(1, min(max(rows, batch_rows), self._catalog.rows))
