"""The public methods that row and graph batches share."""

from __future__ import annotations  # So that `help` shows the types as they are written.

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.cursor import Cursor
from tile_assets._src.loaders.source import Batch, BatchSource
from tile_assets._src.utils.arguments import check_int


class Loader:
    _cursor: Cursor

    @property
    def snapshot(self) -> int | None:
        """The number of the snapshot that is read. None for Parquet data that was given by path."""
        return self._cursor.snapshot

    @property
    def scaling(self) -> dict[str, Any] | None:
        """The result of `scale` and `drop_constant`, for JSON or for another loader's `scale`."""
        return copy.deepcopy(self._cursor.current_source.scaling)

    @property
    def rank(self) -> int:
        """This process's number: as given, or the process group's, or the launcher's."""
        return self._cursor.rank

    @property
    def world_size(self) -> int:
        """How many processes share the data."""
        return self._cursor.world_size

    def __len__(self) -> int:
        """The steps in a whole epoch, the same for every rank and epoch."""
        return self._cursor.order.steps

    def __iter__(self) -> Iterator[Batch]:
        """Make one pass. With `shuffle`, each pass is a new epoch.

        In a worker of a `DataLoader`, it yields that worker's part of the pass.
        """
        return self._cursor.iterate()

    def __copy__(self) -> Loader:
        """Return a loader of the same data with a position of its own."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _cursor=copy.copy(self._cursor))
        return other

    def __getitem__(self, _: object) -> NoReturn:
        raise TileAssetsError(
            "Batches cannot be indexed, only iterated. For PyTorch, use "
            "tile_assets.torch.BatchLoader(batches) in place of DataLoader(batches)."
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch.

        A state that was just loaded stays in force if `epoch` is that state's epoch, or 0.
        """
        self._cursor.set_epoch(check_int("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded. It is small, plain JSON."""
        return self._cursor.get_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration resume from a state, which any rank may have saved.

        Batches of the tables move to the state's snapshot, unless they were given one.
        """
        self._cursor.set_state(state)


def cursor_of(loader: Loader) -> Cursor:
    """Return a loader's cursor, for adapters that read it in other processes."""
    return loader._cursor


def open_source(make: Callable[..., Loader], **arguments: Any) -> BatchSource:
    """Make a loader, for its source alone."""
    return cursor_of(make(**arguments)).source
