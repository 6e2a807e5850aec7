"""The axis that each array of a batch runs along, for padding it and splitting it into graphs."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tile_assets._src.loaders.source import Batch


class Sizes(NamedTuple):
    graphs: int
    nodes: int
    edges: int
    config_nodes: int


AXES = {
    "nodes": (
        *("node_feat", "node_opcode", "node_id", "computation_id", "segment_id", "node_extra"),
        "node_mask",
    ),
    "edges": ("senders", "receivers", "is_call", "edge_extra", "edge_mask"),
    "config_nodes": ("node_config_ids", "node_config_feat", "choice_extra", "config_node_mask"),
}
"""The arrays with a row for each of these. All others have one for each graph."""
_AXIS_OF = {name: axis for axis, names in AXES.items() for name in names}
COUNTS = {"nodes": "n_node", "edges": "n_edge", "config_nodes": "n_config_node"}
ROWS_OF_NODES = ("senders", "receivers", "node_config_ids")
_FILLS = {"file_id": "", "collection": "", "label": np.nan}
_FILLS |= dict.fromkeys(("config_id", "label_rank", "node_config_feat"), -1)
_FILLS |= dict.fromkeys(("node_id", "computation_id", "segment_id"), -1)


def graphs_of(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each real graph as a batch of its own. It takes tensors as well as arrays."""
    counts = {axis: batch[name].tolist() for axis, name in COUNTS.items() if name in batch}
    starts = dict.fromkeys(counts, 0)
    masks = {"graph_mask", *(names[-1] for names in AXES.values())}
    for graph in range(
        int(batch["graph_mask"].sum()) if "graph_mask" in batch else len(batch["n_node"])
    ):
        rows = {axis: slice(at, at + counts[axis][graph]) for axis, at in starts.items()}
        own = {
            name: values[rows.get(_AXIS_OF.get(name, ""), slice(graph, graph + 1))]
            for name, values in batch.items()
            if name not in masks
        }
        yield own | {name: own[name] - starts["nodes"] for name in ROWS_OF_NODES if name in own}
        starts = {axis: place.stop for axis, place in rows.items()}


def padded(batch: Batch, sizes: Sizes) -> Batch:
    """Pad a batch.

    The first spare graph owns all spare nodes, and its first node all spare edges.
    """
    graphs, nodes = len(batch["n_node"]), len(batch["node_id"])
    counted = {axis: name for axis, name in COUNTS.items() if name in batch}
    masks = {AXES[axis][-1]: np.ones(batch[name].sum(), bool) for axis, name in counted.items()}
    result = {}
    for name, values in (batch | masks | {"graph_mask": np.ones(graphs, bool)}).items():
        shape = (getattr(sizes, _AXIS_OF.get(name, "graphs")), *values.shape[1:])
        result[name] = np.empty(shape, values.dtype)
        result[name][: len(values)] = values
        result[name][len(values) :] = nodes if name in ROWS_OF_NODES else _FILLS.get(name, 0)
    for axis, name in counted.items():
        result[name][graphs] = getattr(sizes, axis) - batch[name].sum()
    return result
