"""The built-in features, on examples that are worked by hand."""

import inspect
import re

import numpy as np
import polars as pl
import pytest

import tile_assets as ta
from tests.building import build, status
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets._src.schema.names import NODE_FEATURES
from tile_assets._src.sources.synthetic_graphs import GraphBuilder
from tile_assets._src.tables.costs import COSTS
from tile_assets.features import choice_costs, layout_costs, node_costs, tile_costs

LAYOUT = "layout_xla_random"


def with_values(graph, values):
    arrays = graph.arrays()
    for (node, name), value in values.items():
        arrays["node_feat"][node, NODE_FEATURES.index(name)] = value
    return arrays


def program():
    """The kernel of each op comes before its input, and the file does not tell them apart."""
    graph = GraphBuilder("f32")
    kernel, weights, image = graph.parameters((3, 3, 64, 256), (6400, 10), (16, 5, 5, 64))
    convolution = graph.add("convolution", (16, 5, 5, 256), kernel, image)
    flat = graph.add("reshape", (16, 6400), graph.add("tanh", (16, 5, 5, 256), convolution))
    dot = graph.add("dot", (16, 10), weights, flat, root=True)
    numbers = {
        "input_feature": 3,
        "kernel_input_feature": 2,
        "kernel_output_feature": 3,
        "output_feature": 3,
    }
    values = {(convolution, f"convolution_dim_numbers_{n}_dim"): v for n, v in numbers.items()}
    layouts = np.full((2, 3, 3, 6), -1, np.float32)
    layouts[1, 0, :, :2] = (0, 1), (1, 0), (0, 1)  # The dot's output, input and kernel.
    layouts[1, 1, :, :2] = (0, 3), (3, 0), (3, 2)  # The convolution's.
    own = {"node_config_ids": np.array([dot, convolution, flat]), "node_splits": np.array([[0, 7]])}
    return layout_arrays(
        configs=2, node_config_feat=layouts.reshape(2, 3, 18), **own, **with_values(graph, values)
    )


def kernel(bounds, tuple_of_two=False):
    graph, shape = GraphBuilder("bf16"), (6, 20, 300)
    add = graph.reducer()
    data, zero = graph.parameters(shape, ())
    body = graph.add("tanh", shape, data, root=not tuple_of_two)
    if tuple_of_two:
        body = graph.add("tuple", (), body, graph.add("reduce", (300,), body, zero, add), root=True)
    else:
        graph.add("reduce", (300,), body, zero, add)
    output = graph.add("fusion", shape, *graph.parameters(shape, ()), body, root=True)
    sizes = np.zeros((len(bounds), 24), np.float32)
    sizes[:, 8:11], sizes[:, 7] = bounds, 5
    arrays = with_values(graph, {(output, "shape_element_type_is_tuple"): tuple_of_two})
    return tile_arrays(configs=len(bounds), config_feat=sizes, **arrays)


def argmax():
    graph = GraphBuilder("f32")
    pair = graph.add("tuple", (), *graph.parameters((), ()), root=True)
    reduce = graph.add("reduce", (), *graph.parameters((16, 256), (16, 256), ()), pair, root=True)
    values = {(reduce, "shape_element_type_is_tuple"): 1, (reduce, "dimensions_0"): 1}
    return tile_arrays(configs=1, config_feat=np.zeros((1, 24)), **with_values(graph, values))


@pytest.fixture(scope="module")
def costs(tmp_path_factory):
    source = tmp_path_factory.mktemp("costs")
    save(layout_path(source, "program"), program())
    save(layout_path(source, "garbage"), layout_arrays(node_config_feat=np.full((9, 3, 18), 99)))
    save(layout_path(source, "no_configs"), layout_arrays(configs=0))
    save(tile_path(source, "plain"), kernel([(4, 2, 2), (0, 0, 0)]))
    save(tile_path(source, "tuple"), kernel([(4, 2, 2)], tuple_of_two=True))
    save(tile_path(source, "argmax"), argmax())
    build(
        tile_source(source),
        source / "out",
        features=[layout_costs, tile_costs, node_costs, choice_costs],
    )

    def rows(name, collection="tile_xla", table=None):
        table = table or f"{collection.partition('_')[0]}_costs"
        return ta.scan(table, "train", collection, source / "out", files=name).collect()

    return rows


def test_layouts_by_hand(costs):
    default, chosen = costs("program", LAYOUT).to_dicts()
    # Four bytes each. The last two factors are the second most minor and most minor dimension.
    padded = {
        "convolution_output": (16 * 5 * 8 * 256, 5 * 5 * 256 * 128),
        "convolution_input": (16 * 5 * 8 * 128, 5 * 5 * 16 * 128),
        "convolution_kernel": (3 * 3 * 64 * 256,) * 2,
        "dot_output": (16 * 128, 16 * 128),
        "dot_input": (16 * 6400,) * 2,
        "dot_kernel": (6400 * 128, 16 * 6400),
        "reshape_output": (16 * 6400,) * 2,
        "reshape_input": (16 * 5 * 8 * 256,) * 2,
    }
    for at, row in enumerate((default, chosen)):
        assert {name: row[f"cost_{name}_bytes"] / 4 for name in padded} == {
            name: both[at] for name, both in padded.items()
        }
        assert row["cost_bytes"] == 4 * sum(both[at] for both in padded.values())
    assert (default["cost_changed"], default["cost_disagreeing"]) == (0, 0)
    expected = {
        "cost_convolution_output_waste": 1 - 16 / 128,
        "cost_convolution_input_waste": 0.5,
        "cost_dot_kernel_waste": 1 - 10 / 16,
        "cost_convolution_output_lane_padding": 128 / 16,
        "cost_lane_padding": (8 + 2 + 1 + 8 + 1 + 1 + 1 + 1) / 8,
        "cost_convolution_output_changed": 1,
        "cost_convolution_input_changed": 0,
        "cost_changed": 3 / 8,
        # The reshape takes the convolution's output through the tanh, and the dot the reshape's.
        "cost_disagreeing": 1 / 2,
        "cost_copied_bytes": 4 * 16 * 5 * 5 * 256,
    }
    assert {name: chosen[name] for name in expected} == pytest.approx(expected)


