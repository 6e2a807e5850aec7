"""Where the next pass starts, in memory that a loader shares with its copies in workers.

The main process publishes a position. If it does not count the batches itself, worker 0 records
each pass, so that later workers and the main process go on to the next epoch.
"""

import ctypes
import os
import weakref
from dataclasses import astuple
from multiprocessing.reduction import ForkingPickler
from multiprocessing.sharedctypes import RawValue
from typing import Any

from tile_assets._src.loaders.callers import Worker, pass_in_worker
from tile_assets._src.loaders.position import Position

_NONE, _SLOTS = -1, 256


class _Memory(ctypes.Structure):
    _fields_ = (
        ("position", ctypes.c_int64 * 4),
        ("snapshot", ctypes.c_int64),
        ("window_rows", ctypes.c_int64),
        ("serial", ctypes.c_int64),  # Counts the published positions.
        ("next_epoch", ctypes.c_int64),  # Set once a pass has used the position.
        # The latest workers to start: the launch of worker 0, their number, and their first epoch.
        ("first_launch", ctypes.c_int64),
        ("workers", ctypes.c_int64),
        ("first_epoch", ctypes.c_int64),
        # For each persistent worker, the next epoch at the end of its last pass of the DataLoader.
        ("reached", ctypes.c_int64 * _SLOTS),
    )


class SharedStart:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.launches = 0
        """How many processes the owner has started. A worker's copy has the worker's own number."""
        self._memory = RawValue(_Memory)
        self._following: tuple[int, int] | None = None
        """In a worker, the serial of the position that it used, and its next epoch."""

    def __getstate__(self) -> dict[str, Any]:
        # The memory may be newer than the pickler that is at work, which would then copy it.
        return vars(self) | {"_memory": bytes(ForkingPickler.dumps(self._memory))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _memory=ForkingPickler.loads(state["_memory"]))

    def publish(self, position: Position, next_epoch: int | None) -> None:
        memory = self._memory
        memory.position[:] = astuple(position)
        memory.reached[:] = [_NONE] * _SLOTS
        memory.workers, memory.serial = 0, memory.serial + 1
        self.next_epoch = next_epoch

    @property
    def position(self) -> Position:
        return Position(*self._memory.position)

    @property
    def data(self) -> tuple[int | None, int | None]:
        """The snapshot and the window that the main process reads with."""
        return self._memory.snapshot or None, self._memory.window_rows or None

    @data.setter
    def data(self, values: tuple[int | None, int | None]) -> None:
        self._memory.snapshot, self._memory.window_rows = (each or 0 for each in values)

    @property
    def next_epoch(self) -> int | None:
        return None if self._memory.next_epoch == _NONE else int(self._memory.next_epoch)

    @next_epoch.setter
    def next_epoch(self, epoch: int | None) -> None:
        self._memory.next_epoch = _NONE if epoch is None else epoch

    @property
    def is_claimed(self) -> bool:
        """Whether workers have started a pass that the main process does not count."""
        return bool(self._memory.workers)

    def claim(self, worker: Worker) -> Position:
        """Return the start of a worker's next pass. All workers of one pass get the same."""
        # After an early break, prefetching may have taken only some workers into a further epoch.
        own, reached = self._own_start(worker), max(self._memory.reached)
        return Position(reached) if reached > own.epoch else own

    def _own_start(self, worker: Worker) -> Position:
        memory = self._memory
        if self._following and self._following[0] == memory.serial:
            return Position(self._following[1])
        # Worker 0 may be writing. It sets `next_epoch` last, and so that is read first.
        epoch = memory.next_epoch
        if worker.id == 0:
            memory.first_epoch, memory.first_launch = epoch, self.launches
            memory.workers = worker.total
        elif memory.workers and self.launches - memory.first_launch < memory.workers + worker.id:
            epoch = memory.first_epoch  # Worker 0 of the same launch has already begun.
        return self.position if epoch == _NONE else Position(epoch)

    def continue_with(self, worker: Worker, epoch: int) -> None:
        """Record the epoch that follows a worker's pass."""
        self._following = self._memory.serial, epoch
        if worker.id == 0:
            self.next_epoch = epoch
        if (current_pass := pass_in_worker()) is not None:
            at_end = weakref.finalize(current_pass, self._record_reached, worker, *self._following)
            at_end.atexit = False

    def _record_reached(self, worker: Worker, serial: int, epoch: int) -> None:
        memory, slot = self._memory, worker.id % _SLOTS
        if serial == memory.serial:
            memory.reached[slot] = max(memory.reached[slot], epoch)
