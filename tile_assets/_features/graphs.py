"""One file's rows as a NetworkX graph."""

from typing import TYPE_CHECKING

import networkx as nx
import polars as pl

from tile_assets._features.arrays import feature_matrix
from tile_assets._schema.names import DIMENSIONS, ELEMENT_TYPES, TYPE_PREFIX

if TYPE_CHECKING:
    DiGraph = nx.DiGraph[int]
else:
    DiGraph = nx.DiGraph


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


def near_configurable(graph: DiGraph, hops: int) -> DiGraph:
    """The configurable nodes, and those within `hops` edges of one in either direction."""
    kept = frontier = {node for node in graph if graph.nodes[node]["is_configurable"]}
    for _ in range(min(hops, len(graph))):
        frontier = {other for node in frontier for other in nx.all_neighbors(graph, node)} - kept
        kept.update(frontier)
    pruned = graph.copy()
    pruned.remove_nodes_from(set(graph) - kept)
    return pruned
