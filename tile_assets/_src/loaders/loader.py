"""What row and graph batches share: ranks, epochs, and resuming on the right snapshot."""

from __future__ import annotations  # So that `help` shows them as they are written.

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders import position as positions
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.position import Position
from tile_assets._src.loaders.ranks import Ranks
from tile_assets._src.loaders.rows.collate import Batch
from tile_assets._src.utils.arguments import check_int


class Loader(ABC):
    _catalog: positions.Data

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._ranks = Ranks(rank, world_size)
        self._plans: dict[int, Order] = {}
        self._position = self._start = Position()
        self._shared: positions.SharedPosition | None = None
        self._scaling: dict[str, Any] | None = None
        self._snapshot: int | None = None
        self._snapshot_id: str | None = None
        self._counts_graphs_once = False
        """Whether windows are sized for that. A state that lacks it keeps its smaller ones."""
        self._is_remote = False
        """Whether it may have to ask a bucket."""
        self._reopen: Callable[..., Any] | None = None
        """Makes these batches again on another snapshot, unless the user has chosen one."""

    @abstractmethod
    def _make_plan(self, world_size: int) -> Order: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """All that the order depends on. The rank is left out, so that one state serves all."""

    @abstractmethod
    def _read(self, epoch: int, steps: range) -> Iterator[Batch]: ...

    @property
    def snapshot(self) -> int | None:
        """The number of the snapshot that is read. None for Parquet data that was given by path."""
        return self._snapshot

    @property
    def scaling(self) -> dict[str, Any] | None:
        """What `scale` and `drop_constant` came to. Fit for JSON, and for another's `scale`."""
        return copy.deepcopy(self._scaling)

    @property
    def rank(self) -> int:
        """This process's number: as given, or PyTorch's, or the launcher's."""
        return self._ranks.current()[0]

    @property
    def world_size(self) -> int:
        """How many processes share the data."""
        return self._ranks.current()[1]

    @property
    def _plan(self) -> Order:
        if (world_size := self.world_size) not in self._plans:
            if self._start.step or self._start.taken:
                raise TileAssetsError(
                    f"The state was loaded before the process group of {world_size} was made, so "
                    "it is for another number of ranks. Load it afterwards."
                )
            self._plans = {world_size: self._make_plan(world_size)}
        return self._plans[world_size]

    def __len__(self) -> int:
        """The steps in a whole epoch, the same for every rank and epoch."""
        return self._plan.steps

    def __iter__(self) -> Iterator[Batch]:
        """The epoch from its start, or once from where `load_state_dict` left it."""
        start = self._position = self._start
        return self._counted(start, self._read(start.epoch, start.remaining(len(self))), 1)

    def __getitem__(self, _: object) -> NoReturn:
        raise TileAssetsError(
            "Batches cannot be indexed, only iterated. For PyTorch, use "
            "tile_assets.torch.BatchLoader(batches) in place of DataLoader(batches)."
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. A state that was just loaded for this epoch stays in force."""
        epoch = check_int("epoch", epoch, 0)
        self._move(self._start if epoch == self._start.epoch else Position(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Where the epoch stands after the last batch handed out. Small, and fit for JSON."""
        if self._shared:
            self._shared.check_counted()
        state = positions.save(self._position, self._catalog, self._settings())
        state |= {"graphs_once": True} if self._counts_graphs_once else {}
        return (
            state | {"snapshot": self._snapshot, "snapshot_id": self._snapshot_id}
            if self._snapshot
            else state
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a state, saved by any rank.

        Batches of the tables move to the state's snapshot, unless they were given one.
        """
        saved = state.get("snapshot") if isinstance(state, Mapping) else None
        if saved and state.get("snapshot_id"):
            saved = f"{saved}@{state['snapshot_id']}"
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
        other = other._sized_for(isinstance(state, Mapping) and "graphs_once" in state)
        position = positions.restore(state, other._catalog, other._settings(), len(other))
        self._become(other)
        self._move(position)

    def _on_snapshot(self, number: object) -> Self:
        own_names = None, self._snapshot, f"{self._snapshot}@{self._snapshot_id}"
        if not self._reopen or number in own_names:
            return self
        other: Self = self._reopen(snapshot=number, rank=self.rank, world_size=self.world_size)
        return other

    def _sized_for(self, graphs_once: bool) -> Self:
        if graphs_once == self._counts_graphs_once:
            return self
        other = copy.copy(self)
        other._counts_graphs_once = graphs_once
        other._plans = {self.world_size: other._make_plan(self.world_size)}
        return other

    def _become(self, other: Self) -> None:
        kept = {"_shared": self._shared, "_reopen": self._reopen, "_ranks": self._ranks}
        vars(self).update(vars(other) | kept)

    def _move(self, position: Position) -> None:
        self._position = self._start = position
        if self._shared:
            self._shared.publish(position, self._snapshot, self._counts_graphs_once)

    def _counted(self, start: Position, batches: Iterable[Batch], workers: int) -> Iterator[Batch]:
        if self._start is start:
            self._position, self._start = start, Position(start.epoch)
        position = self._position if self._position is start else None
        for done, batch in enumerate(batches, 1):
            # An older iterator does not overwrite what set_epoch or a newer one has set.
            if self._position is position:
                self._position = position = start.after(done, workers)
            yield batch
