"""Made-up XLA graphs with the structure of real ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.schema.names import CONFIGURABLE, NODE_FEATURES, OPCODES, TYPE_PREFIX

_COLUMN = {name: index for index, name in enumerate(NODE_FEATURES)}
_UNARY = ("exponential", "negate", "rsqrt", "tanh", "convert")
_BINARY = ("add", "multiply", "maximum", "subtract")

Shape = tuple[int, ...]


class GraphBuilder:
    """Adds nodes in topological order, callees before their callers."""

    def __init__(self, element_type: str = "f32") -> None:
        self.element_type = element_type
        self.opcodes: list[str] = []
        self.shapes: list[Shape] = []
        self._features: list[NDArray[np.float32]] = []
        self._edges: list[tuple[int, int]] = []

    def add(self, opcode: str, shape: Shape, *operands: int, root: bool = False) -> int:
        node, row = len(self.opcodes), np.zeros(len(NODE_FEATURES), np.float32)
        element_type = "tuple" if opcode in ("tuple", "while") else self.element_type
        dimensions, layout = _COLUMN["shape_dimensions_0"], _COLUMN["layout_minor_to_major_0"]
        row[[_COLUMN["is_root"], _COLUMN[TYPE_PREFIX + element_type]]] = root, 1
        row[dimensions : dimensions + len(shape)] = shape
        row[_COLUMN["shape_dimensions_sum"]] = sum(shape)
        row[_COLUMN["shape_dimensions_product"]] = math.prod(shape)
        row[layout : layout + len(shape)] = range(len(shape) - 1, -1, -1)
        if opcode == "convolution":
            window = [f"window_size_{part}" for part in ("0", "1", "sum", "product")]
            row[[_COLUMN[name] for name in window]] = 3, 3, 6, 9
            row[[_COLUMN["window_padding_low_0"], _COLUMN["feature_group_count"]]] = -1, 1
        self.opcodes.append(opcode)
        self.shapes.append(shape)
        self._features.append(row)
        self._edges += [(node, operand) for operand in operands]
        return node

    def parameters(self, *shapes: Shape) -> list[int]:
        nodes = [self.add("parameter", shape) for shape in shapes]
        for number, node in enumerate(nodes):
            self._features[node][_COLUMN["parameter_number"]] = number
        return nodes

    def reducer(self) -> int:
        return self.add("add", (), *self.parameters((), ()), root=True)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "node_feat": np.stack(self._features),
            "node_opcode": np.array([OPCODES.index(name) for name in self.opcodes], np.uint8),
            "edge_index": np.array(self._edges, np.int64).reshape(-1, 2),
        }


def _shape(rng: np.random.Generator) -> Shape:
    return tuple(int(size) for size in rng.integers((1, 7, 7, 2), (17, 57, 57, 33)) * (8, 1, 1, 8))


def _chain(
    rng: np.random.Generator, graph: GraphBuilder, inputs: Sequence[int], shape: Shape, length: int
) -> int:
    """Add element-wise operations, with skip connections that sometimes close a triangle."""
    nodes = list(inputs)
    for _ in range(length):
        if rng.random() < 0.4:
            nodes.append(graph.add(rng.choice(_UNARY), shape, nodes[-1]))
        else:
            other = int(rng.choice(nodes[-4:-1] or nodes))
            nodes.append(graph.add(rng.choice(_BINARY), shape, nodes[-1], other))
    return nodes[-1]


def _fusion_body(rng: np.random.Generator, graph: GraphBuilder, shape: Shape, depth: int) -> int:
    inner = _fusion_body(rng, graph, shape, depth - 1) if depth else None
    reducer = graph.reducer() if rng.random() < 0.4 else None
    first, second = graph.parameters(shape, shape)
    if inner is not None:
        value = graph.add("fusion", shape, first, second, inner)
    else:
        value = graph.add("convolution" if rng.random() < 0.5 else "add", shape, first, second)
    value = _chain(rng, graph, (first, value), shape, int(rng.integers(1, 16)))
    if reducer is None:
        return graph.add("convert", shape, value, root=True)
    return graph.add("reduce", shape[-1:], value, graph.add("constant", ()), reducer, root=True)


def kernel(rng: np.random.Generator) -> GraphBuilder:
    """Make one fused operation, as in the tile collection."""
    graph, shape = GraphBuilder(rng.choice(("f32", "bf16"))), _shape(rng)
    if rng.random() < 0.1:
        graph.add(rng.choice(("copy", "transpose")), shape, *graph.parameters(shape), root=True)
    else:
        body = _fusion_body(rng, graph, shape, int(rng.integers(3)))
        graph.add("fusion", graph.shapes[body], *graph.parameters(shape, shape), body, root=True)
    return graph


def program(rng: np.random.Generator) -> tuple[GraphBuilder, list[int]]:
    """Make a training loop, as in the layout collections, and its `node_splits`."""
    graph, shape = GraphBuilder(), _shape(rng)
    reducer = graph.reducer()
    condition = graph.add(
        "compare", (), *graph.parameters(()), graph.add("constant", ()), root=True
    )
    splits = [0, len(graph.opcodes)]
    value, weights = graph.parameters(shape, shape)
    for _ in range(rng.integers(4, 9)):
        shape = _shape(rng)
        layer = graph.add(rng.choice(CONFIGURABLE), shape, value, weights)
        value = _chain(rng, graph, (layer,), shape, int(rng.integers(1, 5)))
    loss = graph.add("reduce", (), value, graph.add("constant", ()), reducer)
    body = graph.add("tuple", (), value, loss, root=True)
    graph.add("outfeed", (), loss, graph.add("after-all", ()))  # Side effects follow the root.
    splits.append(len(graph.opcodes))
    loop = graph.add("while", (), *graph.parameters(shape), condition, body)
    graph.add("get-tuple-element", shape, loop, root=True)
    return graph, [*splits, len(graph.opcodes)]
