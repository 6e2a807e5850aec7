"""`load_graph`: one file's rows as a NetworkX graph."""

from __future__ import annotations  # So that `help` shows them as they are written.

from typing import TYPE_CHECKING

import networkx as nx

from tile_assets._src.read.lookup import find_file
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.read.shard_arrays import checked_hops
from tile_assets._src.schema.collections import Collection
from tile_assets._src.schema.names import (
    DIMENSIONS,
    ELEMENT_TYPES,
    NODE_FEATURES,
    OPCODES,
    TYPE_PREFIX,
)
from tile_assets._src.storage.uri import Location
from tile_assets._src.utils.numbers import Arrays

_TYPE_FLAGS = [NODE_FEATURES.index(TYPE_PREFIX + name) for name in ELEMENT_TYPES]
_DIMENSIONS = [NODE_FEATURES.index(name) for name in DIMENSIONS]
_IS_ROOT = NODE_FEATURES.index("is_root")

if TYPE_CHECKING:
    DiGraph = nx.DiGraph[int]
else:
    DiGraph = nx.DiGraph


def load_graph(
    file_id: str,
    split: str | None = None,
    collection: str = "tile_xla",
    out: Location | None = None,
    *,
    hops: int | None = None,
    snapshot: int | str | None = None,
) -> DiGraph:
    """Return a file's graph, with every node, and edges from operand to consumer.

    Nodes have `opcode`, `element_type`, `shape`, `computation_id`, `is_root` and `is_output`, and
    in a layout collection `is_configurable`. Edges have `is_call`. `hops` keeps only the
    configurable nodes and those within that many edges, under their original ids.
    """
    hops = checked_hops(hops, Collection(collection).name)
    file = find_file(open_snapshot(out, snapshot), [collection], split, file_id)
    graph = as_digraph(file.arrays("node", "edge", hops=hops).graphs.read_or_compute(file.file_id))
    graph.graph.update(file_id=file.file_id, split=file.shard.split, collection=collection)
    return graph


def as_digraph(arrays: Arrays) -> DiGraph:
    """Make a NetworkX graph whose edges follow the data, from operand to consumer."""
    features, ids = arrays["node_feat"], arrays["node_id"]
    attributes = {
        "opcode": [OPCODES[number] for number in arrays["node_opcode"].tolist()],
        "element_type": [ELEMENT_TYPES[at] for at in features[:, _TYPE_FLAGS].argmax(1).tolist()],
        "shape": list(map(_shape, features[:, _DIMENSIONS].tolist())),
        "computation_id": arrays["computation_id"].tolist(),
        "is_root": (features[:, _IS_ROOT] != 0).tolist(),
        "is_output": arrays["is_output"].tolist(),
    }
    if "node_config_ids" in arrays:
        configurable = set(arrays["node_config_ids"].tolist())
        attributes["is_configurable"] = [row in configurable for row in range(len(ids))]
    graph = DiGraph()
    graph.add_nodes_from(
        (node_id, dict(zip(attributes, values, strict=True)))
        for node_id, *values in zip(ids.tolist(), *attributes.values(), strict=True)
    )
    ends = (ids[arrays[name]].tolist() for name in ("senders", "receivers"))
    graph.add_edges_from(
        (operand, consumer, {"is_call": is_call})
        for operand, consumer, is_call in zip(*ends, arrays["is_call"].tolist(), strict=True)
    )
    return graph


def _shape(dimensions: list[float]) -> tuple[int, ...]:
    while dimensions and not dimensions[-1]:
        dimensions.pop()
    return tuple(map(int, dimensions))
