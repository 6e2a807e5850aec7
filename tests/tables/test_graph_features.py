import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.npz_files import graph_arrays
from tile_assets._src.kinds import KINDS
from tile_assets._src.schema.graph import FileMetadata, Graph
from tile_assets._src.schema.settings import Settings
from tile_assets._src.tables import graph_features as graph_stats
from tile_assets._src.tables.inputs import Graphs, Shard
from tile_assets._src.tables.registry import tables_of

pytestmark = pytest.mark.slow


def features(*shapes):
    graphs = {
        str(index): Graph(**graph_arrays(["add"] * count, edges, [count - 1]))
        for index, (count, edges) in enumerate(shapes)
    }
    kind, files = KINDS["tile"], dict.fromkeys(graphs, FileMetadata(None, 0))
    tables = tables_of(kind)
    frames = {name: tables[name](Graphs(kind, graphs)) for name in ("node", "edge", "computation")}
    shard = Shard(kind, tables, Settings(), "train", {}, files, frames)
    return shard.make(tables["graph_features"]).to_dicts()


@st.composite
def dags(draw):
    order = draw(st.permutations(range(draw(st.integers(1, 12)))))
    pairs = draw(st.lists(st.tuples(*[st.integers(0, len(order) - 1)] * 2), max_size=50))
    return len(order), [
        (order[max(pair)], order[min(pair)]) for pair in pairs if pair[0] != pair[1]
    ]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(dags(), min_size=1, max_size=4), st.sampled_from([3, 1 << 20]))
def test_a_shard_of_random_dags_agrees_with_networkx(shapes, wedges):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph_stats, "_WEDGES_AT_ONCE", wedges)
        rows = features(*shapes)
    for (count, edges), row in zip(shapes, rows, strict=True):
        graph = nx.empty_graph(count, nx.DiGraph)
        graph.add_edges_from(edge[::-1] for edge in edges)
        assert row["edge_count"] == len(edges)
        assert row["average_degree"] == np.mean([degree for _, degree in graph.degree])
        assert row["average_clustering"] == pytest.approx(nx.average_clustering(graph), rel=1e-12)
        assert row["longest_path"] == nx.dag_longest_path_length(graph)
        assert row["max_in_degree"] == max(degree for _, degree in graph.in_degree)
        assert row["sink_count"] == sum(not degree for _, degree in graph.out_degree)


def test_a_chain_of_45000_nodes_that_all_feed_one_hub():
    hub = 45_000
    edges = [(node + 1, node) for node in range(hub - 1)] + [(hub, node) for node in range(hub)]
    (row,) = features((hub + 1, edges))
    # The ends are in one triangle with two neighbours, the others in two with three.
    clustering = 2 * (1 / 2) + (hub - 2) * (2 / 6) + 1 / hub
    assert (row["longest_path"], row["max_in_degree"]) == (hub, hub)
    assert row["average_clustering"] == pytest.approx(clustering / (hub + 1))
