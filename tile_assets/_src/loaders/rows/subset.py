"""A subset of a table's rows, which are numbered as if the others did not exist."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tile_assets._src.loaders.order import Window
from tile_assets._src.loaders.ranges import Ranges
from tile_assets._src.loaders.source import SnapshotId
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.utils.numbers import Ints, offsets


@dataclass(frozen=True)
class PartOfFile(StoredFile):
    rows: tuple[tuple[int, int], ...] = ()
    """The start and the stop of each stretch that is wanted, ascending."""


class TableFiles(list[StoredFile]):
    """A built table's files, with what `Batches.from_table` knows about them."""

    snapshot: SnapshotId | None = None
    scaling: dict[str, Any] | None = None
    features = frozenset[str]()
    """Those of `training`, which the manual says become float32 side by side."""
    per_graph = frozenset[str]()
    """The columns that have one value in each run of a file's rows that share a `file_id`."""


@dataclass(frozen=True, eq=False)
class Subset:
    rows: Ranges

    def edges(self, stored: Ints) -> Ints:
        """Convert boundaries between stored rows into boundaries between the chosen rows."""
        if not len(self.rows.starts):
            return np.zeros(1, np.int64)
        last = np.maximum(np.searchsorted(self.rows.starts, stored, "right") - 1, 0)
        within = np.clip(stored - self.rows.starts[last], 0, self.rows.sizes[last])
        return np.unique(offsets(self.rows.sizes)[last] + within)

    def stored(self, window: Window) -> Window:
        cuts = list(map(self.rows.cut, window.rows.starts, window.rows.stops))
        starts, stops = (
            np.concatenate(ends) for ends in zip(*((c.starts, c.stops) for c in cuts), strict=True)
        )
        return replace(window, rows=Ranges(starts, stops))
