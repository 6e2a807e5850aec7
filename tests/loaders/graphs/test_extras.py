"""Features of nodes, edges and choices, and segments, against the npz files themselves."""

import json
from collections import Counter

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tile_assets as ta
from tests import needs
from tests.invoking import invoke
from tests.loaders.graphs.comparing import LAYOUT, assert_same, drawn, npz_files
from tile_assets import GraphBatches, TileAssetsError, tfrecord

BOTH = [LAYOUT, "layout_nlp_random"]


def choice_values(file, configs, places):
    """What `of_choices` gives, as (configurable nodes, configs, 3)."""
    minor = file["node_config_feat"][configs][:, places, 0].T
    mixed = 300 * file["node_config_ids"][places, None] + minor
    return np.stack([mixed, minor >= 0, np.where(minor > 2, minor, np.nan)], -1)


def assert_in_line(batch, files):
    """Every array agrees with the npz files, for whichever nodes the batch has."""
    node = edge = config_node = 0
    for at, name in enumerate(batch["file_id"][batch.get("graph_mask", slice(None))]):
        file, configs = files[name], batch["config_id"][at][batch["config_mask"][at]]
        rows = slice(node, node := node + batch["n_node"][at])
        ids = batch["node_id"][rows]
        assert_array_equal(batch["node_feat"][rows], file["node_feat"][ids])
        assert_array_equal(batch["node_extra"][rows].T, [3 * ids, file["node_feat"][ids, 21]])
        roots = file["node_feat"][:, 0]
        assert_array_equal(batch["computation_id"][rows], (np.cumsum(roots) - roots)[ids])
        assert batch["graph_extra"][at] == 3 * (len(roots) - 1)
        assert_array_equal(batch["config_extra"][at, : len(configs), 0], configs / 2)

        edges = slice(edge, edge := edge + batch["n_edge"][at])
        inside = file["edge_index"][np.isin(file["edge_index"], ids).all(axis=1)]
        ends = np.column_stack([batch["receivers"][edges], batch["senders"][edges]])
        assert_array_equal(ids[ends - rows.start], inside)
        assert_array_equal(batch["edge_extra"][edges, 0], inside @ [1000, 1])
        if "config_feat" in file:
            continue
        own = slice(config_node, config_node := config_node + batch["n_config_node"][at])
        places = np.flatnonzero(np.isin(file["node_config_ids"], ids))
        kept = ids[batch["node_config_ids"][own] - rows.start]
        assert_array_equal(kept, file["node_config_ids"][places])
        layouts = file["node_config_feat"][configs][:, places].transpose(1, 0, 2)
        assert_array_equal(batch["node_config_feat"][own, : len(configs)], layouts)
        extra = batch["choice_extra"][own]
        assert_array_equal(extra[:, : len(configs)], choice_values(file, configs, places))
        assert not extra[:, len(configs) :].any()


def layout_files(source):
    return npz_files(source, BOTH[0]) | npz_files(source, BOTH[1])


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hops": 0},
        {"hops": 1, "every_config": True, "configs": 300},
        {"segment_nodes": 4, "segments": 2},
        {"hops": 1, "segment_nodes": 3, "segments": 1, "max_nodes": 7, "dedupe": True},
    ],
)
def test_layout_extras_are_in_line_with_the_batch(featured, options, pad):
    source, out = featured
    batches = GraphBatches("train", BOTH, out, graphs=3, pad=pad, **options)
    assert batches.columns["choice_extra"] == ["mixed", "fixed", "sometimes"]
    assert batches.columns["node_extra"] == ["thrice", "first"]
    for batch in batches:
        assert_in_line(batch, layout_files(source))
    assert drawn(batches).keys() - {""} == layout_files(source).keys()


