"""`Batches`: puts the plan, the reader and the finishing together."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from inspect import signature
from typing import Any, Literal, Self, cast

from numpy.typing import DTypeLike

from tile_assets._arguments import one_of, whole
from tile_assets._batches import position as positions
from tile_assets._batches.buffers import WindowBuffer
from tile_assets._batches.catalog import Catalog
from tile_assets._batches.decoding import Decoder
from tile_assets._batches.finishing import Axes, Batch, Finisher, Transforms
from tile_assets._batches.groups import group_edges
from tile_assets._batches.order import Order
from tile_assets._batches.outputs import Columns, describe_outputs, name_outputs
from tile_assets._batches.position import Position
from tile_assets._batches.ranks import resolve_rank
from tile_assets._batches.units import Packs, Rows
from tile_assets._errors import TileAssetsError
from tile_assets._files import Location
from tile_assets._sizes import format_size, parse_size

# Shares of the memory budget. The rest is for what allocators keep.
_WINDOW_SHARE = 0.7
_DECODING_SHARE = 0.2
_ORDER_BYTES_A_ROW = 8


class Batches:
    """Dicts of NumPy arrays from Parquet, in bounded memory, with equal steps on every rank.

    Args:
        path: A Parquet file, a folder or a glob, or a list of them.
        batch_size: The most rows in a batch, except for one that is a single larger group.
        columns: A list of names gives one array each, and None takes every column. A mapping
            names the outputs, and a list of names in it becomes one 2-D array.
        shuffle: Whether to shuffle, by `seed` and the epoch.
        seed: Must be the same on every rank.
        rank: This process's number. By default, what the launcher put in the environment.
        world_size: How many processes share the data. The same default.
        group_by: Rows with the same value in this column stay in one batch, which then carries
            `group_sizes`. They must be next to each other in the files.
        drop_last: Leave out a few rows each epoch, so that every batch is full.
        dtype: One type for all numeric outputs, or a mapping with one for each.
        shape: For an output, the shape to give each row.
        axes: For an output, the order to put each row's axes in, after `shape`.
        pad: The list outputs to pad to the batch's longest, or True for all. Each comes with
            `<output>_lengths`.
        pad_value: What to pad with.
        transforms: For an output, a function of its array or a list of them.
        memory: The budget for held and decoded rows, in bytes or as in "500MB".
    """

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
        pad_value: float = 0,
        transforms: Transforms | None = None,
        memory: int | str = "256MB",
    ) -> None:
        batch_size, seed = whole("batch_size", batch_size, 1), whole("seed", seed, 0)
        self._rank, world_size = resolve_rank(
            None if rank is None else whole("rank", rank, 0),
            None if world_size is None else whole("world_size", world_size, 1),
        )
        if group_by is not None and not isinstance(group_by, str):
            raise TileAssetsError(f"group_by is {group_by!r}. Pass the name of one column.")
        if group_by is not None and drop_last:
            raise TileAssetsError(
                "drop_last cannot make batches of whole groups full. Turn it off: with group_by, "
                "ranks take equal steps without it."
            )
        self._memory = parse_size(memory)
        self._catalog = catalog = Catalog(path, self._memory)
        self._columns = name_outputs(catalog.names if columns is None else columns)
        self._finisher = Finisher(
            describe_outputs(catalog, self._columns, dtype, pad),
            dtype=dtype,
            shape=shape or {},
            axes=axes or {},
            pad_value=pad_value,
            transforms=transforms or {},
            grouped=group_by is not None,
        )
        window_rows = self._window_rows(min(batch_size, -(-catalog.rows // world_size)))
        units = (
            Rows(catalog.edges, batch_size, world_size, drop_last)
            if group_by is None
            else Packs(catalog.edges, batch_size, world_size, group_edges(catalog, group_by))
        )
        self._plan = Order(units, world_size, window_rows, seed if shuffle else None)
        # All that the order depends on. The rank is left out, so that one state serves them all.
        self._settings = {
            "batch_size": batch_size,
            "world_size": world_size,
            "group_by": group_by,
            "drop_last": bool(drop_last),
            "shuffle": bool(shuffle),
            "seed": self._plan.seed,
            "window_rows": window_rows if shuffle else None,
        }
        self._position = self._start = Position()
        self._mirror: positions.Mirror | None = None
        self._snapshot: int | None = None
        self._reopen: Callable[..., Self] | None = None
        """Makes these batches again on another snapshot, unless the user has chosen one."""

    @classmethod
    def from_table(
        cls,
        table: str = "training",
        split: str = "train",
        *,
        collection: str = "tile_xla",
        out: Location | None = None,
        scale: Literal["standard", "minmax"] | None = None,
        drop_constant: bool = False,
        snapshot: int | str | None = None,
        **options: Any,
    ) -> Self:
        """Batches of a built table. `training` gives its features as `x` and its label as `y`.

        `scale` scales the features, and `drop_constant` leaves out those that never vary. Both
        go by train alone, whatever the split. `snapshot` is a number or a tag. By default the
        batches open the latest, and stay on it. Other options are those of `Batches`.
        """
        # Not at the top: the schema imports Polars, which plain Parquet has no need of.
        from tile_assets._batches.from_table import table_arguments
        from tile_assets._query.opening import open_snapshot

        if unknown := options.keys() - signature(cls).parameters.keys() - {"path"}:
            one_of("option", min(unknown), list(signature(cls).parameters)[1:])
        opened = open_snapshot(out, snapshot)
        files, filled = table_arguments(
            opened, table, split, collection, scale, drop_constant, options
        )
        batches = cls(cast(Any, files), **filled)
        batches._snapshot = opened.number
        if snapshot is None:
            options |= {"rank": batches.rank, "world_size": batches.world_size, "out": opened.root}
            options |= {"collection": collection, "scale": scale, "drop_constant": drop_constant}
            batches._reopen = partial(cls.from_table, table, split, **options)
        return batches

    @property
    def snapshot(self) -> int | None:
        """The number of the snapshot that `from_table` opened. None for other Parquet data."""
        return self._snapshot

    @property
    def columns(self) -> dict[str, str | list[str]]:
        """The column of each output, or its columns in order."""
        return name_outputs(self._columns)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._plan.world_size

    def __len__(self) -> int:
        """The steps in a whole epoch, the same for every rank and epoch."""
        return self._plan.steps

    def __repr__(self) -> str:
        return (
            f"<Batches of {self._catalog.rows:,} rows: {len(self):,} steps "
            f"on rank {self.rank} of {self.world_size}>"
        )

    def __iter__(self) -> Iterator[Batch]:
        """The epoch from its start, or once from where `load_state_dict` left it."""
        start = self._position = self._start
        return self._counted(start, self._read(start.epoch, start.remaining(len(self))), 1)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. A state that was just loaded for this epoch stays in force."""
        epoch = whole("epoch", epoch, 0)
        self._move(self._start if epoch == self._start.epoch else Position(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Where the epoch stands after the last batch handed out. Small, and fit for JSON."""
        if self._mirror:
            self._mirror.check_counted()
        state = positions.save(self._position, self._catalog, self._settings)
        return state | {"snapshot": self._snapshot} if self._snapshot else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a state, saved by any rank.

        Batches of a table move to the state's snapshot, unless they were given one.
        """
        saved = state.get("snapshot") if isinstance(state, Mapping) else None
        try:
            other = self._on_snapshot(saved)
        except TileAssetsError:
            if state.get("digest") != self._catalog.digest:
                raise
            other = self  # That snapshot is gone, and this one has the same rows.
        if (
            other is not self
            and state.get("digest") == self._catalog.digest != other._catalog.digest
        ):
            other = self  # In this output, that number is another snapshot's.
        position = positions.restore(state, other._catalog, other._settings, len(other))
        self._become(other)
        self._move(position)

    def _on_snapshot(self, number: object) -> Self:
        if not self._reopen or number in (None, self._snapshot):
            return self
        return self._reopen(snapshot=number)

    def _become(self, other: Self) -> None:
        vars(self).update(vars(other), _mirror=self._mirror, _reopen=self._reopen)

    def _move(self, position: Position) -> None:
        self._position = self._start = position
        if self._mirror:
            self._mirror.publish(position, self._snapshot)

    def _counted(self, start: Position, batches: Iterable[Batch], workers: int) -> Iterator[Batch]:
        if self._start is start:
            self._position, self._start = start, Position(start.epoch)
        position = self._position if self._position is start else None
        for done, batch in enumerate(batches, 1):
            # An older iterator does not overwrite what set_epoch or a newer one has set.
            if self._position is position:
                self._position = position = start.after(done, workers)
            yield batch

    def _read(self, epoch: int, steps: range) -> Iterator[Batch]:
        plan, outputs = self._plan, self._finisher.outputs
        decoder = Decoder(self._catalog, outputs, int(self._memory * _DECODING_SHARE))
        buffer = WindowBuffer(outputs, min(plan.window_rows, self._catalog.rows))
        for pool in plan.pools(epoch, self._rank, steps):
            with closing(decoder.fill(pool, buffer)) as windows:
                for window in windows:
                    for step in plan.deal(epoch, self._rank, window, steps):
                        yield self._finisher.batch(buffer, step)

    def _window_rows(self, batch_rows: int) -> int:
        row_bytes = sum(output.row_bytes for output in self._finisher.outputs)
        if batch_rows * row_bytes > self._memory:
            raise TileAssetsError(
                f"One batch of {batch_rows:,} rows takes {format_size(batch_rows * row_bytes)}, "
                f"and memory is {format_size(self._memory)}. Raise memory, or lower batch_size."
            )
        # The caller still holds one batch while the next is made.
        room = self._memory * _WINDOW_SHARE - 2 * batch_rows * row_bytes
        # A wide file's footer is more than decoding has room for.
        excess = self._catalog.footer_bytes - self._memory * _DECODING_SHARE
        room -= min(max(excess, 0), room / 2)
        rows = int(room / (row_bytes + _ORDER_BYTES_A_ROW))
        return max(1, min(max(rows, batch_rows), self._catalog.rows))
