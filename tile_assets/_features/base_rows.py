"""Graphs as rows of the base tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._features.computations import Computations, offsets
from tile_assets._schema.collections import Kind
from tile_assets._schema.graph import Graph, Ints
from tile_assets._schema.names import CONFIG_FEATURES, NODE_FEATURES, OPCODES


def graph_rows(
    kind: Kind, graphs: Mapping[str, Graph], found: Computations
) -> dict[str, pl.DataFrame]:
    """The `node`, `edge` and `computation` rows of at least one graph."""
    values = list(graphs.values())
    node_counts = [len(graph.node_opcode) for graph in values]
    starts = offsets(node_counts)
    computation_counts = np.bincount(found.graph)
    computation_ids = _positions(computation_counts)
    is_output = np.zeros(starts[-1], np.bool_)
    is_output[found.root[found.is_entry]] = True

    node = pl.DataFrame(
        {
            "file_id": _repeated(graphs, node_counts),
            "node_id": _positions(node_counts),
            "node_opcode": pl.Series(OPCODES).gather(
                np.concatenate([graph.node_opcode for graph in values])
            ),
            **_columns(NODE_FEATURES, [graph.node_feat for graph in values]),
            "computation_id": computation_ids[found.of_node],
            "is_output": is_output,
        }
    )
    if kind == "layout":
        index = np.full(starts[-1], -1, np.int32)
        for graph, start in zip(values, starts, strict=False):
            index[graph.node_config_ids + start] = np.arange(len(graph.node_config_ids))
        node = node.with_columns(
            is_configurable=pl.Series(index >= 0), layout_index=pl.Series(index).replace(-1, None)
        )

    ends = np.concatenate([graph.edge_index for graph in values]).astype(np.int32)
    edge = {
        "file_id": _repeated(graphs, [len(graph.edge_index) for graph in values]),
        "from": ends[:, 0],
        "to": ends[:, 1],
        "is_call": found.is_call,
    }
    computation = {
        "file_id": _repeated(graphs, computation_counts),
        "computation_id": computation_ids,
        "first_node": (found.first - starts[found.graph]).astype(np.int32),
        "node_count": np.diff(found.first, append=starts[-1]).astype(np.int32),
        "root_node": (found.root - starts[found.graph]).astype(np.int32),
        "is_entry": found.is_entry,
        "call_depth": found.call_depth.astype(np.int32),
    }
    return {"node": node, "edge": pl.DataFrame(edge), "computation": pl.DataFrame(computation)}


def tile_config_rows(graphs: Mapping[str, Graph]) -> pl.DataFrame:
    values = list(graphs.values())
    counts = [len(graph.config_runtime) for graph in values]
    return pl.DataFrame(
        {
            "file_id": _repeated(graphs, counts),
            "config_id": _positions(counts),
            **_columns(CONFIG_FEATURES, [graph.config_feat for graph in values]),
            "config_runtime": np.concatenate([graph.config_runtime for graph in values]),
            "config_runtime_normalizers": np.concatenate(
                [graph.config_runtime_normalizers for graph in values]
            ),
        }
    )


def layout_config_rows(
    file_id: str, graph: Graph, first: int, layouts: NDArray[np.int8]
) -> pl.DataFrame:
    """The rows of consecutive configs of one file, from config `first` on."""
    end = first + len(layouts)
    return pl.DataFrame(
        {
            "file_id": pl.repeat(file_id, len(layouts), eager=True),
            "config_id": np.arange(first, end, dtype=np.int32),
            "config_runtime": graph.config_runtime[first:end],
            "layouts": pl.Series([row.tobytes() for row in layouts], dtype=pl.Binary),
        }
    )


def _repeated(graphs: Mapping[str, Graph], counts: Sequence[int] | Ints) -> pl.Series:
    return pl.Series(list(graphs)).gather(np.repeat(np.arange(len(graphs), dtype="u4"), counts))


def _positions(counts: Sequence[int] | Ints) -> NDArray[np.int32]:
    return np.concatenate([np.arange(count, dtype=np.int32) for count in counts])


def _columns(
    names: Sequence[str], matrices: Sequence[NDArray[np.float32]]
) -> dict[str, NDArray[Any]]:
    # Transposing file by file keeps each step within the cache.
    columns = np.empty((len(names), sum(map(len, matrices))), np.float32)
    np.concatenate([matrix.T for matrix in matrices], axis=1, out=columns)
    return dict(zip(names, columns, strict=True))