@pytest.mark.parametrize("options", [{}, {"segment_nodes": 2, "segments": 2, "pad": True}])
def test_tile_extras_are_in_line_with_the_batch(featured, options):
    source, out = featured
    batches = GraphBatches("train", "tile_xla", out, **options)
    assert "choice_extra" not in batches.columns
    for batch in batches:
        assert_in_line(batch, npz_files(source, "tile_xla"))


def test_a_choice_feature_is_summed_in_training_and_examples(featured):
    source, out = featured
    files = npz_files(source, LAYOUT)
    for table in ("training", "examples"):
        rows = ta.scan(table, "train", LAYOUT, out).collect()
        assert {"thrice", "ends"}.isdisjoint(rows.columns)
        assert set(rows["file_id"]) == files.keys()
        for (name,), own in rows.group_by("file_id"):
            values = choice_values(files[name], own["config_id"].to_numpy(), slice(None))
            assert_array_equal(own["mixed", "fixed", "sometimes"], np.nansum(values, axis=0))


def test_extras_are_scaled_over_all_nodes_edges_and_configs(featured):
    _, out = featured
    every = {"every_config": True, "configs": 700, "graphs": 99, "hops": 1}
    (batch,) = GraphBatches("train", LAYOUT, out, scale="standard", **every)
    has_config = np.repeat(batch["config_mask"], batch["n_config_node"], axis=0)
    for values in (batch["node_extra"], batch["edge_extra"], batch["choice_extra"][has_config]):
        assert_allclose(np.nanmean(values, axis=0, dtype="f8"), 0, atol=1e-4)
        assert_allclose(np.nanstd(values, axis=0, dtype="f8"), 1, atol=1e-4)


def segments_of(out, size, **options):
    """The node ids of each segment, by file."""
    batches = GraphBatches("train", LAYOUT, out, graphs=1, segment_nodes=size, **options)
    return {
        batch["file_id"][0]: {
            number: batch["node_id"][batch["segment_id"] == number].tolist()
            for number in np.unique(batch["segment_id"]).tolist()
        }
        for batch in batches
    }


def test_segments_are_cut_between_computations_where_possible(featured):
    found = {
        name: [len(ids) for ids in segments.values()]
        for name, segments in segments_of(featured[1], 12).items()
    }
    assert found["program_0"] == [12, 12, 12, 12]  # 3 + 4 + 5, 12, 12, and 1 + 2 + 9.
    assert found["program_1"] == [10, 10, 10]
    assert found["program_2"] == [12, 12, 12, 12, 2]
    assert found["few"] == [6]


@pytest.mark.parametrize("size", [1, 5, 9, 20])
def test_segments_are_ranges_that_cover_the_nodes_which_hops_keeps(featured, size):
    whole = segments_of(featured[1], 1000, hops=1)
    for name, segments in segments_of(featured[1], size, hops=1).items():
        assert list(segments) == list(range(len(segments)))
        assert all(len(ids) <= size for ids in segments.values())
        assert [node for ids in segments.values() for node in ids] == whole[name].get(0, [])


def test_whole_segments_are_drawn_evenly_and_afresh(featured):
    _, out = featured
    every, counts = segments_of(out, 10)["program_2"], Counter()
    options = {"files": ["program_2"], "segment_nodes": 10, "segments": 2}
    batches = GraphBatches("train", LAYOUT, out, **options)
    for _ in range(200):
        (batch,) = batches
        chosen = np.unique(batch["segment_id"]).tolist()
        assert batch["node_id"].tolist() == every[chosen[0]] + every[chosen[1]]
        counts.update(chosen)
    assert counts.keys() == every.keys()
    assert 55 < min(counts.values()) <= max(counts.values()) < 105  # 80 are expected.
    batches.set_epoch(0)
    assert_same(batches, GraphBatches("train", LAYOUT, out, **options))


def test_a_padded_batch_is_as_small_as_its_segments(featured):
    options = {"graphs": 2, "segment_nodes": 5, "segments": 2, "pad": True}
    batches = GraphBatches("train", LAYOUT, featured[1], **options)
    shapes = {str({k: v.shape for k, v in b.items()}) for _ in range(20) for b in batches}
    assert len(shapes) == 1
    assert len(next(iter(batches))["node_feat"]) == 2 * 2 * 5 + 1


