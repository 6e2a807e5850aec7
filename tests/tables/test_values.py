"""Every value of every table, against plain NumPy and NetworkX."""

import csv
import hashlib
import re

import duckdb
import networkx as nx
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from tests.needs import ROOT, SAMPLE, real_files
from tile_assets import load_arrays, scan
from tile_assets._src.kinds import kind_of
from tile_assets._src.tables.registry import tables_of

pytestmark = pytest.mark.slow

with (ROOT / "tile_assets/_src/schema/names.csv").open() as listing:
    NAMES = {}
    for entry in csv.DictReader(listing):
        NAMES.setdefault(entry["kind"], []).append(entry["name"])


@pytest.fixture(scope="module", params=["sample", pytest.param("real", marks=pytest.mark.slow)])
def built(request):
    source = SAMPLE if request.param == "sample" else real_files() / "npz"
    return source, request.getfixturevalue(f"{request.param}_out")


def each_file(built, kind):
    source, out = built
    frames = {}
    for path in sorted(source.glob(f"{kind}/**/*.npz")):
        *folders, split = path.parent.relative_to(source).parts
        collection = "_".join(folders)
        if (collection, split) not in frames:
            names = [name for name in tables_of(kind_of(collection)) if name != "column_stats"] + [
                "examples"
            ]
            frames[collection, split] = {
                name: scan(name, split, collection, out).collect() for name in names
            }
        with np.load(path) as arrays:
            rows = {
                name: frame.filter(file_id=path.stem)
                for name, frame in frames[collection, split].items()
            }
            yield path, dict(arrays), rows, (path.stem, split, collection, out)


def test_the_names_are_the_official_ones():
    official = real_files().parent / "names.csv"
    assert (ROOT / "tile_assets/_src/schema/names.csv").read_text() == official.read_text()


@pytest.mark.parametrize("kind", ["tile", "layout"])
def test_graph_tables(built, kind):
    checked = 0
    for path, arrays, rows, address in each_file(built, kind):
        features, opcodes, edges = arrays["node_feat"], arrays["node_opcode"], arrays["edge_index"]
        hashed = re.fullmatch("[0-9a-f]{32}", path.stem)
        assert rows["file"].row(0)[:5] == (
            path.stem,
            None if hashed else path.stem if kind == "layout" else path.stem.rsplit("_", 1)[0],
            "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest(),
            path.stat().st_size,
            None,
        )
        node = rows["node"]
        assert node["node_id"].to_list() == list(range(len(opcodes)))
        assert node["node_opcode"].to_list() == [NAMES["node_opcode"][code] for code in opcodes]
        assert np.array_equal(node[NAMES["node_feat"]], features)
        assert np.array_equal(rows["edge"]["from", "to"], edges)
        assert rows["opcode_counts"].drop("file_id").row(0, named=True) == {
            "opcode_" + name.replace("-", "_"): (opcodes == code).sum()
            for code, name in enumerate(NAMES["node_opcode"])
        }
        assert np.array_equal(
            rows["node_sums"][NAMES["node_feat"]].row(0), features.astype("f8").sum(0)
        )

        graph = nx.DiGraph()
        graph.add_nodes_from(range(len(opcodes)))
        graph.add_edges_from(edges[:, ::-1].tolist())
        inward, outward = (
            [degree for _, degree in view] for view in (graph.in_degree, graph.out_degree)
        )
        configs = arrays["config_feat" if kind == "tile" else "node_config_feat"]
        depths = check_computations(arrays, rows)
        assert rows["graph_features"].row(0, named=True) == {
            "file_id": path.stem,
            "node_count": len(opcodes),
            "edge_count": len(edges),
            "config_count": len(configs),
            "average_degree": np.mean([degree for _, degree in graph.degree]),
            "average_clustering": pytest.approx(nx.average_clustering(graph), rel=1e-12),
            "longest_path": nx.dag_longest_path_length(graph),
            "root_count": features[:, 0].sum(),
            "computation_count": features[:, 0].sum(),
            "max_call_depth": max(depths),
            "output_opcode_id": opcodes[-1],
            "output_element_count": features[-1, 28],
            "max_in_degree": max(inward),
            "max_out_degree": max(outward),
            "source_count": inward.count(0),
            "sink_count": outward.count(0),
            "distinct_config_count": len({config.tobytes() for config in configs}),
        }
        loaded = load_arrays(*address)
        assert loaded.keys() == arrays.keys()
        for key, array in arrays.items():
            assert (loaded[key].dtype, loaded[key].shape) == (array.dtype, array.shape)
            assert np.array_equal(loaded[key], array)
        checked += 1
    assert checked >= 6


