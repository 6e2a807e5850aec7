"""Which rows make up each step of each rank: a pure function of sizes, seed and epoch.

The row groups are put in a random order, and each rank takes an equal stretch of it. The stretch
is cut into pools of several row groups, which are decoded together. A pool is one window, the
rows that are in memory at once, or is divided among several. A window is shuffled into batches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tile_assets._src.loaders.ranges import Ranges
from tile_assets._src.loaders.units import Packs, Random, Rows, Step
from tile_assets._src.utils.numbers import Ints

# The row groups in a shuffled pool, when the budget has room for fewer than half as many.
_MIXED_ROW_GROUPS = 8
# A window of a larger pool is made of about this many runs of neighbouring rows.
_RUNS_A_WINDOW = 64


@dataclass(frozen=True, eq=False)
class Window:
    steps: range
    units: Ranges
    step_edges: Ints
    rows: Ranges
    """The rows to hold, in stored order."""


@dataclass(frozen=True, eq=False)
class Order:
    units: Rows | Packs
    world_size: int
    window_rows: int
    seed: int | None
    """None keeps the stored order."""

    @property
    def steps(self) -> int:
        return self.units.steps

    def pools(self, epoch: int, rank: int, steps: range) -> Iterator[list[Window]]:
        """Yield the windows that these steps need, pool by pool."""
        if not steps:
            return
        share = self._share(epoch, rank)
        edges = self.units.step_edges(share.total)
        for first, last in pairwise(self._pool_edges(share, edges)):
            if first < steps.stop and last > steps.start:
                pool = share.cut(edges[first], edges[last])
                random = self._random(1, epoch, rank, first)
                windows = self._windows(pool, edges[first : last + 1] - edges[first], first, random)
                yield [
                    window
                    for window in windows
                    if window.steps.start < steps.stop and window.steps.stop > steps.start
                ]

    def iter_batches(self, epoch: int, rank: int, window: Window, steps: range) -> Iterator[Step]:
        """Yield the window's batches that are among these steps."""
        random = self._random(2, epoch, rank, window.steps.start)
        batches = self.units.iter_batches(window.units, window.step_edges, random)
        return (step for number, step in zip(window.steps, batches, strict=True) if number in steps)

    def _random(self, *key: int) -> Random | None:
        if self.seed is None:
            return None
        # NumPy freezes RandomState's algorithms and not Generator's, and orders must last.
        return Random(np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=key)))

    def _share(self, epoch: int, rank: int) -> Ranges:
        blocks, count = self.units.blocks, self.units.count
        if random := self._random(0, epoch):
            blocks = blocks.pick(random.permutation(len(blocks.starts)))
            rank = int(random.permutation(self.world_size)[rank])
        size, larger = divmod(count, self.world_size)
        start = rank * size + min(rank, larger)
        return blocks.cut(start, start + size + (rank < larger))

    def _pool_edges(self, share: Ranges, step_edges: Ints) -> list[int]:
        """Return the pools' boundaries.

        Each is just past a row group's end, so little is decoded twice.
        """
        rows = self.units.row_edges(share, step_edges)
        ends = np.searchsorted(step_edges, np.cumsum(share.sizes))
        end_rows = rows[ends]
        mixed = math.ceil(_MIXED_ROW_GROUPS / self.units.row_groups_a_block)
        fewest = 1 if self.seed is None else mixed
        edges = [0]
        while edges[-1] < self.steps:
            done = int(np.searchsorted(ends, edges[-1], "right"))
            fitting = int(np.searchsorted(end_rows, rows[edges[-1]] + self.window_rows, "right"))
            # The last pool needs enough row groups too, so this one may give some up.
            # Half as many in a single window are better than decoding all of them twice.
            taken = fitting if 2 * (fitting - done) >= fewest else done + fewest
            if len(ends) - fewest < taken < len(ends):
                taken = len(ends) - fewest if len(ends) - done >= 2 * fewest else len(ends)
            edges.append(int(ends[min(taken, len(ends)) - 1]))
        return edges

    def _windows(
        self, pool: Ranges, step_edges: Ints, first_step: int, random: Random | None
    ) -> Iterator[Window]:
        total = int(self.units.row_edges(pool, step_edges)[-1])
        count = -(-total // self.window_rows)
        if random and count > 1:
            pool = pool.chopped(max(1, pool.total // (count * _RUNS_A_WINDOW)))
            pool = pool.pick(random.permutation(len(pool.starts)))
        rows = self.units.row_edges(pool, step_edges)
        first, steps = 0, len(step_edges) - 1
        while first < steps:
            # Windows are about equal, since a small last one would mix little.
            left = int(rows[-1] - rows[first])
            even = np.searchsorted(rows, rows[first] + left // -(-left // self.window_rows))
            fitting = np.searchsorted(rows, rows[first] + self.window_rows, "right") - 1
            last = max(first + 1, int(min(even, fitting)))
            units = pool.cut(step_edges[first], step_edges[last])
            edges = step_edges[first : last + 1] - step_edges[first]
            numbers = range(first_step + first, first_step + last)
            yield Window(numbers, units, edges, self.units.rows(units))
            first = last
