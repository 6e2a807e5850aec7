"""Batches against the npz files themselves."""

from collections import defaultdict

import networkx as nx
import numpy as np
from numpy.testing import assert_array_equal

LAYOUT = "layout_xla_random"


def npz_files(source, collection, split="train"):
    folder = source.joinpath(*collection.split("_"), split)
    return {path.stem: dict(np.load(path)) for path in sorted(folder.glob("*.npz"))}


def drawn(batches):
    """The config ids of each file, in the order that they came."""
    found = defaultdict(list)
    for batch in batches:
        for name, ids in zip(batch["file_id"], batch["config_id"], strict=True):
            found[name] += ids[ids >= 0].tolist()
    return dict(found)


def assert_same(left, right):
    left, right = list(left), list(right)
    assert len(left) == len(right)
    for ours, theirs in zip(left, right, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_array_equal(ours[name], theirs[name], strict=True)


def _kept(file, hops):
    if hops is None:
        return np.arange(len(file["node_feat"]))
    graph, ids = nx.Graph(file["edge_index"].tolist()), file["node_config_ids"].tolist()
    graph.add_nodes_from(ids)
    near = nx.multi_source_dijkstra_path_length(graph, ids, cutoff=hops) if ids else {}
    return np.array(sorted(near), int)


def assert_matches_files(batch, files, hops=None):
    node = edge = config_node = 0
    for at, name in enumerate(batch["file_id"]):
        file, ids = files[name], batch["config_id"][at]
        kept, mask = _kept(file, hops), ids >= 0
        rows = slice(node, node := node + batch["n_node"][at])
        assert_array_equal(batch["node_id"][rows], kept)
        assert_array_equal(batch["node_feat"][rows], file["node_feat"][kept], strict=True)
        assert_array_equal(batch["node_opcode"][rows], file["node_opcode"][kept])
        edges = slice(edge, edge := edge + batch["n_edge"][at])
        ends = np.column_stack([batch["receivers"][edges], batch["senders"][edges]])
        assert ((rows.start <= ends) & (ends < rows.stop)).all()
        inside = np.isin(file["edge_index"], kept).all(axis=1)
        assert_array_equal(batch["node_id"][ends], file["edge_index"][inside])

        assert_array_equal(batch["config_mask"][at], mask)
        runtimes = file["config_runtime"]
        assert_array_equal(
            batch["config_runtime"][at, mask], runtimes[ids[mask]].astype(np.int64), strict=True
        )
        if runtimes.any():
            divisors = file.get("config_runtime_normalizers", runtimes.min())
            assert_array_equal(batch["label"][at, mask], (runtimes / divisors)[ids[mask]])
        assert np.isnan(batch["label"][at, ~mask if runtimes.any() else slice(None)]).all()
        if "config_feat" in file:
            assert_array_equal(
                batch["config_feat"][at, mask], file["config_feat"][ids[mask]], strict=True
            )
            assert not batch["config_feat"][at, ~mask].any()
            continue
        own = slice(config_node, config_node := config_node + batch["n_config_node"][at])
        places = batch["node_config_ids"][own]
        assert ((rows.start <= places) & (places < rows.stop)).all()
        assert_array_equal(batch["node_id"][places], file["node_config_ids"])
        layouts = batch["node_config_feat"][own].transpose(1, 0, 2)
        assert_array_equal(layouts[mask], file["node_config_feat"][ids[mask]], strict=True)
        assert (layouts[~mask] == -1).all()
    assert (node, edge) == (len(batch["node_feat"]), len(batch["senders"]))
