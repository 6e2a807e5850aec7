"""Parts of one graph's record: the nodes near a configurable one, and segments."""

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.utils.numbers import Arrays, Ints

_NODE_ROWS = ("senders", "receivers", "node_config_ids")
_PER_EDGE = ("senders", "receivers", "is_call", "edge_extra")
_PER_CONFIG_NODE = ("node_config_ids", "layout_index")


def subgraph(graph: Arrays, kept: NDArray[np.bool_]) -> Arrays:
    """Keep these nodes, the edges among them, and those of them that are configurable."""
    rows = dict.fromkeys(_PER_EDGE, kept[graph["senders"]] & kept[graph["receivers"]])
    if "node_config_ids" in graph:
        rows |= dict.fromkeys(_PER_CONFIG_NODE, kept[graph["node_config_ids"]])
    part = {
        name: values if name == "graph_extra" else values[rows.get(name, kept)]
        for name, values in graph.items()
    }
    new_row = (np.cumsum(kept) - 1).astype(np.int32)
    return part | {name: new_row[part[name]] for name in _NODE_ROWS if name in part}


def within_hops(graph: Arrays, hops: int | None) -> Arrays:
    """Keep the configurable nodes, and those within `hops` edges of them."""
    if hops is None:
        return graph
    senders, receivers = graph["senders"], graph["receivers"]
    kept = np.zeros(len(graph["node_id"]), bool)
    kept[graph["node_config_ids"]] = True
    for _ in range(hops):
        if not (crossing := kept[senders] != kept[receivers]).any():
            break
        kept[senders[crossing]] = kept[receivers[crossing]] = True
    return subgraph(graph, kept)


def segment_sizes(graph: Arrays, most_nodes: int | None) -> Ints:
    """Return a row for each segment: its nodes, their incoming edges and its configurable nodes."""
    nodes = len(graph["node_id"])
    bounds = _segment_bounds(graph["computation_id"], most_nodes) if most_nodes else [0, nodes]
    none = np.zeros(0, np.int64)
    members = np.arange(nodes), graph["receivers"], graph.get("node_config_ids", none)
    return np.stack([np.diff(np.searchsorted(np.sort(each), bounds)) for each in members], 1)


def _segment_bounds(computation_ids: NDArray[np.int32], most_nodes: int) -> list[int]:
    """Make each segment as long as possible. Cut no computation that would fit into one."""
    bounds, nodes = [0], len(computation_ids)
    while (end := bounds[-1] + most_nodes) < nodes:
        first, after = np.searchsorted(computation_ids, computation_ids[end] + np.arange(2))
        bounds.append(int(first) if after - first <= most_nodes else end)
    return [*bounds, nodes]