def test_nodes_and_choices_by_hand(costs):
    image = costs("program", LAYOUT, "node_costs").row(2, named=True)  # It is (16, 5, 5, 64).
    assert (image["node_bytes"], image["node_padded_bytes"]) == (4 * 25600, 4 * 16 * 5 * 8 * 128)
    assert (image["node_waste"], image["node_lane_padding"]) == (1 - 5 / 8 / 2, 2)
    assert not image["node_changed"]

    choices = costs("program", LAYOUT, "choice_costs")
    convolution = choices.row(by_predicate=pl.col("choice_output_bytes") > 3e6, named=True)
    assert (convolution["node_id"], convolution["choice_id"]) == (3, 1)
    assert convolution["choice_output_bytes"] == 4 * 5 * 5 * 256 * 128
    assert convolution["choice_output_waste"] == 1 - 16 / 128
    assert (convolution["choice_output_changed"], convolution["choice_input_changed"]) == (1, 0)
    assert choices.filter(node_id=5)["choice_kernel_bytes"].to_list() == [0]  # The reshape.
    rows = costs("program", LAYOUT, "examples")
    assert (
        rows.select(pl.sum_horizontal("^choice_.*_bytes$")).to_series().equals(rows["cost_bytes"])
    )


def test_tiles_by_hand(costs):
    # (6, 20, 300) is (6, 3, 3) in registers, so tiles of (4, 2, 2) span (8, 32, 512) elements.
    tiled, whole = costs("plain").drop("file_id", "config_id").to_dicts()
    assert tiled == pytest.approx(
        {
            "cost_tiles": 2 * 2 * 2,
            "cost_tile_waste": 1 - (6 * 20 * 300) / (8 * 32 * 512),
            "cost_lane_use": 300 / 512,
            "cost_sublane_use": 20 / 32,
            "cost_tile_bytes": (16 + 5) * 1024 * 2,
            "cost_touched_bytes": 8 * (16 + 5) * 1024 * 2,
            "cost_output_elements": 36_000,
            "cost_output_bytes": 72_000,
        }
    )
    assert (whole["cost_tiles"], whole["cost_lane_use"]) == (1, 300 / 384)


def test_a_tuple_has_the_size_of_its_parts(costs):
    sizes = costs(["argmax", "tuple"])["cost_output_elements", "cost_output_bytes", "cost_tiles"]
    assert sizes.rows() == [(2 * 16, 2 * 16 * 4, 1), (36_300, 72_600, 8)]


@pytest.mark.parametrize(("name", "collection"), [("train_000", "tile_xla"), ("garbage", LAYOUT)])
def test_nonsense_gives_numbers_and_the_reference_explains_every_column(costs, name, collection):
    feature, columns = COSTS[collection.partition("_")[0]]
    rows = costs(name, collection)
    assert tuple(rows.columns[2:]) == columns
    assert np.isfinite(rows[:, 2:].to_numpy()).all()
    general = (
        re.sub("(convolution|dot|reshape|first|second|third|other)_[a-z]+", "OP_TENSOR", name)
        for name in columns
    )
    assert set(general) == set(re.findall(r"^(\w+): ", inspect.getdoc(feature.function), re.M))


def test_layouts_cost_the_same_in_batches_of_any_size_and_beside_other_files(costs, monkeypatch):
    monkeypatch.setattr("tile_assets._src.tables.layout_costs._CODES_AT_ONCE", 0)
    names = ["garbage", "program"]
    frames = (costs(names, LAYOUT, table) for table in layout_costs.inputs)
    assert layout_costs(*frames).equals(costs(names, LAYOUT))


@pytest.mark.slow
def test_real_tile_bounds_never_exceed_the_tensor_that_is_taken_to_be_tiled(real_out):
    node, edge, config = (
        ta.scan(name, out=real_out).collect() for name in ("node", "edge", "config")
    )
    whole = config.with_columns(pl.col("^output_bounds_.$") * 0)
    ours, one_tile = (tile_costs(node, edge, rows)["cost_tile_bytes"] for rows in (config, whole))
    assert (ours <= one_tile).all()
    assert (ours < one_tile).mean() > 0.9


@pytest.mark.slow
def test_the_flag_adds_a_feature_which_later_builds_keep_until_one_prunes(source, out):
    build(tile_source(source), out)
    before = ta.feature_names(out=out)
    invoke("build", "--out", out, "--feature", "tile_costs")
    save(tile_path(source, "more"), tile_arrays(7))
    assert "tile_xla/tile_costs" in build(source, out).rebuilt
    assert ta.feature_names(out=out) == [*before, *COSTS["tile"].columns]
    assert status(out)["current"]
    build(source, out, prune=True)
    assert ta.feature_names(out=out) == before


def test_a_users_feature_cannot_take_a_built_in_name():
    @ta.feature(per="graph")
    def tile_costs(node):
        return node

    with pytest.raises(ta.TileAssetsError, match="name of a built-in one"):
        ta.Project(features=[tile_costs])
