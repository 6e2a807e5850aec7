"""Small npz files, made without the product's own generator."""

import numpy as np

from tile_assets._src.schema.names import OPCODES
from tile_assets._src.sources.synthetic_graphs import GraphBuilder


def graph_arrays(opcodes, edges, roots):
    """`edges` are (consumer, operand) pairs."""
    features = np.zeros((len(opcodes), 140), np.float32)
    features[list(roots), 0] = 1
    return {
        "node_feat": features,
        "node_opcode": np.array([OPCODES.index(name) for name in opcodes], np.uint8),
        "edge_index": np.array(edges, np.int64).reshape(-1, 2),
    }


def tile_arrays(seed=0, nodes=6, configs=12, labelled=True, **changes):
    rng = np.random.default_rng(seed)
    features = rng.integers(-3, 100, (nodes, 140)).astype(np.float32)
    features[:, 0] = np.arange(nodes) == nodes - 1
    edges = [(node, rng.integers(node)) for node in range(1, nodes) for _ in range(2)]
    arrays = {
        "node_feat": features,
        "node_opcode": rng.integers(1, 121, nodes).astype(np.uint8),
        "edge_index": np.array(edges, np.int64).reshape(-1, 2),
        "config_feat": rng.integers(0, 64, (configs, 24)).astype(np.float32),
        "config_runtime": rng.integers(1000, 5000, configs) * labelled,
        "config_runtime_normalizers": rng.integers(900, 1100, configs)
        if labelled
        else np.ones(configs, np.int64),
    }
    return {key: value for key, value in (arrays | changes).items() if value is not None}


def layout_arrays(seed=0, configs=9, **changes):
    arrays = tile_arrays(seed, 6, configs, config_feat=None, config_runtime_normalizers=None)
    layouts = np.random.default_rng(seed).integers(-1, 6, (configs, 3, 18)).astype(np.float32)
    own = {
        "node_config_feat": layouts,
        "node_config_ids": np.array([4, 1, 2]),
        "node_splits": np.array([[0, 6]]),
    }
    return {key: value for key, value in (arrays | own | changes).items() if value is not None}


def save(path, arrays, compressed=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        (np.savez_compressed if compressed else np.savez)(file, **arrays)
    return path


def tile_path(source, name, split="train"):
    return source / "tile" / "xla" / split / f"{name}.npz"


def layout_path(source, name, split="train"):
    return source / "layout" / "xla" / "random" / split / f"{name}.npz"


def tile_source(source, train=3, valid=0, test=0):
    for number, (split, count) in enumerate({"train": train, "valid": valid, "test": test}.items()):
        for index in range(count):
            arrays = tile_arrays([number, index], labelled=split != "test")
            save(tile_path(source, f"{split}_{index:03}", split), arrays)
    return source


def worked_example():
    """The example of the manual: an entry calls a fusion, whose reduce calls an add."""
    graph, image, kernel = GraphBuilder(), (8, 28, 28, 64), (3, 3, 64, 64)
    add = graph.reducer()
    data, weights, zero = graph.parameters(image, kernel, ())
    convolution = graph.add("convolution", image, data, weights)
    total = graph.add("reduce", (64,), convolution, zero, add)
    body = graph.add("tuple", (), convolution, total, root=True)
    graph.add("fusion", (), *graph.parameters(image, kernel, ()), body, root=True)
    arrays = graph.arrays()
    arrays["node_feat"][-1, [13, 18]] = 0, 1  # The fusion returns its body's tuple.
    return tile_arrays(**arrays)
