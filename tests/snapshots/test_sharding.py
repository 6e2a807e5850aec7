from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tile_assets._src.snapshots.sharding import redraw


def sizes(start, count):
    return {f"{index:05}": 1000 for index in range(start, start + count)}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 1500), st.integers(1, 1200)), min_size=2, max_size=4))
def test_shards_stay_ordered_and_bounded_and_a_second_look_changes_nothing(history):
    sharding = None
    for files in (sizes(0, 1000), sizes(1000, 350), *(sizes(*span) for span in history)):
        sharding = redraw(sharding, files)
        shards = list(map(sharding.shard_of, files))
        assert shards == sorted(shards)
        assert max(Counter(shards).values()) <= 300
        assert redraw(sharding, files) == sharding
