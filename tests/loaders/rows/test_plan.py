"""The plan's guarantees, with no data read."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loaders.rows.writing import flat
from tile_assets import TileAssetsError
from tile_assets._src.loaders.order import Order
from tile_assets._src.loaders.units import Packs, Rows

pytestmark = pytest.mark.slow

seeded = settings(max_examples=250, derandomize=True, deadline=None, database=None)
seeds = st.none() | st.integers(0, 5)


def edges(sizes):
    return np.cumsum([0, *sizes])


def planned(plan, rank, epoch=0, steps=None):
    steps = range(plan.steps) if steps is None else steps
    return [
        window.rows.numbers()[step.positions].tolist()
        for pool in plan.pools(epoch, rank, steps)
        for window in pool
        for step in plan.iter_batches(epoch, rank, window, steps)
    ]


@seeded
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=25),
    *(st.integers(1, 17), st.integers(1, 7), st.integers(1, 300), st.booleans(), seeds),
)
def test_rows_come_once_in_equal_steps(sizes, batch_size, world, window, drop_last, seed):
    total = sum(sizes)
    if drop_last:
        possible = total >= batch_size * world
    else:
        possible = any(n * world <= total <= n * world * batch_size for n in range(1, total + 1))
    if not possible:
        with pytest.raises(TileAssetsError, match=r"impossible|cannot give"):
            Rows(edges(sizes), batch_size, world, drop_last)
        return
    plan = Order(Rows(edges(sizes), batch_size, world, drop_last), world, window, seed)
    ranks = [planned(plan, rank, epoch=3) for rank in range(world)]
    rows = flat(flat(ranks))
    assert {len(batches) for batches in ranks} == {plan.steps}
    assert len(set(rows)) == len(rows)
    if drop_last:
        assert {len(batch) for batch in flat(ranks)} == {batch_size}
        assert total - len(rows) == total % (batch_size * world)
    else:
        assert all(1 <= len(batch) <= batch_size for batch in flat(ranks))
        assert (rows if seed is None else sorted(rows)) == list(range(total))


@seeded
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=60),
    *(st.integers(1, 30), st.integers(1, 20), st.integers(1, 6), st.integers(1, 200), seeds),
)
def test_groups_come_once_and_whole_in_equal_steps(
    sizes, row_group, batch_size, world, window, seed
):
    total = sum(sizes)
    row_groups = np.array([*range(0, total, row_group), total])
    try:
        plan = Order(Packs(row_groups, batch_size, world, edges(sizes)), world, window, seed)
    except TileAssetsError:
        # Each merge of two small groups saves a batch, so a refusal means too few such pairs.
        surplus = len(sizes) % world
        small = sorted(sizes)[: 2 * surplus]
        pairs = [a + b <= batch_size for a, b in zip(small, small[::-1], strict=True)]
        assert len(sizes) < world or len(small) < 2 * surplus or not all(pairs)
        return
    group_of = np.repeat(np.arange(len(sizes)), sizes)
    for epoch in (0, 1):
        ranks = [planned(plan, rank, epoch) for rank in range(world)]
        assert {len(batches) for batches in ranks} == {plan.steps}
        assert sorted(flat(flat(ranks))) == list(range(total))
        for batch in flat(ranks):
            groups = set(group_of[batch])
            assert len(batch) == sum(sizes[group] for group in groups) > 0
            assert len(batch) <= batch_size or len(groups) == 1


def test_groups_that_are_not_neighbours_share_a_batch_if_only_that_gives_equal_steps():
    plan = Order(Packs(edges([23]), 10, 4, edges([1, 10, 1, 10, 1])), 4, 100, None)
    assert sorted(len(batch) for rank in range(4) for batch in planned(plan, rank)) == [
        1,
        2,
        10,
        10,
    ]


@pytest.mark.parametrize("world", [2, 7])
def test_a_rank_touches_little_more_than_its_share_of_row_groups(world):
    plan = Order(Rows(edges([100] * 140), 32, world, False), world, 1000, 0)
    for rank in range(world):
        assert len({row // 100 for row in flat(planned(plan, rank))}) <= 140 / world + 1


@pytest.mark.parametrize(("group", "excess"), [(20, 1.05), (7, 1.4)], ids=["aligned", "across"])
def test_a_rank_touches_little_more_than_its_share_with_groups(group, excess):
    packs = Packs(edges([1000] * 280), 128, 4, edges([group] * (280_000 // group)))
    rows = flat(planned(Order(packs, 4, 20_000, 0), 1))
    assert len({row // 1000 for row in rows}) <= 70 * excess


@pytest.mark.parametrize("window", [64, 500, 3000])
def test_a_window_stays_within_its_rows(window):
    plan = Order(Rows(edges([10_000, 3, 700, 700]), 32, 1, False), 1, window, 0)
    windows = flat(plan.pools(0, 0, range(plan.steps)))
    assert max(each.rows.total for each in windows) <= window


@pytest.mark.parametrize("window", [256, 2000, 20_000])
@pytest.mark.parametrize("sizes", [[1000] * 41, [41_000]], ids=["many", "one"])
def test_every_full_batch_mixes_many_places_whatever_the_budget(sizes, window):
    plan = Order(Rows(edges(sizes), 128, 1, False), 1, window, 0)
    places = [len({row // 1000 for row in batch}) for batch in planned(plan, 0)[:-1]]
    assert min(places) >= 6


def test_a_late_start_plans_only_late_rows():
    plan = Order(Rows(edges([100] * 200), 10, 1, False), 1, 1000, 0)
    late = range(plan.steps - 5, plan.steps)
    assert planned(plan, 0, steps=late) == planned(plan, 0)[-5:]
    assert sum(window.rows.total for window in flat(plan.pools(0, 0, late))) <= 1000


def test_dropped_rows_and_companions_differ_between_epochs():
    rows = Order(Rows(edges([109]), 10, 1, True), 1, 1000, 0)
    assert len({row for epoch in range(5) for row in flat(planned(rows, 0, epoch))}) == 109
    packs = Order(Packs(edges([400]), 16, 1, edges([4] * 100)), 1, 1000, 0)
    first, second = ({frozenset(batch) for batch in planned(packs, 0, epoch)} for epoch in (0, 1))
    assert not first & second
