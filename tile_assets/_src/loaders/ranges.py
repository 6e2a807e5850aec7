"""A long sequence of numbers, held as a few ranges."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.utils.numbers import Ints, offsets


@dataclass(frozen=True, eq=False)
class Ranges:
    starts: Ints
    stops: Ints

    @classmethod
    def between(cls, edges: Ints) -> "Ranges":
        return cls(edges[:-1], edges[1:])

    @property
    def sizes(self) -> Ints:
        return self.stops - self.starts

    @property
    def total(self) -> int:
        return int(self.sizes.sum())

    def pick(self, which: Ints | NDArray[np.bool_]) -> "Ranges":
        return Ranges(self.starts[which], self.stops[which])

    def cut(self, first: int, last: int) -> "Ranges":
        """Return the numbers at the positions from `first` up to `last`."""
        before, sizes = offsets(self.sizes)[:-1], self.sizes
        starts = self.starts + np.clip(first - before, 0, sizes)
        stops = self.starts + np.clip(last - before, 0, sizes)
        return Ranges(starts, stops).pick(stops > starts)

    def chopped(self, size: int) -> "Ranges":
        """Return the same sequence, in ranges of at most `size`."""
        counts = -(-self.sizes // size)
        nth = Ranges(np.zeros_like(counts), counts).numbers()
        starts = np.repeat(self.starts, counts) + nth * size
        return Ranges(starts, np.minimum(starts + size, np.repeat(self.stops, counts)))

    def split_at(self, edges: Ints) -> "Ranges":
        """Return the same ascending numbers, in ranges that cross none of these ascending edges."""
        starts, stops = np.union1d(self.starts, edges), np.union1d(self.stops, edges)
        is_inside = np.searchsorted(self.starts, starts, "right") > np.searchsorted(
            self.stops, starts, "right"
        )
        starts = starts[is_inside]
        return Ranges(starts, stops[np.searchsorted(stops, starts, "right")])

    def merged(self) -> "Ranges":
        """Return the same numbers in ascending order, in as few ranges as possible."""
        starts, stops = np.sort(self.starts), np.sort(self.stops)
        gap = starts[1:] != stops[:-1]
        return Ranges(starts[np.r_[True, gap]], stops[np.r_[gap, True]])

    def numbers(self) -> Ints:
        shifts = self.starts - offsets(self.sizes)[:-1]
        return np.repeat(shifts, self.sizes) + np.arange(self.total)
