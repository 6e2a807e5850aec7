"""`load_graph`: one file's graph, from the tables."""

import os

from tile_assets._errors import TileAssetsError
from tile_assets._features.graphs import DiGraph, graph_from_rows, near_configurable
from tile_assets._reading.lookup import find_file
from tile_assets._schema.collections import collection_named
from tile_assets._store.output import Output


def load_graph(
    file_id: str,
    split: str | None = None,
    collection: str = "tile_xla",
    out: str | os.PathLike[str] | None = None,
    *,
    hops: int | None = None,
) -> DiGraph:
    """A file's graph, with every node, and edges from operand to consumer.

    Nodes have `opcode`, `element_type`, `shape`, `computation_id`, `is_root` and `is_output`, and
    in a layout collection `is_configurable`. Edges have `is_call`. `hops` keeps only the
    configurable nodes and those within that many edges, under their original ids.
    """
    found = collection_named(collection)
    if hops is not None and found.kind != "layout":
        raise TileAssetsError(
            f"hops counts from configurable nodes, and {collection} has none. "
            "Leave it out, or name a layout collection."
        )
    if hops is not None and hops < 0:
        raise TileAssetsError(f"hops is {hops}. Give 0 or more.")
    with find_file(Output.at(out), [found], split, file_id) as file:
        graph = graph_from_rows(file.rows("node"), file.rows("edge"))
    graph.graph.update(file_id=file.file_id, split=file.split, collection=collection)
    return graph if hops is None else near_configurable(graph, hops)
