"""Where each pass of a loader begins: as the user, a state or a framework says, or else next."""

import copy
import os

from tile_assets._src.loaders.position import Position
from tile_assets._src.loaders.shared_start import SharedStart


class Epochs:
    def __init__(self) -> None:
        self.pinned = Position()
        """Where the latest pass began, or where the first one will."""
        self.moves = 0
        """Counts the changes of `pinned`, so that an older pass can tell."""
        self.shared: SharedStart | None = None
        self._next_epoch: int | None = None
        self._chosen_in: int | None = None
        """The process in which the user has chosen the next pass, until a pass uses that choice."""
        self._is_loaded = False
        self._last_count: int | None = None
        self._user_is_counting = False

    @property
    def own_shared(self) -> SharedStart | None:
        """The shared memory, if this process is the one that publishes in it."""
        return self.shared if self.shared and self.shared.owner == os.getpid() else None

    @property
    def next_epoch(self) -> int | None:
        """Set once the latest pass counts. Until then, the next pass begins where that one did."""
        return self.own_shared.next_epoch if self.own_shared else self._next_epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int | None) -> None:
        self._next_epoch = epoch
        if self.own_shared:
            self.own_shared.next_epoch = epoch

    @property
    def start(self) -> Position:
        """Where the next pass begins."""
        return self.pinned if self.next_epoch is None else Position(self.next_epoch)

    @property
    def is_chosen_here(self) -> bool:
        return self._chosen_in == os.getpid()

    @property
    def _is_waiting(self) -> bool:
        """Whether the user has chosen the next pass, and no pass has used that choice."""
        return self._chosen_in is not None and not (self.own_shared and self.own_shared.is_claimed)

    def load(self, position: Position, next_epoch: int | None) -> None:
        self._pin(position, next_epoch)
        self._chosen_in, self._is_loaded = os.getpid(), True

    def choose(self, epoch: int) -> None:
        """Pin the next pass. A loop that counts from 0 continues a state that was just loaded."""
        has_state = self._is_waiting and self._is_loaded
        is_restart = has_state and epoch == 0 < self.start.epoch
        goes_on = self._user_is_counting and epoch - 1 == self._last_count
        self._user_is_counting = is_restart or goes_on
        if self._user_is_counting:
            self.follow_count(epoch)
            return
        self._is_loaded = has_state and epoch == self.pinned.epoch
        self._pin(self.pinned if self._is_loaded else Position(epoch))
        self._chosen_in = os.getpid()

    def follow_count(self, count: int) -> None:
        """Take a framework's count of passes, which may start at 0 again after a restart."""
        last, self._last_count, start = self._last_count, count, self.start
        if count == last or (self._is_waiting and count <= start.epoch):
            return
        epoch = max(self.pinned.epoch + 1, start.epoch) if count - 1 == last else count
        if Position(epoch) != start:
            self._pin(Position(epoch))
        self.mark_used()

    def begin_pass(self) -> Position:
        if not self._is_waiting:
            self.mark_used()
        self._pin(self.start)
        return self.pinned

    def mark_used(self) -> None:
        self._chosen_in = None

    def share(self) -> SharedStart:
        """Return the shared memory. Ranks that one parent has started each get their own."""
        if not (self.shared and self.own_shared):
            self.shared = SharedStart()
            self.shared.publish(self.pinned, self._next_epoch)
        return self.shared

    def detached(self) -> "Epochs":
        """Return a copy that shares nothing."""
        other = copy.copy(self)
        other.shared, other._next_epoch = None, self.next_epoch
        return other

    def _pin(self, position: Position, next_epoch: int | None = None) -> None:
        self.pinned, self._next_epoch = position, next_epoch
        self.moves += 1
        if self.own_shared:
            self.own_shared.publish(position, next_epoch)
