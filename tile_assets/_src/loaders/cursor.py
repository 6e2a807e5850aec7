"""The one place that decides the shard, order and position of every loader and adapter."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.position import (
    Position,
    require_same_scaling,
    restore_position,
    save_state,
    summarize_scaling,
)
from tile_assets._src.loaders.ranks import Ranks
from tile_assets._src.loaders.source import Batch, BatchSource


@dataclass(frozen=True)
class Bookmark:
    """All that another process's copy of a loader needs to start where this one does."""

    position: Position
    snapshot: int | None
    window_rows: int | None


class SharedBookmark(Protocol):
    """Keeps the copies of a loader in other processes up to date."""

    def publish(self, bookmark: Bookmark) -> None: ...

    def check_counted(self) -> None:
        """Raise if those processes have moved on by an unknown number of steps."""


class Cursor:
    def __init__(self, source: BatchSource, ranks: Ranks) -> None:
        self.source, self.ranks = source, ranks
        self.reopen: Callable[..., BatchSource] | None = None
        """Opens the source on another snapshot. None if the user has chosen the snapshot."""
        self.shared: SharedBookmark | None = None
        self.start = Position()
        """Where the next pass begins."""
        self._position = self.start
        self._order = source.order(self.world_size)
        self._saved_window: int | None = None

    @property
    def rank(self) -> int:
        return self.ranks.current()[0]

    @property
    def world_size(self) -> int:
        return self.ranks.current()[1]

    @property
    def order(self) -> Order:
        """The order for the current world size, which a trainer may change later."""
        if self._order.world_size != (world_size := self.world_size):
            if self.start.step or self.start.taken:
                raise TileAssetsError(
                    f"The state was loaded before the process group of {world_size} was made, so "
                    "it is for another number of ranks. Load it afterwards."
                )
            self._order, self._saved_window = self.source.order(world_size), None
        return self._order

    @property
    def snapshot(self) -> int | None:
        return self.source.snapshot.number if self.source.snapshot else None

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(self.start, self.snapshot, self._saved_window)

    def set_epoch(self, epoch: int) -> None:
        self.move_to(self.start if epoch == self.start.epoch else Position(epoch))

    def move_to(self, position: Position) -> None:
        self._position = self.start = position
        if self.shared:
            self.shared.publish(self.bookmark)

    def iterate(self) -> Iterator[Batch]:
        """Return one pass in this process."""
        start = self._position = self.start
        steps = start.remaining(self.order.steps)
        return self.count(start, self.source.read(self.order, start.epoch, self.rank, steps), 1)

    def read_as_worker(self, bookmark: Bookmark, worker: int, workers: int) -> Iterator[Batch]:
        """Return one worker's part of a pass, in a process that has a copy of this cursor."""
        source = self.source
        if self.reopen and bookmark.snapshot not in (None, self.snapshot):
            source = self._open(bookmark.snapshot)
        if source is not self.source or bookmark.window_rows != self._saved_window:
            self.source, self._saved_window = source, bookmark.window_rows
            self._order = source.order(self.world_size, bookmark.window_rows)
        steps = bookmark.position.remaining(self.order.steps, worker, workers)
        return source.read(self.order, bookmark.position.epoch, self.rank, steps)

    def count(self, start: Position, batches: Iterable[Batch], workers: int) -> Iterator[Batch]:
        """Yield the batches of a pass that began at `start`, and move the position with each."""
        if self.start is start:  # A loaded state holds for one pass.
            self._position, self.start = start, Position(start.epoch)
        position = self._position if self._position is start else None
        for done, batch in enumerate(batches, 1):
            # An older iterator does not overwrite what set_epoch or a newer one has set.
            if self._position is position:
                self._position = position = start.after(done, workers)
            yield batch

    def get_state(self) -> dict[str, Any]:
        if self.shared:
            self.shared.check_counted()
        state = save_state(self._position, self.source.data, self.source.settings(self.order))
        if snapshot := self.source.snapshot:
            state["scaling"] = summarize_scaling(self.source.scaling)
            state |= {"snapshot": snapshot.number, "snapshot_id": snapshot.id}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Move to a saved state. Nothing changes if the state is refused."""
        saved = state if isinstance(state, Mapping) else {}
        source, window_rows = self._source_for(saved), saved.get("window_rows")
        window_rows = window_rows if type(window_rows) is int and window_rows > 0 else None
        order = source.order(self.world_size, window_rows)
        position = restore_position(state, source.data, source.settings(order), order.steps)
        require_same_scaling(state, source.scaling)
        self.source, self._order, self._saved_window = source, order, window_rows
        self.move_to(position)

    def _source_for(self, state: Mapping[str, Any]) -> BatchSource:
        """Return the source on the state's snapshot, unless only this one has its rows."""
        number, snapshot_id = state.get("snapshot"), state.get("snapshot_id")
        own = self.source.snapshot
        if not (self.reopen and own and number):
            return self.source
        if number == own.number and snapshot_id in (None, own.id):
            return self.source
        try:
            other = self._open(f"{number}@{snapshot_id}" if snapshot_id else number)
        except TileAssetsError:
            if state.get("digest") != self.source.data.digest:
                raise
            return self.source
        is_only_here = state.get("digest") == self.source.data.digest != other.data.digest
        return self.source if is_only_here else other

    def _open(self, snapshot: object) -> BatchSource:
        assert self.reopen
        return self.reopen(snapshot=snapshot, rank=self.rank, world_size=self.world_size)
