"""The usual notebook method: python -m benchmarks.usual NPZ_ROOT OUT

A thread pool turns each npz file into three Parquet files. Polars then aggregates them, NetworkX
describes each graph, and one join a split gives the table. Nothing is validated or reused.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import networkx as nx
import numpy as np
import polars as pl

KINDS = ("nodes", "edges", "configs")


def explode(path: Path, folder: Path) -> None:
    with np.load(path) as npz:
        frames = (
            pl.from_numpy(
                npz["node_feat"], [f"node_{i}" for i in range(140)], orient="row"
            ).with_columns(opcode=npz["node_opcode"]),
            pl.from_numpy(npz["edge_index"], ["consumer", "operand"], orient="row"),
            pl.from_numpy(
                npz["config_feat"], [f"tile_{i}" for i in range(24)], orient="row"
            ).with_columns(
                runtime=npz["config_runtime"], default=npz["config_runtime_normalizers"]
            ),
        )
    for kind, frame in zip(KINDS, frames, strict=True):
        frame.with_columns(graph=pl.lit(path.stem)).write_parquet(
            folder / kind / f"{path.stem}.parquet"
        )


def assemble(folder: Path) -> pl.DataFrame:
    nodes, edges, configs = (pl.scan_parquet(folder / kind) for kind in KINDS)
    counts = [(pl.col("opcode") == code).sum().alias(f"opcode_{code}") for code in range(121)]
    totals = nodes.group_by("graph").agg(pl.col("^node_.*$").sum(), *counts)
    shapes = []
    for (name,), rows in edges.collect().group_by("graph"):
        graph = nx.from_edgelist(rows["operand", "consumer"].rows(), nx.DiGraph)
        degree = 2 * graph.number_of_edges() / len(graph)
        shapes.append(
            (name, degree, nx.average_clustering(graph), nx.dag_longest_path_length(graph))
        )
    described = pl.LazyFrame(shapes, ["graph", "degree", "clustering", "path"], orient="row")
    groups = (
        configs.with_columns(label=pl.col("runtime") / pl.col("default"))
        .collect()
        .group_by("graph")
    )
    sampled = pl.concat(rows.sample(min(len(rows), 500)) for _, rows in groups)
    return sampled.lazy().join(totals.join(described, on="graph"), on="graph").collect()


def main(source: Path, out: Path) -> None:
    for split in sorted((source / "tile" / "xla").iterdir()):
        folder = out / split.name
        for kind in KINDS:
            (folder / kind).mkdir(parents=True)
        with ThreadPoolExecutor(8) as pool:
            for job in [pool.submit(explode, path, folder) for path in split.glob("*.npz")]:
                job.result()
        assemble(folder).write_parquet(folder / "table.parquet")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
