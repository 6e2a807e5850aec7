"""What a loader reads. A source never changes, and knows nothing of ranks or positions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.position import Data
from tile_assets._src.utils.numbers import Array

Batch = dict[str, Array]


class SnapshotId(NamedTuple):
    number: int
    id: str


class BatchSource(ABC):
    data: Data
    snapshot: SnapshotId | None = None
    """None for Parquet data that was given by path."""
    scaling: dict[str, Any] | None = None
    is_remote = False
    shuffles_within_batches = False
    """If so, each pass is a new epoch even where the batches keep their order."""

    @abstractmethod
    def order(self, world_size: int, window_rows: int | None = None) -> Order:
        """Return the order of its epochs, with a saved state's `window_rows` if they fit."""

    @abstractmethod
    def settings(self, order: Order) -> dict[str, Any]:
        """Return all that the order depends on, except the rank, so that one state serves all."""

    @abstractmethod
    def read(self, order: Order, epoch: int, rank: int, steps: range) -> Iterator[Batch]: ...
