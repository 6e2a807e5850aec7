"""The built-in feature `layout_costs`.

A config lays out up to three tensors of each configurable node. Each such use of a tensor has a
small table of what its two most minor dimensions can cost, so a config is only looked up.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.shapes import LANES, SUBLANES, TENSOR_COLUMNS, Tensors
from tile_assets._src.schema.names import MAX_RANK
from tile_assets._src.tables.user_features import feature
from tile_assets._src.utils.numbers import Ints

_ROLES = ("output", "input", "kernel")
_GROUPS = [
    pair for pair in product(("convolution", "dot", "reshape"), _ROLES)
    if pair != ("reshape", "kernel")
]  # fmt: skip
_MEASURES = ("bytes", "waste", "lane_padding", "changed")
COLUMNS = (
    *("_".join(("cost", *group, name)) for group, name in product([*_GROUPS, ()], _MEASURES)),
    *("cost_disagreeing", "cost_copied_bytes"),
)
_AXES = np.arange(-1, MAX_RANK)
_BYTES_AT_ONCE = 8 << 20
_NUMBERS = "convolution_dim_numbers_"


@feature(per="config", kinds=["layout"], version=1)
def layout_costs(node: pl.DataFrame, edge: pl.DataFrame, config: pl.LazyFrame) -> pl.DataFrame:
    """What a config's layouts cost in padding and in copies.

    OP is `convolution`, `dot` or `reshape`, and TENSOR is `output`, `input` or `kernel`. What a
    config leaves to the compiler counts as the tensor's own layout. A file does not say which
    operand is the kernel, so their shapes decide, or else their order in the file.

    cost_OP_TENSOR_bytes: Those tensors' bytes, with their two most minor dimensions padded to
        (8, 128). A vector is padded to 1,024 elements.
    cost_OP_TENSOR_waste: The share of those bytes that is padding.
    cost_OP_TENSOR_lane_padding: The factor by which padding to 128 lengthens their most minor
        dimension, on average.
    cost_OP_TENSOR_changed: The share of them whose most minor dimension is not their last, which is
        XLA's default.
    cost_bytes: As above, over all ops and tensors.
    cost_waste: As above, over all ops and tensors.
    cost_lane_padding: As above, over all ops and tensors.
    cost_changed: As above, over all ops and tensors.
    cost_disagreeing: The share of neighbours with another most minor dimension. Neighbours are
        successive uses of one tensor, or of tensors that other ops join with no change of shape.
    cost_copied_bytes: The bytes of the tensors on which neighbours disagree.
    """
    frames, files = [], node.partition_by("file_id", as_dict=True)
    for (file_id,), nodes in files.items():
        uses = _Uses(nodes, edge.filter(file_id=file_id, is_call=False))
        configs = config.lazy() if len(files) == 1 else config.lazy().filter(file_id=file_id)
        for rows in _batches(configs, uses.width):
            layouts = np.frombuffer(b"".join(rows["layouts"]), np.int8)
            costs = uses.costs(layouts.reshape(len(rows), uses.width // MAX_RANK, MAX_RANK))
            frames.append(rows["file_id", "config_id"].hstack(pl.DataFrame(costs)))
    return pl.concat(frames)


def _batches(config: pl.LazyFrame, width: int) -> Iterator[pl.DataFrame]:
    """By slices, so that memory does not grow with the number of configs."""
    step = _BYTES_AT_ONCE // max(width, 1024) + 1
    for start in range(0, config.select(pl.len()).collect().item() or 1, step):
        yield config.select("file_id", "config_id", "layouts").slice(start, step).collect()


class _Uses:
    """Three for each configurable node, in the order of a config's `layouts`."""

    def __init__(self, node: pl.DataFrame, edge: pl.DataFrame) -> None:
        tensors = Tensors.of(node[list(TENSOR_COLUMNS)])
        own = node.filter("is_configurable").sort("layout_index")
        makers = np.column_stack([own["node_id"], *_operands(own, edge, tensors)]).ravel()
        self.width = len(makers) * MAX_RANK
        opcodes, roles = np.repeat(own["node_opcode"], 3), np.tile(_ROLES, len(own))
        self._groups = {
            f"cost_{opcode}_{role}": np.flatnonzero((opcodes == opcode) & (roles == role))
            for opcode, role in _GROUPS
        }
        self._own = tensors.layout[makers, :2].clip(-1, MAX_RANK - 1).astype(np.int8)
        self._bytes, self._last = tensors.bytes[makers], tensors.rank[makers].astype(np.int8) - 1
        sizes = tensors.size(makers[:, None], _AXES)
        self._lane_padding = np.ceil(sizes / LANES) * LANES / sizes
        self._padded = _padded_bytes(tensors, makers, sizes)
        used = np.sort(np.concatenate(list(self._groups.values())))
        self._neighbours = _neighbours(node, edge, tensors, makers, used)

    def costs(self, layouts: NDArray[np.int8]) -> dict[str, NDArray[Any]]:
        minor, second = (layouts[..., at].clip(-1, MAX_RANK - 1) for at in (0, 1))
        is_open = minor < 0
        minor = np.where(is_open, self._own[:, 0], minor)
        second = np.where(is_open, self._own[:, 1], second)
        sums: dict[str, tuple[Any, ...]] = {}
        for name, uses in self._groups.items():
            own = minor.take(uses, 1)
            places = uses * len(_AXES) + (own + 1)
            sums[name] = (
                self._padded.take(places * len(_AXES) + (second.take(uses, 1) + 1)).sum(axis=1),
                self._bytes[uses].sum(),
                self._lane_padding.take(places).sum(axis=1),
                (own != self._last[uses]).sum(axis=1),
                len(uses),
            )
        sums["cost"] = tuple(map(sum, zip(*sums.values(), strict=True)))
        costs = {}
        for name, (padded, plain, lane_padding, changed, count) in sums.items():
            costs[f"{name}_bytes"] = padded
            costs[f"{name}_waste"] = (padded - plain) / np.maximum(padded, 1)
            costs[f"{name}_lane_padding"] = lane_padding / max(count, 1)
            costs[f"{name}_changed"] = changed / max(count, 1)
        first, then = self._neighbours
        differs = minor.take(first, 1) != minor.take(then, 1)
        costs["cost_disagreeing"] = differs.sum(axis=1) / max(len(first), 1)
        costs["cost_copied_bytes"] = (differs * self._bytes[then]).sum(axis=1)
        return costs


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
