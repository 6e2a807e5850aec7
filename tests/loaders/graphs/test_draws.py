"""Which configs and which graphs come when."""

import json
from itertools import islice

import numpy as np
import pytest
from scipy.stats import chisquare

from tests.building import build
from tests.loaders.graphs.comparing import LAYOUT, assert_same, drawn, npz_files
from tests.npz_files import save, tile_arrays, tile_path, tile_source
from tile_assets import Batches, GraphBatches, TileAssetsError, scan

pytestmark = pytest.mark.slow


def epochs(batches, count):
    for epoch in range(count):
        batches.set_epoch(epoch)
        yield drawn(batches)


def labels_of(odd, name):
    file = npz_files(odd[0], "tile_xla")[name]
    return file["config_runtime"] / file["config_runtime_normalizers"]


@pytest.mark.parametrize("name", ["net_0", "net_2"], ids=["20 configs", "100 configs"])
def test_uniform_draws_reach_all_configs_equally(odd, name):
    found = epochs(GraphBatches(out=odd[1], configs=12, files=[name]), 300)
    counts = np.bincount([config for epoch in found for config in epoch[name]])
    assert len(counts) == len(labels_of(odd, name))
    assert chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize(
    "sampler", ["uniform", "thirds", "neighbours", lambda y, k, rng: rng.permutation(len(y))[:k]]
)
def test_a_draw_depends_on_seed_epoch_and_file_and_on_nothing_else(odd, sampler):
    def draws(**options):
        found = epochs(GraphBatches(out=odd[1], configs=9, sampler=sampler, **options), 2)
        return [epoch["net_7"] for epoch in found]

    first, second = draws()
    assert first != second
    assert [first, second] == draws(files=["net_7"]) == draws(shuffle=False, graphs=3)
    assert draws(seed=1)[0] not in (first, second)


def test_thirds_has_the_fastest_the_slowest_and_some_of_the_rest(odd):
    ranks = np.argsort(np.argsort(labels_of(odd, "net_3")))
    middles = set()
    for found in epochs(GraphBatches(out=odd[1], configs=10, sampler="thirds"), 60):
        *best, a, b, c, d, x, y, z = sorted(ranks[found["net_3"]])
        assert (best, [x, y, z], len({a, b, c, d})) == ([0, 1, 2], [137, 138, 139], 4)
        assert found["few_0"] == [0, 1]
        middles |= {a, b, c, d}
    assert len(middles) > 100


def test_neighbours_are_a_run_of_ranks_that_starts_anywhere(odd):
    ranks, starts = np.argsort(np.argsort(labels_of(odd, "net_0"))), set()
    batches = GraphBatches(out=odd[1], configs=16, sampler="neighbours", files=["net_0", "few_0"])
    for found in epochs(batches, 40):
        assert set(np.diff(np.sort(ranks[found["net_0"]]))) == {1}
        assert (len(found["net_0"]), found["few_0"]) == (16, [0, 1])
        starts.add(ranks[found["net_0"]].min())
    assert starts == set(range(5))


def test_a_users_sampler_chooses_by_labels_and_is_held_to_the_rules(odd):
    found = drawn(GraphBatches(out=odd[1], configs=4, sampler=lambda y, k, _: np.argsort(-y)[:k]))
    assert found["net_5"] == np.argsort(-labels_of(odd, "net_5"))[:4].tolist()
    for wrong in ([0] * 5, [-1], [10**6], [0.5], None):
        with pytest.raises(TileAssetsError, match="the sampler returned"):
            drawn(GraphBatches(out=odd[1], configs=4, sampler=lambda *_, ids=wrong: ids))


@pytest.mark.parametrize(("collection", "name"), [("tile_xla", "repeats_0"), (LAYOUT, "repeats")])
@pytest.mark.parametrize(
    "options", [{"every_config": True, "configs": 3}, {}, {"sampler": "thirds"}]
)
def test_dedupe_keeps_the_fastest_of_identical_configs(odd, collection, name, options):
    file = npz_files(odd[0], collection)[name]
    labels = file["config_runtime"] / file.get("config_runtime_normalizers", 1)
    fastest = sorted(labels.reshape(3, 4).argmin(axis=0) * 4 + np.arange(4))
    assert (
        sorted(drawn(GraphBatches("train", collection, odd[1], dedupe=True, **options))[name])
        == fastest
    )
    built = scan("training", "train", collection, odd[1], files=[name]).collect()
    assert set(built["config_id"]) < set(fastest)


@pytest.mark.parametrize("size", [{"graphs": 3}, {"max_nodes": 16}, {"max_nodes": 30, "graphs": 3}])
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("every_config", [False, True])
def test_ranks_take_equal_steps_and_share_out_the_epoch(odd, size, world_size, every_config):
    options = {"out": odd[1], "configs": 50, "every_config": every_config}

    def entries(batches):
        pairs = (zip(b["file_id"], b["config_id"].tolist(), strict=True) for b in batches)
        return sorted(entry for each in pairs for entry in each)

    found = []
    for rank in range(world_size):
        batches = GraphBatches(**options, **size, rank=rank, world_size=world_size)
        found.append(own := list(batches))
        assert len(own) == len(batches)
        for batch in own:
            assert 0 < len(batch["n_node"]) <= size.get("graphs", 99)
            assert batch["n_node"].sum() <= size.get("max_nodes", 999)
    assert len(set(map(len, found))) == 1
    assert entries(b for own in found for b in own) == entries(GraphBatches(**options))


def test_a_graph_that_exceeds_max_nodes_goes_alone(odd):
    sizes = [
        b["n_node"].tolist() for b in GraphBatches(["train", "valid"], out=odd[1], max_nodes=25)
    ]
    assert [40] in sizes
    assert len(sizes) <= 7  # The other 87 nodes need 4 at the very least.


def test_the_order_of_graphs_changes_with_the_epoch_unless_shuffle_is_off(odd):
    first, second = map(list, epochs(GraphBatches(out=odd[1]), 2))
    assert first != second
    assert [*map(list, epochs(GraphBatches(out=odd[1], shuffle=False), 2))] == [sorted(first)] * 2


@pytest.mark.parametrize("options", [{"graphs": 2}, {"max_nodes": 20, "every_config": True}])
def test_a_state_resumes_at_every_step(odd, options):
    batches = GraphBatches(out=odd[1], **options)
    batches.set_epoch(3)
    whole, states = [], [batches.state_dict()]
    for batch in batches:
        whole.append(batch)
        states.append(batches.state_dict())
    resumed = GraphBatches(out=odd[1], **options)
    for step, state in enumerate(states):
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert_same(resumed, whole[step:])
    with pytest.raises(TileAssetsError, match="saved with configs=64"):
        GraphBatches(out=odd[1], configs=5, **options).load_state_dict(states[1])
    with pytest.raises(TileAssetsError, match="not a state"):
        resumed.load_state_dict(Batches.from_table(out=odd[1]).state_dict())


def test_batches_stay_on_their_snapshot_and_a_state_returns_to_it(source, out):
    build(tile_source(source, 4), out)
    whole, unread = list(GraphBatches(out=out, graphs=1)), GraphBatches(out=out, graphs=1)
    list(islice(interrupted := GraphBatches(out=out, graphs=1), 1))
    for at in range(5):
        save(tile_path(source, f"train_{at:03}"), tile_arrays(50 + at))
    build(source, out)
    assert_same(unread, whole)
    resumed = GraphBatches(out=out, graphs=1)
    assert (len(resumed), resumed.snapshot) == (5, 2)
    resumed.load_state_dict(interrupted.state_dict())
    assert_same(resumed, whole[1:])
