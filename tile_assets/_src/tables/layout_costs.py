"""The built-in feature `layout_costs`.

A choice lays out up to three tensors of a configurable node. What that costs is computed once for
each choice, so a config is only looked up.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice, pairwise, product
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.layout_rows import choices_in
from tile_assets._src.kinds.shapes import LANES, SUBLANES, TENSOR_COLUMNS, Tensors
from tile_assets._src.schema.choices import Choices, Codes
from tile_assets._src.schema.names import LAYOUT_SLOTS, MAX_RANK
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
_NO_COSTS = {name: np.zeros(0) for name in COLUMNS}
_AXES = np.arange(-1, MAX_RANK)
_CODES_AT_ONCE, _LAYOUTS_AT_ONCE = 8 << 20, 1 << 18
_NUMBERS = "convolution_dim_numbers_"


@feature(per="config", kinds=["layout"], version=1)
def layout_costs(
    node: pl.DataFrame, edge: pl.DataFrame, config: pl.LazyFrame, choice: pl.LazyFrame
) -> pl.DataFrame:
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
        own = pl.col("file_id") == file_id if len(files) > 1 else pl.lit(True)
        uses = _Uses(nodes, edge.filter(file_id=file_id, is_call=False))
        costs_of = lru_cache(1)(partial(_ChoiceCosts, uses))
        rows = choice.lazy().filter(own).select("choice_id", *LAYOUT_SLOTS)
        choices = choices_in(each.to_arrow() for each in _slices(rows, _LAYOUTS_AT_ONCE))
        at_once = (_CODES_AT_ONCE if choices.is_held else _LAYOUTS_AT_ONCE) // max(uses.nodes, 64)
        configs = config.lazy().filter(own).select("file_id", "config_id", "choices")
        for batch in _slices(configs, at_once + 1):
            used, codes = choices.used_by(choices.codes_of(batch["choices"].to_arrow()))
            costs = costs_of(used).of_configs(codes) if len(batch) else _NO_COSTS
            frames.append(batch["file_id", "config_id"].hstack(pl.DataFrame(costs)))
    return pl.concat(frames)


def _slices(rows: pl.LazyFrame, size: int) -> Iterator[pl.DataFrame]:
    """By slices, so that memory does not grow with the number of rows."""
    for start in range(0, rows.select(pl.len()).collect().item() or 1, size):
        yield rows.slice(start, size).collect()


class _Uses:
    """The tensors that are laid out: three for each configurable node, in `layout_index` order."""

    def __init__(self, node: pl.DataFrame, edge: pl.DataFrame) -> None:
        tensors = Tensors.of(node[list(TENSOR_COLUMNS)])
        own = node.filter("is_configurable").sort("layout_index")
        makers = np.column_stack([own["node_id"], *_operands(own, edge, tensors)]).ravel()
        self.nodes = len(own)
        self.nodes_of = {op: np.flatnonzero(own["node_opcode"] == op) for op, _ in _GROUPS}
        self.own = tensors.layout[makers, :2].clip(-1, MAX_RANK - 1).astype(np.int8)
        self.bytes, self.last = tensors.bytes[makers], tensors.rank[makers].astype(np.int8) - 1
        sizes = tensors.size(makers[:, None], _AXES)
        self.lane_padding = np.ceil(sizes / LANES) * LANES / sizes
        self.padded = _padded_bytes(tensors, makers, sizes)
        used = np.sort(np.concatenate([self.of_group(*group) for group in _GROUPS]))
        self.neighbours = _neighbours(node, edge, tensors, makers, used)

    def of_group(self, opcode: str, role: str) -> Ints:
        return self.nodes_of[opcode] * len(_ROLES) + _ROLES.index(role)


class _ChoiceCosts:
    """What each choice costs. Each array has a row for each role, and a column for each choice."""

    def __init__(self, uses: _Uses, choices: Choices) -> None:
        self._uses, self._choices = uses, choices
        layouts = choices.values.reshape(-1, len(_ROLES), MAX_RANK).transpose(1, 0, 2)
        use = choices.for_each_choice(
            np.arange(uses.nodes * len(_ROLES)).reshape(-1, len(_ROLES))
        ).T
        minor, second = (layouts[..., at].clip(-1, MAX_RANK - 1) for at in (0, 1))
        is_open = minor < 0
        self._minor = minor = np.where(is_open, uses.own[use, 0], minor).copy()
        second = np.where(is_open, uses.own[use, 1], second)
        self._measures = [
            np.ascontiguousarray(each)
            for each in (
                uses.padded[use, minor + 1, second + 1],
                uses.lane_padding[use, minor + 1],
                minor != uses.last[use],
            )
        ]

    def of_configs(self, codes: Codes) -> dict[str, NDArray[Any]]:
        uses, sums = self._uses, dict[str, tuple[Any, ...]]()
        for opcode, nodes in uses.nodes_of.items():
            roles = [role for op, role in _GROUPS if op == opcode]
            columns = [each[_ROLES.index(role)] for role in roles for each in self._measures]
            totals = iter(self._choices.sums(codes, columns, nodes))
            for role in roles:
                padded, lane_padding, changed = islice(totals, len(self._measures))
                plain = uses.bytes[uses.of_group(opcode, role)].sum()
                sums[f"cost_{opcode}_{role}"] = padded, plain, lane_padding, changed, len(nodes)
        sums["cost"] = tuple(map(sum, zip(*sums.values(), strict=True)))
        costs = {}
        for name, (padded, plain, lane_padding, changed, count) in sums.items():
            costs[f"{name}_bytes"] = padded
            costs[f"{name}_waste"] = (padded - plain) / np.maximum(padded, 1)
            costs[f"{name}_lane_padding"] = lane_padding / max(count, 1)
            costs[f"{name}_changed"] = changed / max(count, 1)
        return costs | self._disagreements(codes)

    def _disagreements(self, codes: Codes) -> dict[str, NDArray[Any]]:
        by_node, starts = np.ascontiguousarray(codes.T), self._choices.starts
        count, copied = np.zeros(len(codes), np.int32), np.zeros(len(codes))

        @lru_cache(2)  # A use is the second of one pair, and then the first of the next.
        def minor_of(use: int) -> Any:
            node, role = divmod(use, len(_ROLES))
            return np.take(self._minor[role, starts[node] :], by_node[node], mode="clip")

        for first, then in self._uses.neighbours.T.tolist():
            differs = minor_of(first) != minor_of(then)
            count += differs
            copied += differs * self._uses.bytes[then]
        pairs = max(self._uses.neighbours.shape[1], 1)
        return {"cost_disagreeing": count / pairs, "cost_copied_bytes": copied}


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
