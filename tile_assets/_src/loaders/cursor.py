"""The one place that decides the shard, order and position of every loader and adapter."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.agreement import Proposal
from tile_assets._src.loaders.callers import (
    Worker,
    dataloader_worker,
    is_called_from,
    is_in_worker,
    splits_new_loader,
)
from tile_assets._src.loaders.epochs import Epochs
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.position import (
    Position,
    require_same_scaling,
    restore_position,
    save_state,
    summarize_scaling,
)
from tile_assets._src.loaders.ranks import ACCELERATE, Ranks
from tile_assets._src.loaders.source import Batch, BatchSource
from tile_assets._src.migrations.loader_states import with_later_settings


@dataclass
class _Pass:
    """How far a pass has come. In a worker, only that worker's batches count."""

    start: Position
    workers: int = 1
    done: int = 0
    has_begun: bool = False
    is_finished: bool = False
    read_ahead: int = 0
    """How many batches a framework holds that the user has yet to get."""


class Cursor:
    def __init__(self, source: BatchSource, ranks: Ranks) -> None:
        self.source, self.ranks, self.epochs = source, ranks, Epochs()
        self._reopen: Callable[..., BatchSource] | None = None
        self._proposal: Proposal | None = None
        self._order = source.order(self.world_size)
        self._saved_window: int | None = None
        self._pass, self._pass_moves = _Pass(Position()), 0
        self._worker_pass: _Pass | None = None
        self._splits = splits_new_loader()
        _CURSORS.add(self)

    # The shard and the order

    @property
    def rank(self) -> int:
        return self.ranks.current()[0]

    @property
    def world_size(self) -> int:
        return self.ranks.current()[1]

    @property
    def order(self) -> Order:
        """The order for the current world size, which a trainer may change later."""
        self._agree_on_snapshot()
        if self._order.world_size != (world_size := self.world_size):
            if self.epochs.start.step or self.epochs.start.taken:
                raise TileAssetsError(
                    f"The state was loaded before the process group of {world_size} was made, so "
                    "it is for another number of ranks. Load it afterwards."
                )
            self._read_from(self.source, None)
        return self._order

    @property
    def snapshot(self) -> int | None:
        self._agree_on_snapshot()
        return self._snapshot_number

    @property
    def current_source(self) -> BatchSource:
        self._agree_on_snapshot()
        return self.source

    @property
    def _snapshot_number(self) -> int | None:
        return self.source.snapshot.number if self.source.snapshot else None

    def allow_other_snapshots(
        self, reopen: Callable[..., BatchSource], propose: Callable[[], Proposal]
    ) -> None:
        """Let a state or another rank decide the snapshot, since the user has chosen none."""
        self._reopen = reopen
        if not (self.ranks.reads_alone or is_in_worker()):
            self._proposal = propose()
            self._agree_on_snapshot()

    def _agree_on_snapshot(self) -> None:
        """Move to the snapshot of the first rank that made this loader, once there is a group."""
        reference = self._proposal.agree() if self._proposal and not is_in_worker() else None
        if not (self._proposal and reference):
            return
        if reference != self._proposal.reference:
            try:
                self._read_from(self._open(reference), None)
            except TileAssetsError as error:
                raise TileAssetsError(
                    f"Another rank reads other tables, as snapshot {reference.partition('@')[0]}, "
                    f"and rank {self.rank} cannot open those. Give all ranks the same output."
                ) from error
        self._proposal = None

    def _open(self, snapshot: object) -> BatchSource:
        assert self._reopen
        return self._reopen(snapshot=snapshot, rank=self.rank, world_size=self.world_size)

    def _read_from(self, source: BatchSource, window_rows: int | None) -> None:
        self._order = source.order(self.world_size, window_rows)
        self.source, self._saved_window = source, window_rows
        if shared := self.epochs.own_shared:
            shared.data = self._snapshot_number, window_rows

    # Passes

    def set_epoch(self, epoch: int) -> None:
        self.epochs.choose(epoch)
        if self._worker_pass and self._worker_pass.start.epoch != epoch:
            self._worker_pass = None

    def follow_count(self, count: int) -> None:
        """Take a framework's count of passes. An unshuffled loader keeps its epoch."""
        start = self.epochs.start
        if self._order.seed is not None:
            self.epochs.follow_count(count)
        elif count and start.step + start.taken >= self._order.steps:
            self.epochs.load(Position(start.epoch), None)

    def iterate(self, *, is_counted: bool = False, must_split: bool = False) -> Iterator[Batch]:
        """Return one pass, or in a worker its part of one.

        `is_counted` tells a worker that the main process counts the batches. `must_split` divides
        them among workers whatever the user's dataset does.
        """
        self.ranks.refuse_second_sharding()
        if worker := dataloader_worker(must_split or self._splits):
            return self._iterate_in_worker(worker, is_counted)
        order, start = self.order, self.epochs.begin_pass()
        steps = start.remaining(order.steps)
        return self.count(self.source.read(order, start.epoch, self.rank, steps), 1)

    def count(self, batches: Iterable[Batch], workers: int) -> Iterator[Batch]:
        """Yield the batches of the pass that has just begun, and move the position with each."""
        self._pass = _Pass(self.epochs.pinned, workers, read_ahead=is_called_from(ACCELERATE))
        self._pass_moves = self.epochs.moves
        return self._count(batches, self._pass, self._pass_moves)

    def _count(self, batches: Iterable[Batch], own: _Pass, moves: int) -> Iterator[Batch]:
        def advance(counts: bool) -> None:
            # An older pass does not overwrite what set_epoch or a newer pass has set.
            if self.epochs.moves == moves:
                self.epochs.mark_used()
                if counts:
                    self.epochs.next_epoch = self._epoch_after(own.start)

        # A look at the first batch does not count as a pass, since perhaps one rank alone takes it.
        counts_at = min(2, self._order.steps - own.start.step - own.start.taken)
        for batch in batches:
            own.done += 1
            if own.done <= counts_at:
                advance(own.done == counts_at)
            yield batch
        own.is_finished = True
        advance(True)

    def _epoch_after(self, position: Position) -> int:
        is_shuffled = self._order.seed is not None or self.source.shuffles_within_batches
        return position.epoch + is_shuffled

    # Workers

    def prepare_for_new_process(self) -> None:
        """Prepare for a fork or a spawn, which may be that of a worker."""
        if not is_in_worker():
            shared = self.epochs.share()
            shared.launches += 1
            shared.data = self._snapshot_number, self._saved_window
            self.ranks.current()
            self._agree_on_snapshot()

    def _next_worker_pass(self, worker: Worker, is_counted: bool = False) -> _Pass:
        shared = self.epochs.shared
        # Without shared memory, the loader was made in this worker.
        if not shared or self.epochs.is_chosen_here:
            return _Pass(self.epochs.start)
        snapshot, window_rows = shared.data
        if self._reopen and snapshot != self._snapshot_number:
            self._read_from(self._open(snapshot), window_rows)
        elif window_rows != self._saved_window:
            self._read_from(self.source, window_rows)
        return _Pass(shared.position if is_counted else shared.claim(worker))

    def _iterate_in_worker(self, worker: Worker, is_counted: bool) -> Iterator[Batch]:
        own = self._worker_pass
        if not own or own.has_begun:
            own = self._worker_pass = self._next_worker_pass(worker, is_counted)
        own.has_begun = True
        self.epochs.mark_used()
        self.epochs.next_epoch = following = self._epoch_after(own.start)
        if self.epochs.shared and not is_counted:
            self.epochs.shared.continue_with(worker, following)
        return self._read_in_worker(own, worker)

    def _read_in_worker(self, own: _Pass, worker: Worker) -> Iterator[Batch]:
        # A generator, because an error in `__iter__` itself kills a persistent worker.
        steps = own.start.remaining(self.order.steps, *worker.share)[own.done :]
        for batch in self.source.read(self.order, own.start.epoch, self.rank, steps):
            own.done += 1
            yield batch

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():
            self.prepare_for_new_process()
            return vars(self)
        return vars(self) | {"epochs": self.epochs.detached(), "_pass": replace(self._pass)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _CURSORS.add(self)

    # States

    def get_state(self, *, with_read_ahead: bool = False) -> dict[str, Any]:
        """Return the position after the last batch that the user has, or that was read at all."""
        position, extra = self._progress(with_read_ahead)
        order = self.order
        state = save_state(position, self.source.data, self.source.settings(order)) | extra
        if snapshot := self.source.snapshot:
            state["scaling"] = summarize_scaling(self.source.scaling)
            state |= {"snapshot": snapshot.number, "snapshot_id": snapshot.id}
        return state

    def _progress(self, with_read_ahead: bool) -> tuple[Position, dict[str, Any]]:
        if worker := dataloader_worker():
            own = self._worker_pass = self._worker_pass or self._next_worker_pass(worker)
            return own.start, {"worker": [worker.id, worker.total, own.done]}
        shared, own = self.epochs.own_shared, self._pass
        if shared and shared.is_claimed:
            raise TileAssetsError(
                "The workers of a plain DataLoader are reading these batches, so it is unknown "
                "how many have been used. Use tile_assets.torch.BatchLoader, or take the state "
                "from a StatefulDataLoader, such as Accelerate's with use_stateful_dataloader."
            )
        if self._pass_moves != self.epochs.moves:
            return self.epochs.pinned, {}
        done = own.done if with_read_ahead or own.is_finished else own.done - own.read_ahead
        position = own.start.after(done, own.workers) if done > 0 else own.start
        return position, {"finished": True} if own.is_finished else {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Move to a saved state. Nothing changes if the state is refused."""
        saved = state if isinstance(state, Mapping) else {}
        source, window_rows = self._source_for(saved), saved.get("window_rows")
        window_rows = window_rows if type(window_rows) is int and window_rows > 0 else None
        order = source.order(self.world_size, window_rows)
        position = restore_position(
            with_later_settings(saved), source.data, source.settings(order), order.steps
        )
        require_same_scaling(state, source.scaling)
        if "worker" in state:
            self._worker_pass = _Pass(position, done=_done_by_this_worker(*state["worker"]))
        self._read_from(source, window_rows)
        is_finished = bool(state.get("finished"))
        self.epochs.load(position, self._epoch_after(position) if is_finished else None)
        self._pass, self._pass_moves = _Pass(position, is_finished=is_finished), self.epochs.moves
        self._proposal = None

    def _source_for(self, state: Mapping[str, Any]) -> BatchSource:
        """Return the source on the state's snapshot, unless only this one has its rows."""
        number, snapshot_id = state.get("snapshot"), state.get("snapshot_id")
        own = self.source.snapshot
        if not (self._reopen and own and number):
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


def _done_by_this_worker(worker_id: int, workers: int, done: int) -> int:
    worker = dataloader_worker()
    if not worker or (worker.id, worker.total) != (worker_id, workers):
        raise TileAssetsError(
            f"This state is of one worker among {workers}. Give the whole state to the "
            f"StatefulDataLoader that saved it, with num_workers={workers}."
        )
    return done


def _before_fork() -> None:
    for cursor in list(_CURSORS):
        with suppress(TileAssetsError):  # The main process raises it when it uses the loader.
            cursor.prepare_for_new_process()


# A user's own dataset never calls a loader before its workers are forked.
_CURSORS: WeakSet[Cursor] = WeakSet()
os.register_at_fork(before=_before_fork)