def check_computations(arrays, rows):
    node, edge, computation = rows["node"], rows["edge"], rows["computation"]
    owner, roots = node["computation_id"].to_numpy(), np.flatnonzero(arrays["node_feat"][:, 0])
    assert set(np.diff(owner)) <= {0, 1}
    assert (
        owner[roots].tolist()
        == list(range(owner[-1] + 1))
        == computation["computation_id"].to_list()
    )
    assert computation["root_node"].to_list() == roots.tolist()
    assert computation["node_count"].to_list() == np.bincount(owner).tolist()
    firsts = np.flatnonzero(np.diff(owner, prepend=-1))
    assert computation["first_node"].to_list() == firsts.tolist()
    assert set(arrays.get("node_splits", [[]])[0]) <= {*firsts, len(owner)}

    consumers, operands = arrays["edge_index"].T
    crossing = owner[consumers] != owner[operands]
    assert edge["is_call"].to_list() == crossing.tolist()
    assert set(operands[crossing]) <= set(roots)
    callers = {NAMES["node_opcode"][code] for code in arrays["node_opcode"][consumers[crossing]]}
    assert callers <= {
        "fusion",
        "reduce",
        "while",
        "sort",
        "scatter",
        "all-reduce",
        "reduce-window",
        "select-and-scatter",
    }

    calls = nx.DiGraph(zip(owner[consumers[crossing]], owner[operands[crossing]], strict=True))
    depths = [0] * len(roots)
    for callee in nx.topological_sort(calls):
        depths[callee] = max((depths[caller] + 1 for caller in calls.pred[callee]), default=0)
    assert computation["call_depth"].to_list() == depths
    assert computation["is_entry"].arg_true().to_list() == [len(roots) - 1]
    assert node["is_output"].arg_true().to_list() == [roots[-1]]
    return depths


@pytest.mark.parametrize("kind", ["tile", "layout"])
def test_config_tables(built, kind):
    for _, arrays, rows, _ in each_file(built, kind):
        runtime, config, examples = arrays["config_runtime"], rows["config"], rows["examples"]
        assert (
            config["config_id"].to_list()
            == examples["config_id"].to_list()
            == list(range(len(runtime)))
        )
        assert np.array_equal(config["config_runtime"], runtime)
        if kind == "tile":
            divisor = arrays["config_runtime_normalizers"]
            assert np.array_equal(config["config_runtime_normalizers"], divisor)
            assert np.array_equal(config[NAMES["config_feat"]], arrays["config_feat"])
            assert np.array_equal(examples[NAMES["config_feat"]], arrays["config_feat"])
        else:
            divisor = runtime.min()
            assert config["layouts"].to_list() == [
                c.astype("i1").tobytes() for c in arrays["node_config_feat"]
            ]
            assert rows["node"]["is_configurable"].arg_true().to_list() == sorted(
                arrays["node_config_ids"]
            )
            assert np.array_equal(
                examples["auto_share"], (arrays["node_config_feat"] == -1).all(2).mean(1)
            )
        assert examples["label"].to_list() == (
            (runtime / divisor).tolist() if runtime.any() else [None] * len(runtime)
        )
        for table in ("opcode_counts", "node_sums", "graph_features"):
            assert examples[rows[table].columns].unique().equals(rows[table])

        chosen = rows["training"]["config_id"]
        assert chosen.n_unique() == len(chosen) == min(500, len(runtime))
        assert rows["training"].equals(examples[chosen])


def test_column_stats_describe_train_alone(built):
    for collection in ("tile_xla", "layout_xla_random"):
        train = scan("training", "train", collection, built[1]).collect()
        stats = scan("column_stats", None, collection, built[1]).collect()
        assert stats["column"].to_list() == train.columns[2:]
        for name, count, low, high, mean, std, constant, split in stats.rows():
            values = train[name].to_numpy().astype("f8")
            assert (count, low, high, split) == (len(values), values.min(), values.max(), "train")
            assert constant == (len(set(values)) == 1)
            assert mean == pytest.approx(values.mean(), rel=1e-12)
            assert std == pytest.approx(values.std(), rel=1e-5, abs=1e-12 * abs(mean))


def test_polars_pyarrow_and_duckdb_open_every_table_unaided(built):
    folders = sorted(built[1].glob("[!_]*/*"))
    assert len(folders) >= 39
    for folder in folders:
        declared = tables_of(kind_of(folder.parent.name))[folder.name].schema
        polars, arrow = pl.read_parquet(folder), pq.read_table(folder)
        duck = duckdb.sql("from read_parquet($1)", params=[f"{folder}/*/*.parquet"])
        assert polars.drop("split").schema == declared
        assert polars.columns == arrow.column_names == duck.columns == [*declared, "split"]
        first = polars.to_series().sort().to_list()
        assert (
            first
            == sorted(arrow[0].to_pylist())
            == sorted(row[0] for row in duck.select("#1").fetchall())
        )
        assert {path.suffix for path in folder.rglob("*") if path.is_file()} == {".parquet"}