@pytest.mark.parametrize("dedupe", [False, True])
def test_shuffled_chunks_have_every_config_once_and_differ_by_pass(featured, dedupe):
    options = {"every_config": True, "configs": 7, "dedupe": dedupe, "shuffle": False}
    plain = drawn(GraphBatches("train", LAYOUT, featured[1], **options))
    batches = GraphBatches("train", LAYOUT, featured[1], shuffle_configs=True, **options)
    first, second = drawn(batches), drawn(batches)
    for found in (first, second):
        assert {name: sorted(ids) for name, ids in found.items()} == plain
    chunk_of = [np.argsort(each["many_choices"]) // 7 for each in (plain, first, second)]
    assert np.abs(np.corrcoef(chunk_of)[np.triu_indices(3, 1)]).max() < 0.15


def test_predictions_of_several_passes_are_averaged(featured):
    batches = GraphBatches("valid", LAYOUT, featured[1], every_config=True, shuffle_configs=True)
    pairs = [(batch, batch["config_id"] + shift) for shift in (0, 1, 5) for batch in batches]
    predictions = ta.to_predictions(pairs)
    assert predictions["prediction"].to_list() == [config + 2 for config in range(9)]
    assert predictions.schema["config_id"] == pl.Int32


def test_a_state_is_refused_under_other_segments(featured):
    def loader(**options):
        return GraphBatches("train", LAYOUT, featured[1], graphs=2, **options)

    batches = loader(segment_nodes=4, segments=2)
    rest = iter(batches)
    next(rest)
    state = json.loads(json.dumps(batches.state_dict()))
    (resumed := loader(segment_nodes=4, segments=2)).load_state_dict(state)
    assert_same(resumed, rest)
    with pytest.raises(TileAssetsError, match="saved with segments=2, and now it is None"):
        loader(segment_nodes=4).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": 2}, "Pass segment_nodes too"),
        ({"segment_nodes": 0}, "segment_nodes is 0"),
        ({"shuffle_configs": True}, "is for every_config=True"),
    ],
)
def test_options_that_make_no_sense_are_refused(featured, options, message):
    with pytest.raises(TileAssetsError, match=message):
        GraphBatches("train", LAYOUT, featured[1], **options)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_pyg_and_jax_get_the_extras(featured):
    needs.extra("torch_geometric")
    needs.extra("jax")
    from tile_assets.jax import to_jax
    from tile_assets.torch import to_pyg

    options = {"graphs": 4, "segment_nodes": 4, "segments": 2}
    plain = next(iter(GraphBatches("train", LAYOUT, featured[1], **options)))
    data = to_pyg(next(iter(GraphBatches("train", LAYOUT, featured[1], pad=True, **options))))
    for name in ("node_extra", "edge_extra", "choice_extra", "segment_id", "computation_id"):
        assert_array_equal(data[name], plain[name])
        assert_array_equal(to_jax(plain)[name], plain[name])


def test_the_export_of_graphs_has_the_extras(featured, tmp_path):
    source, out = featured
    invoke("export", "--out", out, "--to", tmp_path, "--records", "graphs", "--collection", LAYOUT)
    files, records = (
        npz_files(source, LAYOUT),
        list(tfrecord.read(tmp_path / LAYOUT, split="train")),
    )
    assert len(records) == len(files)
    for record in records:
        file = files[record["file_id"]]
        assert_array_equal(record["node_extra"][:, 1], file["node_feat"][:, 21])
        assert_array_equal(record["edge_extra"][:, 0], file["edge_index"] @ [1000, 1])
        expected = choice_values(file, record["config_id"], slice(None))
        assert_array_equal(record["choice_extra"], expected.transpose(1, 0, 2))
