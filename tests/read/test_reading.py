import networkx as nx
import numpy as np
import polars as pl
import pytest

from tests.building import build, build_part, stored_copy
from tests.needs import real_files
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import Batches, TileAssetsError, load_arrays, load_graph, scan

QUERIES = {
    "head": lambda rows: rows.head(100),
    "slice": lambda rows: rows.slice(1000, 7),
    "count": lambda rows: rows.select(pl.len()),
    "columns": lambda rows: rows.select("node_count", "label"),
    "filter, then head": lambda rows: rows.filter(pl.col("config_id") > 60).head(30),
    "head, then filter": lambda rows: rows.head(200).filter(pl.col("node_count") > 30),
    "graph filter": lambda rows: rows.filter(pl.col("node_count") > 40).select("config_id").head(9),
    "nothing": lambda rows: rows.filter(file_id="absent"),
}


@pytest.mark.parametrize("query", QUERIES)
@pytest.mark.parametrize("collection", ["tile_xla", "layout_nlp_random"])
def test_examples_answer_lazy_queries_as_a_frame_in_memory_does(sample_out, query, collection):
    lazy = scan("examples", "train", collection, sample_out)
    assert QUERIES[query](lazy).collect().equals(QUERIES[query](lazy.collect().lazy()).collect())


@pytest.mark.slow
def test_a_preview_and_a_lookup_read_one_shard(source, out, small_shards):
    build(tile_source(source, 6), out)
    for table in ("config", "node"):
        stored_copy(sorted(out.glob(f"tile_xla/{table}/*/*"))[1]).write_bytes(b"unreadable")
    assert scan("examples", "train", out=out).head(5).collect().shape == (5, 304)
    assert scan("examples", "train", out=out).filter(file_id="train_005").collect().height == 12
    assert (
        scan("examples", "train", out=out).head(9).filter(file_id="train_005").collect().height == 0
    )
    with pytest.raises(TileAssetsError, match=r"is damaged.*tile-assets build"):
        load_arrays("train_002", out=out)
    assert len(load_arrays("train_004.npz", out=out)["node_feat"]) == 6


@pytest.mark.slow
def test_chosen_configs_come_in_the_order_given(source, out, monkeypatch):
    monkeypatch.setattr("tile_assets._src.sources.layout_encoder._BATCH_CODES", 3 * 4)
    layouts, tiles = layout_arrays(configs=12), tile_arrays(5)
    save(layout_path(source, "x"), layouts)
    save(tile_path(tile_source(source), "x"), tiles)
    build(source, out)
    for configs in ([11, 0, 11], slice(1, 3), []):
        for collection, arrays in (("layout_xla_random", layouts), ("tile_xla", tiles)):
            loaded = load_arrays("x", "train", collection, out, configs=configs)
            for key, array in arrays.items():
                per_config = key.startswith("config") or key == "node_config_feat"
                assert np.array_equal(loaded[key], array[configs] if per_config else array)
    with pytest.raises(TileAssetsError, match="no config 12"):
        load_arrays("x", out=out, configs=[12])


@pytest.mark.parametrize("hops", [0, 1, 3])
@pytest.mark.slow
def test_hops_prunes_a_real_program_to_the_surroundings_of_configurable_nodes(real_out, hops):
    with np.load(real_files() / "npz/layout/xla/default/train/unet3d.npz") as arrays:
        whole, ids = (
            nx.DiGraph(arrays["edge_index"][:, ::-1].tolist()),
            arrays["node_config_ids"].tolist(),
        )
    near = nx.multi_source_dijkstra_path_length(whole.to_undirected(), ids, cutoff=hops)
    pruned = load_graph("unet3d", "train", "layout_xla_default", real_out, hops=hops)
    assert set(pruned) == set(near)
    assert set(pruned.edges) == set(whole.subgraph(near).edges)


