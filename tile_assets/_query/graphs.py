"""`load_graph`: one file's rows as a NetworkX graph."""

from __future__ import annotations  # So that `help` shows them as they are written.

from typing import TYPE_CHECKING

import networkx as nx
import polars as pl

from tile_assets._arguments import whole
from tile_assets._errors import TileAssetsError
from tile_assets._files import Location
from tile_assets._kinds import kind_of
from tile_assets._query.lookup import find_file
from tile_assets._query.opening import open_snapshot
from tile_assets._schema.columns import feature_matrix
from tile_assets._schema.names import DIMENSIONS, ELEMENT_TYPES, TYPE_PREFIX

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
    """A file's graph, with every node, and edges from operand to consumer.

    Nodes have `opcode`, `element_type`, `shape`, `computation_id`, `is_root` and `is_output`, and
    in a layout collection `is_configurable`. Edges have `is_call`. `hops` keeps only the
    configurable nodes and those within that many edges, under their original ids.
    """
    node_columns = [column.name for column in kind_of(collection).node_columns]
    if hops is not None and "is_configurable" not in node_columns:
        raise TileAssetsError(
            f"hops counts from configurable nodes, and {collection} has none. "
            "Leave it out, or name a layout collection."
        )
    hops = None if hops is None else whole("hops", hops, 0)
    file = find_file(open_snapshot(out, snapshot), [collection], split, file_id)
    graph = graph_from_rows(file.rows("node"), file.rows("edge"))
    graph.graph.update(file_id=file.file_id, split=file.split, collection=collection)
    return graph if hops is None else _near_configurable(graph, hops)


def graph_from_rows(node: pl.DataFrame, edge: pl.DataFrame) -> DiGraph:
    """Edges run the way that data flows, from operand to consumer."""
    flags = feature_matrix(node, [TYPE_PREFIX + name for name in ELEMENT_TYPES])
    dimensions = feature_matrix(node, DIMENSIONS).tolist()
    attributes = {
        "opcode": node["node_opcode"].to_list(),
        "element_type": [ELEMENT_TYPES[index] for index in flags.argmax(axis=1)],
        "shape": list(map(_shape, dimensions)),
        "computation_id": node["computation_id"].to_list(),
        "is_root": (node["is_root"] != 0).to_list(),
        "is_output": node["is_output"].to_list(),
    }
    if "is_configurable" in node.columns:
        attributes["is_configurable"] = node["is_configurable"].to_list()
    graph = DiGraph()
    graph.add_nodes_from(
        (node_id, dict(zip(attributes, values, strict=True)))
        for node_id, *values in zip(node["node_id"], *attributes.values(), strict=True)
    )
    graph.add_edges_from(
        (operand, consumer, {"is_call": is_call})
        for operand, consumer, is_call in edge["to", "from", "is_call"].iter_rows()
    )
    return graph


def _shape(dimensions: list[float]) -> tuple[int, ...]:
    while dimensions and not dimensions[-1]:
        dimensions.pop()
    return tuple(map(int, dimensions))


def _near_configurable(graph: DiGraph, hops: int) -> DiGraph:
    """The configurable nodes, and those within `hops` edges of one in either direction."""
    kept = frontier = {node for node in graph if graph.nodes[node]["is_configurable"]}
    for _ in range(min(hops, len(graph))):
        frontier = {other for node in frontier for other in nx.all_neighbors(graph, node)} - kept
        kept.update(frontier)
    pruned = graph.copy()
    pruned.remove_nodes_from(set(graph) - kept)
    return pruned
