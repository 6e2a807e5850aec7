"""The built-in feature `tile_costs`.

Tile bounds are in the order of the tensor's layout, most major first, and their last two count
whole registers. In the real files a tile of (1, 1, 20, 10) cuts a (1, 1, 1280, 320) tensor with the
layout {2, 3, 1, 0}, which is (1, 1, 40, 10) in those terms, in two.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.shapes import LANES, SUBLANES, Tensors
from tile_assets._src.schema.columns import feature_matrix
from tile_assets._src.schema.names import MAX_RANK, TYPE_PREFIX
from tile_assets._src.schema.runs import owners
from tile_assets._src.tables.user_features import feature

COLUMNS = (
    *("cost_tiles", "cost_tile_waste", "cost_lane_use", "cost_sublane_use", "cost_tile_bytes"),
    *("cost_touched_bytes", "cost_output_elements", "cost_output_bytes"),
)
_REGISTER = SUBLANES * LANES
_BOUNDS = [f"output_bounds_{axis}" for axis in range(MAX_RANK)]
_OTHERS = ["kernel_bounds_product", "input_bounds_product"]


@feature(per="config", kinds=["tile"], version=1)
def tile_costs(node: pl.DataFrame, edge: pl.DataFrame, config: pl.LazyFrame) -> pl.DataFrame:
    """What a tile size does to its kernel.

    The tensor that is tiled is the kernel's largest output, or the input of one that reduces. The
    last two bounds count registers of (8, 128) elements. A config with no bounds is one tile.

    cost_tiles: How many tiles cover that tensor.
    cost_tile_waste: The share of those tiles that lies outside it.
    cost_lane_use: The share of their most minor dimension, in 128s, that holds data.
    cost_sublane_use: The same for the second most minor, in 8s.
    cost_tile_bytes: The bytes in one tile each of the output, the kernel and the input.
    cost_touched_bytes: Those bytes, times the number of tiles.
    cost_output_elements: The elements of the output, summed over its parts if it is a tuple.
    cost_output_bytes: Their bytes.
    """
    rows = config.lazy().select("file_id", "config_id", *_BOUNDS, *_OTHERS).collect()
    outputs = node.with_row_index().filter("is_output")
    kernels, owner = _Kernels(node, edge), owners(outputs["file_id"], rows)
    described = [kernels.describe(row) for row in outputs["index"]]
    sizes, rank, element_bytes, elements, output_bytes = (
        np.array(values)[owner] for values in zip(*described, strict=True)
    )
    # Right-aligned, so that the last two columns are always the sublanes and the lanes.
    given = feature_matrix(rows, _BOUNDS).astype(np.float64)
    places = np.arange(MAX_RANK) + (given > 0).sum(axis=1, keepdims=True) - MAX_RANK
    bounds = np.where(places >= 0, np.take_along_axis(given, places.clip(0), 1), 0)
    units = np.ones_like(sizes)
    units[:, -2:] = np.where(rank[:, None] < 2, (1, _REGISTER), (SUBLANES, LANES))
    extents = np.ceil(sizes / units)
    bounds = np.where(bounds > 0, bounds, extents)
    counts = np.ceil(extents / bounds)
    use = sizes / (counts * bounds * units)
    registers = bounds.prod(axis=1) + feature_matrix(rows, _OTHERS).sum(axis=1, dtype=np.float64)
    tile_bytes = registers * _REGISTER * element_bytes
    return rows["file_id", "config_id"].with_columns(
        cost_tiles=counts.prod(axis=1),
        cost_tile_waste=1 - use.prod(axis=1),
        cost_lane_use=use[:, -1],
        cost_sublane_use=use[:, -2],
        cost_tile_bytes=tile_bytes,
        cost_touched_bytes=tile_bytes * counts.prod(axis=1),
        cost_output_elements=elements,
        cost_output_bytes=output_bytes,
    )


class _Kernels:
    """A shard's kernels, with their nodes numbered by row."""

    def __init__(self, node: pl.DataFrame, edge: pl.DataFrame) -> None:
        self._tensors, self._opcodes = Tensors.of(node), node["node_opcode"].to_list()
        self._is_tuple = node[TYPE_PREFIX + "tuple"].to_numpy() != 0
        self._reduced = feature_matrix(node, [f"dimensions_{axis}" for axis in range(MAX_RANK)])
        firsts = node.with_row_index().filter(node_id=0)
        starts = firsts["index"].to_numpy()[owners(firsts["file_id"], edge)]
        consumers, operands = ((edge[end] + starts).to_list() for end in ("from", "to"))
        self._operands: dict[tuple[int, bool], list[int]] = defaultdict(list)
        for consumer, operand, is_call in zip(consumers, operands, edge["is_call"], strict=True):
            self._operands[consumer, is_call].append(operand)

    def describe(self, output: int) -> tuple[NDArray[Any], int, float, float, float]:
        """The tiled tensor's sizes, rank and element size, and the output's elements and bytes."""
        tensors, parts = self._tensors, list(self._parts(output)) or [(output, output, 0.0)]
        tiled = max((each for _, each, _ in parts), key=lambda at: tensors.elements[at])
        return (
            tensors.size(np.array(tiled), tensors.layout[tiled, ::-1]),
            tensors.rank[tiled],
            tensors.element_bytes[tiled],
            sum(elements for _, _, elements in parts),
            sum(elements * tensors.element_bytes[at] for at, _, elements in parts),
        )

    def _parts(self, output: int) -> Iterator[tuple[int, int, float]]:
        """For each array of the output: a node of its type, the node to tile, and its elements."""
        tensors, pending, seen = self._tensors, [output], set()
        while pending:
            if (at := pending.pop()) in seen:
                continue
            seen.add(at)
            operands, callees = self._operands[at, False], self._operands[at, True]
            arrays = [each for each in operands if tensors.rank[each]]
            if self._opcodes[at] in ("fusion", "call") and callees:
                pending += callees
            elif self._opcodes[at] == "reduce" and arrays and self._is_tuple[at]:
                axes = list({int(self._reduced[at, 0]), *filter(None, self._reduced[at])})
                for each in arrays:
                    across = tensors.size(np.array(each), np.array(axes)).prod()
                    yield each, each, tensors.elements[each] / across
            elif self._is_tuple[at]:
                pending += operands
            else:
                reduces = self._opcodes[at] == "reduce" and arrays
                yield at, arrays[0] if reduces else at, tensors.elements[at]
