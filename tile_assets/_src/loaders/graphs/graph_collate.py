"""Laying graphs one after another in a batch, and padding that to fixed shapes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.kinds.kind import ratios
from tile_assets._src.loaders.graphs.config_records import ConfigRecords
from tile_assets._src.loaders.graphs.graph_catalog import EXTRAS
from tile_assets._src.loaders.graphs.graph_scaling import Scaler
from tile_assets._src.loaders.source import Batch
from tile_assets._src.utils.numbers import Ints


class Sizes(NamedTuple):
    graphs: int
    nodes: int
    edges: int
    config_nodes: int


AXES = {
    "nodes": ("node_feat", "node_opcode", "node_id", "node_mask"),
    "edges": ("senders", "receivers", "is_call", "edge_mask"),
    "config_nodes": ("node_config_ids", "node_config_feat", "config_node_mask"),
}
"""The arrays with a row for each of these. All others have one for each graph."""
_AXIS_OF = {name: axis for axis, names in AXES.items() for name in names}
COUNTS = {"nodes": "n_node", "edges": "n_edge", "config_nodes": "n_config_node"}
ROWS_OF_NODES = ("senders", "receivers", "node_config_ids")
_FILLS = {"file_id": "", "collection": "", "label": np.nan}
_FILLS |= dict.fromkeys(("config_id", "label_rank", "node_id", "node_config_feat"), -1)


def collate(
    records: ConfigRecords, graphs: Ints, config_ids: Ints, scalers: Mapping[str, Scaler]
) -> Batch:
    """Join graphs into a batch. `config_ids` has a row for each graph, padded with -1."""
    catalog = records.catalog
    kind, mask = catalog.kind, config_ids >= 0
    file_ids, shards = catalog.file_ids[graphs], [catalog.shards[at] for at in graphs.tolist()]
    taken = [row[:count] for row, count in zip(config_ids, mask.sum(1).tolist(), strict=True)]
    nodes, edges = catalog.nodes[graphs], catalog.edges[graphs]
    config_nodes, first_rows = catalog.config_nodes[graphs], np.cumsum(nodes) - nodes
    scale = scalers.get(kind.config_array)
    measured = np.zeros((*mask.shape, 3), np.int64)
    # One at a time, since a record is as large as all of its graph's choices.
    coded = map(records.read, graphs.tolist(), taken, measured)
    configs = kind.batch_configs(coded, config_nodes, mask, scale)
    joined = records.joined_graphs(graphs.tolist())
    shifts = np.repeat(first_rows, edges)
    batch = {
        "file_id": file_ids,
        "collection": catalog.collections[graphs],
        "n_node": nodes,
        "n_edge": edges,
        "node_feat": joined["node_feat"],
        "node_opcode": joined["node_opcode"].astype(np.int64),
        "node_id": joined["node_id"].astype(np.int64),
        "senders": joined["senders"] + shifts,
        "receivers": joined["receivers"] + shifts,
        "is_call": joined["is_call"],
        "config_id": config_ids,
        "config_mask": mask,
        "config_runtime": measured[..., 0].copy(),
        "label": ratios(measured[..., 0], measured[..., 1]),
        "label_rank": np.where(measured[..., 0] > 0, measured[..., 2], -1).astype(np.int32),
    }
    if kind.has_config_nodes:
        batch["n_config_node"] = config_nodes
        batch["node_config_ids"] = joined["node_config_ids"] + np.repeat(first_rows, config_nodes)
    places = zip(shards, file_ids, taken, strict=True)
    extras = [shard.extras.read(name, ids) for shard, name, ids in places if shard.features]
    for per in extras[0] if extras else ():
        rows = np.concatenate([each[per] for each in extras])
        if not scalers or EXTRAS[per] in scalers:  # A scaling decides which features there are.
            batch[EXTRAS[per]] = _spread(rows, mask) if per == "config" else rows
    batch |= {name: scale(batch[name]) for name, scale in scalers.items() if name in batch}
    return batch | {kind.config_array: configs}


def _spread(rows: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[Any]:
    spread = np.zeros((*mask.shape, rows.shape[1]), rows.dtype)
    spread[mask] = rows
    return spread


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
