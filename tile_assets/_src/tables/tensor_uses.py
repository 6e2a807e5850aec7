"""The tensors that a layout file's choices lay out, and what each layout of them costs.

A choice lays out up to three tensors of a configurable node. Each of those is called a use.
"""

from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.shapes import LANES, SUBLANES, TENSOR_COLUMNS, Tensors
from tile_assets._src.schema.choices import Choices
from tile_assets._src.schema.names import MAX_RANK
from tile_assets._src.utils.numbers import Floats, Ints

ROLES = ("output", "input", "kernel")
_OPCODES = ("convolution", "dot", "reshape")
_PARAMETERS = ("first_parameter", "second_parameter", "third_parameter")
GROUPS = {
    **{
        f"{opcode}_{role}": slot
        for opcode, (slot, role) in product(_OPCODES, enumerate(ROLES))
        if (opcode, role) != ("reshape", "kernel")
    },
    **dict.fromkeys((*_PARAMETERS, "other_output"), 0),
}
"""The uses that have a cost, with the place in `ROLES` of each group's layouts."""
_AXES = np.arange(-1, MAX_RANK)
_NUMBERS = "convolution_dim_numbers_"


class Measures(NamedTuple):
    """What some tensors cost in some layouts."""

    padded_bytes: Floats
    lane_padding: Floats
    changed: NDArray[np.bool_]


class LayoutPrices:
    """What every layout of some nodes' tensors costs. Only its two most minor dimensions count."""

    def __init__(self, tensors: Tensors, nodes: Ints) -> None:
        self.bytes = tensors.bytes[nodes]
        self.own = tensors.layout[nodes, :2].clip(-1, MAX_RANK - 1).astype(np.int8)
        self._last = tensors.rank[nodes].astype(np.int8) - 1
        sizes = tensors.size(nodes[:, None], _AXES)
        self._lane_padding = np.ceil(sizes / LANES) * LANES / sizes
        self._padded = _padded_bytes(tensors, nodes, sizes)

    def of(self, positions: Ints, minor: NDArray[Any], second: NDArray[Any]) -> Measures:
        return Measures(
            np.ascontiguousarray(self._padded[positions, minor + 1, second + 1]),
            np.ascontiguousarray(self._lane_padding[positions, minor + 1]),
            np.ascontiguousarray(minor != self._last[positions]),
        )


class Uses:
    """One file's uses: three for each configurable node, in `layout_index` order."""

    def __init__(self, node: pl.DataFrame, edge: pl.DataFrame) -> None:
        self._node, self._edge = node, edge.filter(is_call=False)
        self._tensors = tensors = Tensors.of(node[list(TENSOR_COLUMNS)])
        own = node.filter("is_configurable").sort("layout_index")
        operands = _operands(own, self._edge, tensors)
        self._makers = np.column_stack([own["node_id"], *operands]).ravel()
        self.nodes = len(own)
        self.nodes_of = _nodes_by_group(own)
        """For each of `GROUPS`, the `layout_index` of its nodes."""
        self.prices = LayoutPrices(tensors, self._makers)
        self.counted = np.sort(np.concatenate([self.of_group(group) for group in GROUPS]))

    def of_group(self, group: str) -> Ints:
        return self.nodes_of[group] * len(ROLES) + GROUPS[group]

    @cached_property
    def neighbours(self) -> Ints:
        return _neighbours(self._node, self._edge, self._tensors, self._makers, self.counted)

    def laid_out(self, choices: Choices) -> tuple[Ints, NDArray[np.int8], Measures]:
        """Return the use, its most minor dimension and its costs, for each role and choice."""
        layouts = choices.values.reshape(-1, len(ROLES), MAX_RANK).transpose(1, 0, 2)
        of_nodes = np.arange(self.nodes * len(ROLES)).reshape(-1, len(ROLES))
        use = choices.for_each_choice(of_nodes).T
        minor, second = (layouts[..., at].clip(-1, MAX_RANK - 1) for at in (0, 1))
        is_open = minor < 0
        minor = np.where(is_open, self.prices.own[use, 0], minor).copy()
        second = np.where(is_open, self.prices.own[use, 1], second)
        return use, minor, self.prices.of(use, minor, second)


