import numpy as np
import pytest

from tests.building import build
from tests.npz_files import graph_arrays, save, tile_path, worked_example
from tile_assets import load_graph, scan
from tile_assets._src.schema.graph import Graph
from tile_assets._src.tables.call_tree import find_computations


def graph(opcodes, edges, roots, splits=()):
    arrays = graph_arrays(opcodes.split(), edges, roots)
    return Graph(**arrays, config_runtime=np.zeros(0, int), node_splits=np.array(splits, int))


def test_the_worked_example(source, out):
    save(tile_path(source, "example"), worked_example())
    build(source, out)
    assert scan("computation", "train", out=out).drop("file_id").collect().rows() == [
        (0, 0, 3, 2, False, 2),
        (1, 3, 6, 8, False, 1),
        (2, 9, 4, 12, True, 0),
    ]
    loaded = load_graph("example", out=out)
    assert [(a, b) for a, b, is_call in loaded.edges(data="is_call") if is_call] == [
        (2, 7),
        (8, 12),
    ]
    assert [(n, facts["opcode"]) for n, facts in loaded.nodes(data=True) if facts["is_output"]] == [
        (12, "fusion")
    ]
    assert loaded.nodes[6] == {
        "opcode": "convolution",
        "element_type": "f32",
        "shape": (8, 28, 28, 64),
        "computation_id": 1,
        "is_root": False,
        "is_output": False,
    }


LOOSE = (
    "parameter negate after-all infeed parameter while",
    [(1, 0), (3, 2), (5, 4), (5, 1)],
    [1, 5],
)
CASES = {
    "an outfeed follows the root": (
        graph("parameter tuple outfeed parameter while", [(1, 0), (2, 0), (4, 3), (4, 1)], [1, 4]),
        [0, 0, 0, 1, 1],
        [1, 0],
    ),
    "an outfeed consumes the root": (
        graph("parameter tuple outfeed parameter while", [(1, 0), (2, 1), (4, 3), (4, 1)], [1, 4]),
        [0, 0, 0, 1, 1],
        [1, 0],
    ),
    "loose nodes join what follows": (graph(*LOOSE), [0, 0, 1, 1, 1, 1], [1, 0]),
    "unless node_splits says otherwise": (graph(*LOOSE, [0, 4, 6]), [0, 0, 0, 0, 1, 1], [1, 0]),
    "depth is the longest chain": (
        graph("add reduce reduce fusion", [(1, 0), (2, 0), (3, 2), (3, 1)], [0, 1, 3]),
        [0, 1, 2, 2],
        [2, 1, 0],
    ),
    "the last of two that nothing calls is the entry": (
        graph("parameter negate parameter negate", [(1, 0), (3, 2)], [1, 3]),
        [0, 0, 1, 1],
        [-1, 0],
    ),
    "calls from an uncalled one do not count": (
        graph("add add call call", [(1, 0), (2, 1), (3, 0)], [0, 1, 2, 3]),
        [0, 1, 2, 3],
        [1, -1, -1, 0],
    ),
    "the entry may come first": (
        graph("fusion parameter add parameter", [(0, 1), (0, 2), (2, 3)], [0, 2]),
        [0, 0, 1, 1],
        [0, 1],
    ),
}
BROKEN = {
    "no root": (graph("parameter add", [(1, 0)], []), 1),
    "data crosses": (graph("parameter negate add", [(1, 0), (2, 0), (2, 1)], [1, 2]), 2),
    "recursion": (graph("call call constant call", [(1, 0), (0, 2), (3, 1)], [1, 2], [2]), 3),
}


@pytest.mark.parametrize("case", CASES)
def test_boundaries_and_depths(case):
    example, owners, depths = CASES[case]
    found = find_computations([example])
    assert (found.of_node.tolist(), found.call_depth.tolist()) == (owners, depths)
    assert not found.unconventional.any()


@pytest.mark.parametrize("case", BROKEN)
def test_a_graph_that_breaks_the_convention_is_one_computation_and_spares_its_neighbours(case):
    (example, output), good = BROKEN[case], graph(*LOOSE)
    found = find_computations([good, example, good])
    assert found.unconventional.tolist() == [False, True, False]
    assert found.graph.tolist() == [0, 0, 1, 2, 2]
    assert found.is_entry.tolist() == [False, True, True, False, True]
    assert found.root[2] - 6 == output
    assert found.is_call.sum() == 2


@pytest.mark.parametrize(
    ("name", "collection", "root", "last"),
    [
        ("unet3d", "layout_xla_default", 2303, 2309),
        ("openai_v0_rnn_optimized", "layout_xla_random", 1111, 1114),
    ],
)
@pytest.mark.slow
def test_real_side_effects_stay_with_the_root_before_them(real_out, name, collection, root, last):
    nodes = load_graph(name, "train", collection, real_out).nodes
    assert (nodes[last]["opcode"], nodes[last + 1]["opcode"]) == ("outfeed", "parameter")
    assert (
        nodes[root]["computation_id"]
        == nodes[last]["computation_id"]
        == nodes[last + 1]["computation_id"] - 1
    )


@pytest.mark.slow
def test_real_loose_nodes_join_the_computation_that_follows(real_out):
    nodes = load_graph(
        "cd708819d3f5103afd6460b15e74eaf3", "test", "layout_xla_random", real_out
    ).nodes
    owners = [nodes[node]["computation_id"] for node in (95, 96, 97, 98)]
    assert np.diff(owners).tolist() == [1, 0, 0]
