"""NetworkX's graph statistics, for a whole shard at once."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.schema.columns import (
    FILE_ID,
    FLOAT64,
    INT32,
    INT64,
    Column,
    copied,
    opcode_ids,
)
from tile_assets._src.schema.runs import owners, runs
from tile_assets._src.sources.dag import depths
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import table
from tile_assets._src.utils.numbers import Ints

_WEDGES_AT_ONCE = 1 << 20
_LARGEST_INT64 = float(2**63 - 1024)

_ENDS, _CONFIGS = ("edge.from", "edge.to"), ("config.config_id",)
_COLUMNS = (
    *copied("node", FILE_ID),
    Column("node_count", INT32, "Nodes, isolated ones too.", ("node.node_id",)),
    Column("edge_count", INT32, "Rows of `edge_index`, repeats included.", _ENDS),
    Column("config_count", INT32, "Configs, before any sampling.", _CONFIGS),
    Column("average_degree", FLOAT64, "Mean degree. A repeated edge counts once.", _ENDS),
    Column("average_clustering", FLOAT64, "NetworkX's `average_clustering`.", _ENDS),
    Column("longest_path", INT32, "NetworkX's `dag_longest_path_length`.", _ENDS),
    Column("root_count", INT32, "Nodes with `is_root` set.", ("node.is_root",)),
    Column("computation_count", INT32, "Computations.", ("computation.computation_id",)),
    Column("max_call_depth", INT32, "The deepest call.", ("computation.call_depth",)),
    Column("output_opcode_id", INT32, "The output's opcode number.", ("node.node_opcode",)),
    Column(
        "output_element_count",
        INT64,
        "The output's `shape_dimensions_product`.",
        ("node.shape_dimensions_product",),
    ),
    Column("max_in_degree", INT32, "The most distinct operands of one node.", _ENDS),
    Column("max_out_degree", INT32, "The most distinct consumers of one node.", _ENDS),
    Column("source_count", INT32, "Nodes with no operand.", _ENDS),
    Column("sink_count", INT32, "Nodes with no consumer.", _ENDS),
    Column("distinct_config_count", INT32, "Configs, counting identical ones once.", _CONFIGS),
)


@table(per="graph", columns=_COLUMNS, version=1, reads=["config"], joined=True)
def graph_features(
    shard: Shard, node: pl.DataFrame, edge: pl.DataFrame, computation: pl.DataFrame
) -> pl.DataFrame:
    """The size and shape of each graph, taken as directed from operand to consumer."""
    files, _ = runs(node)
    owner, edge_owner = owners(files, node), owners(files, edge)
    computation_owner = owners(files, computation)
    starts, count = np.searchsorted(owner, np.arange(len(files))), len(node)

    def total(values: NDArray[Any] | None, of: Ints = owner) -> NDArray[Any]:
        return np.bincount(of, values, minlength=len(files))

    def largest(values: NDArray[Any], of: Ints = owner) -> Ints:
        maxima = np.zeros(len(files), np.int64)
        np.maximum.at(maxima, of, values.astype(np.int64))
        return maxima

    # A DiGraph keeps one of each repeated edge.
    operands, consumers = (edge[end].to_numpy() + starts[edge_owner] for end in ("to", "from"))
    tails, heads = np.divmod(np.unique(operands * count + consumers), max(count, 1))
    in_degree, out_degree = (np.bincount(ends, minlength=count) for ends in (heads, tails))
    degree = in_degree + out_degree
    # With no cycle, no pair has edges both ways, and directed clustering reduces to this.
    clustering = _triangles(tails, heads, degree) / np.maximum(degree * (degree - 1), 1)
    output = node.filter("is_output")
    elements = output["shape_dimensions_product"].to_numpy().astype(np.float64)
    node_count = total(None)
    columns = {
        "file_id": files,
        "node_count": node_count,
        "edge_count": total(None, edge_owner),
        "config_count": [shard.files[name].configs for name in files],
        "average_degree": total(degree) / node_count,
        "average_clustering": total(clustering) / node_count,
        "longest_path": largest(depths(count, tails, heads)),
        "root_count": total(node["is_root"].to_numpy() != 0),
        "computation_count": total(None, computation_owner),
        "max_call_depth": largest(computation["call_depth"].to_numpy(), computation_owner),
        "output_opcode_id": opcode_ids(output["node_opcode"]),
        "output_element_count": elements.clip(-_LARGEST_INT64, _LARGEST_INT64),
        "max_in_degree": largest(in_degree),
        "max_out_degree": largest(out_degree),
        "source_count": total(in_degree == 0),
        "sink_count": total(out_degree == 0),
        "distinct_config_count": [shard.files[name].distinct_configs for name in files],
    }
    return pl.DataFrame(columns).cast({column.name: column.dtype for column in _COLUMNS})


def _triangles(tails: Ints, heads: Ints, degree: Ints) -> Ints:
    """Count the triangles that each node is in, in O(edges ** 1.5) time and O(edges) memory.

    Every edge is turned towards its busier end, so that a hub never has its neighbours paired up.
    """
    count = len(degree)
    rank = np.argsort(np.argsort(degree, kind="stable"))
    ends = rank[tails], rank[heads]
    edges = np.sort(np.minimum(*ends) * count + np.maximum(*ends))
    low, high = np.divmod(edges, max(count, 1))
    # Each edge forms a wedge with every later edge from the same node.
    later = np.searchsorted(low, low, side="right") - np.arange(len(low)) - 1
    batch = np.cumsum(later) // _WEDGES_AT_ONCE
    triangles = np.zeros(count, np.int64)
    for indices in np.split(np.arange(len(low)), np.flatnonzero(np.diff(batch)) + 1):
        sizes = later[indices]
        first = np.repeat(indices, sizes)
        second = first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        closing = high[first] * count + high[second]
        closed = edges[np.searchsorted(edges, closing).clip(max=len(edges) - 1)] == closing
        for corner in (low[first], high[first], high[second]):
            triangles += np.bincount(corner[closed], minlength=count)
    return triangles[rank]