@pytest.mark.slow
def test_a_graph_keeps_isolated_nodes(source, out):
    save(tile_path(source, "x"), tile_arrays(edge_index=np.array([[5, 0]])))
    build(source, out)
    graph = load_graph("x", out=out)
    assert (list(graph), list(graph.edges)) == ([0, 1, 2, 3, 4, 5], [(0, 5)])


@pytest.mark.slow
def test_mistakes_get_a_way_out(source, out, tmp_path):
    save(tile_path(tile_source(source), "train_000", "valid"), tile_arrays())
    build(source, out)
    for mistake, message in [
        (lambda: scan("trainig", out=out), "Did you mean training"),
        (lambda: scan("node", "dev", out=out), "Use train, valid, test"),
        (lambda: scan("node", "test", out=out), "not built for test, only for train and valid"),
        (lambda: scan("node", collection="tile", out=out), "Use tile_xla"),
        (lambda: scan("node", out=tmp_path / "none"), "Run `tile-assets build`"),
        (lambda: load_arrays("trian_001", out=out), "Did you mean train_001"),
        (
            lambda: load_arrays("train_000", out=out),
            "--split train; --collection tile_xla --split valid",
        ),
        (lambda: load_graph("train_001", out=out, hops=1), "name a layout collection"),
        (lambda: load_arrays(0, out=out), "file_id is 0"),
        (lambda: load_arrays("train_001", out=out, configs=64), r"configs is 64.*slice\(64\)"),
        (lambda: load_arrays("train_001", out=out, configs=slice("a")), "whole config ids"),
        (lambda: load_arrays("train_001", out=out, configs=[[1], [2, 3]]), "whole config ids"),
        (lambda: load_arrays("train_001", None, "layout_xla_random", out), "tile_xla train has it"),
        (lambda: load_arrays("train_001", "valid", out=out), "but tile_xla train has it"),
        (lambda: load_graph("x", None, "layout_xla_random", out, hops="1"), "hops is '1'"),
        (lambda: scan(["node"], out=out), "There is no table"),
        (lambda: scan("node", [["train"]], out=out), "There is no split"),
        (lambda: scan("node", collection=None, out=out), "There is no collection"),
        (lambda: scan("node", out=5), "5 is not a path"),
        (lambda: scan("node", out="nosuch://bucket/tables"), "not a known scheme"),
        (lambda: scan("node", out=out, snapshot=1.5), "number or its tag"),
        (lambda: Batches.from_table(out=out, batchsize=3), "Did you mean batch_size"),
        (lambda: Batches.from_table(split=None, out=out), "There is no split"),
    ]:
        with pytest.raises(TileAssetsError, match=message):
            mistake()
    save(tile_path(source, "train_001"), tile_arrays(nodes=9))
    build_part(None, out, "train", tables=["node"])
    with pytest.raises(TileAssetsError, match="older than their inputs"):
        scan("examples", "train", out=out)


def test_scan_finds_files_by_id_in_a_table_that_is_behind_the_file_table(source, out, small_shards):
    build(tile_source(source, 4), out)
    for number in range(8):  # Enough to divide the first shard, which renumbers the second.
        save(tile_path(source, f"new_{number}"), tile_arrays(50 + number))
    build_part(source, out, "train", tables=["file"])
    whole = scan("training", "train", out=out).collect()
    assert whole["file_id"].n_unique() == 4
    for (file_id,), rows in whole.group_by("file_id"):
        assert scan("training", "train", out=out, files=[file_id]).collect().equals(rows)


def test_scan_finds_a_file_whose_shard_has_the_name_of_another_in_the_file_table(
    source, out, small_shards
):
    build(tile_source(source, 8), out)
    for number in range(1, 8):
        tile_path(source, f"train_{number:03}").unlink()
    build_part(source, out, "train", tables=["file"])
    for number in range(7):  # There are four shards again, and train_000 is now in the last.
        save(tile_path(source, f"new_{number}"), tile_arrays(50 + number))
    build_part(source, out, "train", tables=["file"])
    rows = scan("training", "train", out=out, files=["train_000"]).collect()
    assert len(rows) == len(tile_arrays()["config_runtime"])