def waste(padded_bytes: Any, plain_bytes: Any) -> Any:
    return (padded_bytes - plain_bytes) / np.maximum(padded_bytes, 1)


def _nodes_by_group(own: pl.DataFrame) -> dict[str, Ints]:
    """Parameters are told apart by their numbers, since several may have the same shape."""
    opcodes, numbers = own["node_opcode"].to_numpy(), own["parameter_number"].to_numpy()
    members = {
        name: (opcodes == "parameter") & (numbers == at) for at, name in enumerate(_PARAMETERS)
    }
    members["other_output"] = ~np.any([np.isin(opcodes, _OPCODES), *members.values()], axis=0)
    return {
        group: np.flatnonzero(members.get(group, opcodes == group.partition("_")[0]))
        for group in GROUPS
    }


def _operands(own: pl.DataFrame, edge: pl.DataFrame, tensors: Tensors) -> tuple[Ints, Ints]:
    """The nodes that make each configurable node's input and kernel."""
    ends = edge.group_by(node_id="from").agg(first=pl.min("to"), last=pl.max("to"))
    ends = own[["node_id"]].join(ends, "node_id", "left", maintain_order="left")
    ids, first, last = ends.select(pl.all().fill_null(pl.col("node_id"))).to_numpy().T

    def size(nodes: Ints, axis: str) -> NDArray[np.float64]:
        return tensors.size(nodes, own[f"{_NUMBERS}{axis}_dim"].to_numpy())

    def has(nodes: Ints, axes: Ints) -> Any:
        return np.any(tensors.dimensions[nodes] == tensors.size(ids, axes)[:, None], axis=1)

    def fit(lhs: Ints, rhs: Ints) -> Any:
        convolves = (
            size(lhs, "input_batch") == size(ids, "output_batch"),
            size(rhs, "kernel_output_feature") == size(ids, "output_feature"),
        )
        # A dot's output starts with dimensions of its input, and ends with those of its kernel.
        multiplies = has(lhs, np.zeros_like(ids)), has(rhs, tensors.rank[ids] - 1)
        is_dot = (own["node_opcode"] == "dot").to_numpy()
        return np.where(is_dot, multiplies, convolves).sum(axis=0)

    is_swapped: NDArray[np.bool_] = fit(last, first) > fit(first, last)
    inputs, kernels = np.where(is_swapped, [last, first], [first, last])
    return inputs, kernels


def _padded_bytes(tensors: Tensors, makers: Ints, sizes: NDArray[Any]) -> NDArray[np.float64]:
    """For each tensor, most minor dimension and second most minor one."""
    minor, second = sizes[:, :, None], sizes[:, None, :]
    padded = np.ceil(minor / LANES) * LANES * np.ceil(second / SUBLANES) * SUBLANES
    elements = tensors.elements[makers, None, None]
    # A vector fills whole registers on its own.
    vector = np.ceil(elements / (SUBLANES * LANES)) * SUBLANES * LANES
    is_vector = tensors.rank[makers, None, None] < 2
    counts = np.where(is_vector, vector, elements / (minor * second) * padded)
    return np.asarray(counts * tensors.element_bytes[makers, None, None])


def _neighbours(
    node: pl.DataFrame, edge: pl.DataFrame, tensors: Tensors, makers: Ints, used: Ints
) -> Ints:
    """Two rows of uses, in which each is followed by the next that needs the same layout."""
    from networkx.utils import UnionFind  # Slow to import, and every build imports this module.

    consumers, operands = edge["from"].to_numpy(), edge["to"].to_numpy()
    passes = (~node["is_configurable"] & (node["node_opcode"] != "transpose")).to_numpy()
    joined = passes[consumers] & (tensors.rank[consumers] > 1)
    joined &= (tensors.dimensions[consumers] == tensors.dimensions[operands]).all(axis=1)
    groups: UnionFind[int] = UnionFind()
    for ends in zip(consumers[joined].tolist(), operands[joined].tolist(), strict=True):
        groups.union(*ends)
    members: dict[int, list[int]] = {}
    for use in used[tensors.rank[makers[used]] > 1].tolist():
        members.setdefault(groups[int(makers[use])], []).append(use)
    pairs = [pair for uses in members.values() for pair in pairwise(uses)]
    return np.array(pairs, np.int64).reshape(-1, 2).T
