"""Laying graphs one after another in a batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.kinds.kind import Kind, ratios
from tile_assets._src.loaders.graphs.cached_records import GraphRecords
from tile_assets._src.loaders.graphs.graph_scaling import Scaler
from tile_assets._src.loaders.source import Batch
from tile_assets._src.read.array_cache import joined as joined_records
from tile_assets._src.read.coded_configs import as_coded
from tile_assets._src.read.feature_arrays import EXTRAS
from tile_assets._src.read.subgraphs import subgraph
from tile_assets._src.utils.numbers import Arrays, Ints

Scalers = Mapping[str, Scaler]


class _Joined(NamedTuple):
    """The nodes and edges of a batch's graphs, and how many each graph has."""

    arrays: Arrays
    nodes: Ints
    edges: Ints
    config_nodes: Ints
    layout_indices: Sequence[Ints | None]
    """Those of each graph's configurable nodes that are kept. None stands for all."""


def collate(
    records: GraphRecords,
    graphs: Ints,
    config_ids: Ints,
    scalers: Scalers,
    segments: Ints | None = None,
) -> Batch:
    """Join graphs into a batch. `config_ids` and `segments` have a row for each graph.

    `config_ids` is padded with -1.
    """
    catalog = records.catalog
    joined = _whole(records, graphs) if segments is None else _cut(records, graphs, segments)
    batch = {"file_id": catalog.file_ids[graphs], "collection": catalog.collections[graphs]}
    batch |= _graph_arrays(joined, catalog.kind)
    batch |= {name: scale(batch[name]) for name, scale in scalers.items() if name in batch}
    batch |= _config_arrays(records, graphs.tolist(), config_ids, joined, scalers)
    # A scaling decides which features there are.
    unscaled = set(EXTRAS.values()) - set(scalers) if scalers else ()
    return {name: values for name, values in batch.items() if name not in unscaled}


def _whole(records: GraphRecords, graphs: Ints) -> _Joined:
    catalog, arrays = records.catalog, records.joined_graphs(graphs.tolist())
    if catalog.shards[0].segment_nodes:
        ids = [_segment_ids(catalog.segment_nodes[graph]) for graph in graphs]
        arrays["segment_id"] = np.concatenate(ids)
    counts = catalog.nodes[graphs], catalog.edges[graphs], catalog.config_nodes[graphs]
    return _Joined(arrays, *counts, [None] * len(graphs))


def _cut(records: GraphRecords, graphs: Ints, segments: Ints) -> _Joined:
    parts = []
    for graph, chosen in zip(graphs.tolist(), segments, strict=True):
        record = records.graph(graph)
        record["segment_id"] = _segment_ids(records.catalog.segment_nodes[graph])
        if "node_config_ids" in record:
            record["layout_index"] = np.arange(len(record["node_config_ids"]))
        parts.append(subgraph(record, np.isin(record["segment_id"], chosen)))
    nodes, edges, config_nodes = (
        np.array([len(part.get(name, ())) for part in parts])
        for name in ("node_id", "senders", "node_config_ids")
    )
    indices = [part.pop("layout_index", None) for part in parts]
    return _Joined(joined_records(parts), nodes, edges, config_nodes, indices)


def _segment_ids(nodes: Ints) -> Ints:
    return np.repeat(np.arange(len(nodes)), nodes)


def _graph_arrays(joined: _Joined, kind: Kind) -> Arrays:
    arrays, first_rows = dict(joined.arrays), np.cumsum(joined.nodes) - joined.nodes
    del arrays["is_output"]
    for name in ("node_opcode", "node_id", "computation_id"):
        arrays[name] = arrays[name].astype(np.int64)
    shifts = np.repeat(first_rows, joined.edges)
    arrays |= {name: arrays[name] + shifts for name in ("senders", "receivers")}
    if kind.has_config_nodes:
        shifts = np.repeat(first_rows, joined.config_nodes)
        arrays["node_config_ids"] = arrays["node_config_ids"] + shifts
        arrays["n_config_node"] = joined.config_nodes
    return {"n_node": joined.nodes, "n_edge": joined.edges, **arrays}


def _config_arrays(
    records: GraphRecords, graphs: list[int], config_ids: Ints, joined: _Joined, scalers: Scalers
) -> Arrays:
    kind, mask = records.catalog.kind, config_ids >= 0
    shards = [records.catalog.shards[graph] for graph in graphs]
    taken = [row[:count] for row, count in zip(config_ids, mask.sum(1).tolist(), strict=True)]
    measured, weights = np.zeros((*mask.shape, 3), np.int64), np.zeros(mask.shape, np.float32)

    def coded(at: int) -> Arrays:
        record = as_coded(records.of_configs(shards[at].configs, graphs[at], taken[at]))
        if cache := shards[at].curated:
            record |= records.of_configs(cache, graphs[at], taken[at])
            weights[at, : len(taken[at])] = record["weight"]
        measured[at, : len(taken[at])] = record["measured"]
        if (kept := joined.layout_indices[at]) is not None:
            record["codes"] = record["codes"][:, kept]
        return record

    # One at a time, since a record is as large as all of its graph's choices.
    each_graph = map(coded, range(len(graphs)))
    scale = scalers.get(kind.config_array)
    configs = kind.batch_configs(each_graph, joined.config_nodes, mask, scale)
    runtimes, divisors, ranks = np.moveaxis(measured, 2, 0)
    return {
        "config_id": config_ids,
        "config_mask": mask,
        "config_runtime": runtimes.copy(),
        "label": ratios(runtimes, divisors),
        "label_rank": np.where(runtimes > 0, ranks, -1).astype(np.int32),
        **({"weight": weights} if shards[0].curation else {}),
        kind.config_array: configs,
        **_config_extras(records, graphs, taken, mask, joined, scalers),
    }


def _config_extras(
    records: GraphRecords,
    graphs: list[int],
    taken: Sequence[Ints],
    mask: NDArray[np.bool_],
    joined: _Joined,
    scalers: Scalers,
) -> Arrays:
    """Return the features of configs and of choices. They are 0 where there is no config."""
    shards = [records.catalog.shards[graph] for graph in graphs]
    found = [
        records.of_configs(shard.config_extras, graph, configs)
        for shard, graph, configs in zip(shards, graphs, taken, strict=True)
        if shard.config_extras
    ]
    arrays = {}
    if "config" in shards[0].features:
        rows = np.concatenate([each["config_extra"] for each in found])
        rows = scalers.get("config_extra", np.asarray)(rows)
        arrays["config_extra"] = np.zeros((*mask.shape, rows.shape[1]), np.float32)
        arrays["config_extra"][mask] = rows
    if "choice" in shards[0].features:
        tables = [scalers.get("choice_extra", np.asarray)(each["choice_extra"]) for each in found]
        shape = joined.config_nodes.sum(), mask.shape[1], tables[0].shape[1]
        arrays["choice_extra"] = np.empty(shape, np.float32)
        parts = np.split(arrays["choice_extra"], np.cumsum(joined.config_nodes)[:-1])
        for at, (table, part) in enumerate(zip(tables, parts, strict=True)):
            ids = records.of_configs(shards[at].choice_ids, graphs[at], taken[at])
            rows, kept = (
                ids["choice_id"].T + ids["first_choice"][:, None],
                joined.layout_indices[at],
            )
            table.take(rows if kept is None else rows[kept], 0, part[:, : len(taken[at])], "clip")
            part[:, len(taken[at]) :] = 0
    return arrays
