"""The units that an order shuffles: single rows, or packs of whole groups that fit a batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from tile_assets._src.errors import TileAssetsError, plural
from tile_assets._src.loaders.packing import pack_in_order, pack_tightly, split_up
from tile_assets._src.loaders.ranges import Ranges
from tile_assets._src.utils.numbers import Ints, offsets

Random = np.random.RandomState

# A row group that has room for fewer batches is not worth a short batch at its end.
_BATCHES_A_BREAK = 4
_MOST_ROW_GROUPS_A_BLOCK = 3


@dataclass(frozen=True, eq=False)
class Step:
    positions: Ints
    """The batch's rows, as positions among the rows of its window."""
    group_sizes: Ints | None = None
    groups: Ints | None = None
    """Their numbers among all groups."""


class Rows:
    """`blocks` are the stretches of units that are shuffled whole: here, the row groups."""

    row_groups_a_block = 1.0

    def __init__(self, row_groups: Ints, batch_size: int, world_size: int, drop_last: bool) -> None:
        self.count = int(row_groups[-1])
        self.blocks = Ranges.between(row_groups)
        self._batch_size = batch_size
        full, rest = divmod(self.count, batch_size * world_size)
        self.steps = full + (rest > 0 and not drop_last)
        rows, ranks = plural(self.count, "row"), plural(world_size, "rank")
        if self.count and not self.steps:
            raise TileAssetsError(
                f"With drop_last, {rows} cannot give {ranks} a full batch of {batch_size:,}. "
                "Lower batch_size, or turn drop_last off."
            )
        if self.steps * world_size > self.count:
            way_out = "fewer ranks" if self.count < world_size else "a larger batch_size, drop_last"
            raise TileAssetsError(
                f"Equal steps are impossible: {rows} in batches of {batch_size:,} would leave "
                f"some of {ranks} with an empty batch. Use {way_out}, or more data."
            )

    def step_edges(self, share: int) -> Ints:
        """Return where each step starts among a rank's units.

        The last step includes dropped units.
        """
        steps = np.arange(self.steps)
        return np.append(np.minimum(steps * self._batch_size, share - self.steps + steps), share)

    def row_edges(self, units: Ranges, step_edges: Ints) -> Ints:
        return step_edges

    def rows(self, units: Ranges) -> Ranges:
        return units.merged()

    def iter_batches(
        self, units: Ranges, step_edges: Ints, random: Random | None
    ) -> Iterator[Step]:
        order = random.permutation(units.total) if random else np.arange(units.total)
        for start, stop in pairwise(step_edges):
            yield Step(order[start : min(stop, start + self._batch_size)])


class Packs:
    """The packs are made once, so every epoch has the same number of steps."""

    def __init__(
        self,
        row_groups: Ints | None,
        batch_size: int,
        world_size: int,
        groups: Ints,
        drop_last: bool = False,
    ) -> None:
        """Without `row_groups`, any group is as quick to read as the next one.

        With `drop_last`, a rank that has one pack more than another leaves one out.
        """
        self._groups = Ranges.between(groups)
        self._batch_size = batch_size
        sizes = self._groups.sizes.tolist()
        most = len(sizes) // world_size * world_size
        breaks = () if row_groups is None else _breaks(row_groups, groups, batch_size)
        packs = pack_in_order(sizes, batch_size, breaks)
        drops = drop_last and len(packs) >= world_size
        if len(packs) > most and not drops:
            by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
            tries = (pack_tightly(sizes, batch_size, order) for order in (by_size, by_size[::-1]))
            fewest = min(tries, key=len)
            packs = sorted(sorted(pack) for pack in fewest)
        if len(packs) > most and not drops:
            raise TileAssetsError(
                f"Equal steps are impossible: {plural(len(sizes), 'group')}, whole and in batches "
                f"of {batch_size:,} rows, cannot give {plural(world_size, 'rank')} the same number "
                f"of batches. Use fewer ranks{', or a larger batch_size' if most else ''}."
            )
        self.steps = len(packs) // world_size if drops else -(-len(packs) // world_size)
        self.count = max(self.steps * world_size, len(packs))
        packs = split_up(packs, self.count)
        self._members = np.fromiter(chain.from_iterable(packs), np.int64, len(sizes))
        member_edges = offsets(np.array([len(pack) for pack in packs], np.int64))
        self._packs = Ranges.between(member_edges)
        self._pack_rows = np.diff(offsets(self._groups.sizes[self._members])[member_edges])
        if row_groups is None:
            self.blocks, self.row_groups_a_block = Ranges.between(np.arange(self.count + 1)), 1.0
            return
        first_rows = self._groups.starts[self._members[self._packs.starts]]
        self.blocks = _blocks(row_groups, np.maximum.accumulate(first_rows))
        joined = (len(row_groups) - 1) / max(1, len(self.blocks.starts))
        self.row_groups_a_block = min(max(1, joined), _MOST_ROW_GROUPS_A_BLOCK)

    def step_edges(self, share: int) -> Ints:
        return np.append(np.arange(self.steps), share)

    def row_edges(self, units: Ranges, step_edges: Ints) -> Ints:
        return offsets(self._pack_rows[units.numbers()])[step_edges]

    def rows(self, units: Ranges) -> Ranges:
        return self._groups.pick(self._members_of(units)).merged()

    def iter_batches(
        self, units: Ranges, step_edges: Ints, random: Random | None
    ) -> Iterator[Step]:
        members = self._members_of(units)
        stored = np.sort(members)
        groups = Ranges.between(offsets(self._groups.pick(stored).sizes))
        cuts = np.cumsum(self._packs.pick(units.numbers()).sizes)[:-1]
        batches = [pack.tolist() for pack in np.split(np.searchsorted(stored, members), cuts)]
        if random:
            batches = self._repacked(groups.sizes, len(batches), random) or batches
            random.shuffle(batches)
        for batch in batches[: len(step_edges) - 1]:
            chosen = groups.pick(np.array(batch))
            yield Step(chosen.numbers(), chosen.sizes, stored[batch])

    def _members_of(self, units: Ranges) -> Ints:
        return self._members[self._packs.pick(units.numbers()).numbers()]

    def _repacked(self, sizes: Ints, count: int, random: Random) -> list[list[int]] | None:
        """Repack the groups in a new order, if that needs no more batches than before."""
        shuffled = random.permutation(len(sizes))
        largest_first = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
        for order in (shuffled, largest_first):
            batches = pack_tightly(sizes.tolist(), self._batch_size, order.tolist())
            if len(batches) <= count:
                return split_up(batches, count)
        return None


def _breaks(row_groups: Ints, groups: Ints, batch_size: int) -> set[int]:
    """Return the groups that start a row group, which should also start a pack."""
    rows, _, numbers = np.intersect1d(row_groups, groups, assume_unique=True, return_indices=True)
    breaks, last = set(), 0
    for row, number in zip(rows.tolist(), numbers.tolist(), strict=True):
        if row - last >= _BATCHES_A_BREAK * batch_size:
            breaks.add(number)
            last = row
    return breaks


def _blocks(row_groups: Ints, first_rows: Ints) -> Ranges:
    """Group the row groups that a pack spans, since reading the pack decodes all of them."""
    packs = np.searchsorted(first_rows, row_groups).tolist()
    clean = np.isin(row_groups, first_rows)
    edges, last = {0, len(first_rows)}, 0
    for index, pack in enumerate(packs):
        if clean[index] or index - last == _MOST_ROW_GROUPS_A_BLOCK:
            edges.add(pack)
            last = index
    return Ranges.between(np.array(sorted(edges)))
