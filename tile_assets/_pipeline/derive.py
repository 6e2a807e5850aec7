"""The work on one shard of a table that is made from other tables."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from tile_assets._features.aggregates import node_sums, opcode_counts, owners
from tile_assets._features.examples import join_graphs
from tile_assets._features.graph_stats import graph_features
from tile_assets._features.moments import column_stats, moments
from tile_assets._pipeline.checks import Written, run_checks
from tile_assets._reading.examples import config_columns, graph_columns
from tile_assets._schema.collections import Kind
from tile_assets._schema.names import NODE_FEATURES, OPCODES
from tile_assets._schema.settings import Settings
from tile_assets._schema.tables import config_features, tables_of
from tile_assets._store.manifest import FileRecord, ShardRecord
from tile_assets._store.parquet import read_part, write_part

LABEL_BINS = (0, 0.5, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 5, 10, 20)


@dataclass(frozen=True)
class DeriveTask:
    shard: str
    kind: Kind
    split: str
    table: str
    record: ShardRecord
    """The record to complete, with its key, code and settings."""
    settings: Settings
    scratch: Path
    parts: dict[str, Path] = field(default_factory=dict)
    files: dict[str, FileRecord] = field(default_factory=dict)
    moments: list[str] = field(default_factory=list)

    @property
    def memory(self) -> int:
        files, limit = self.files.values(), self.settings.max_configs
        needed = sum(2000 * file.nodes + 200 * file.edges for file in files)
        if self.table == "training":
            needed += sum(
                200 * file.configs + 2500 * min(file.configs, limit or file.configs)
                for file in files
            )
            needed += 100 * 10**6 * (self.kind == "layout")
        return needed

    def good_files(self) -> pl.DataFrame:
        rows = [
            (name, f.configs, f.distinct_configs) for name, f in self.files.items() if not f.error
        ]
        schema = {"file_id": pl.String, "config_count": pl.Int32, "distinct_config_count": pl.Int32}
        return pl.DataFrame(rows, schema, orient="row")


Built = tuple[pl.DataFrame, ShardRecord]


def _opcode_counts(task: DeriveTask) -> Built:
    node = read_part(task.parts["node"], ("file_id", "node_opcode"))
    rows = opcode_counts(task.good_files(), node)
    totals = rows[:, 1:].to_numpy().sum(axis=0).tolist()
    tally = {name: total for name, total in zip(OPCODES, totals, strict=False) if total}
    return rows, replace(task.record, tally=tally)


def _node_sums(task: DeriveTask) -> Built:
    node = read_part(task.parts["node"], ("file_id", *NODE_FEATURES))
    return node_sums(task.good_files(), node), task.record


def _graph_features(task: DeriveTask) -> Built:
    columns = ("file_id", "node_opcode", "is_root", "is_output", "shape_dimensions_product")
    node = read_part(task.parts["node"], columns)
    edge, computation = read_part(task.parts["edge"]), read_part(task.parts["computation"])
    return graph_features(task.good_files(), node, edge, computation), task.record


def _training(task: DeriveTask) -> Built:
    own = ["label", *(column.name for column in config_features(task.kind))]
    graphs = graph_columns(task.parts)
    batches = list(config_columns(task.kind, task.parts, task.settings))
    if not batches:
        return tables_of(task.kind)["training"].schema.to_frame(), task.record
    configs = pl.concat(batches, rechunk=True)
    counts = np.histogram(configs["label"].drop_nulls(), (*LABEL_BINS, np.inf))[0].tolist()
    record = replace(task.record, tally=dict(zip(map(str, LABEL_BINS), counts, strict=True)))
    if task.split == "train":
        per_graph = np.bincount(owners(graphs, configs), minlength=len(graphs))
        record = replace(
            record, moments=json.dumps(moments(configs[own], graphs[:, 1:], per_graph))
        )
    return join_graphs(configs, graphs), record


def _column_stats(task: DeriveTask) -> Built:
    return column_stats(task.kind, map(json.loads, task.moments)), task.record


_BUILDERS: dict[str, Callable[[DeriveTask], Built]] = {
    "opcode_counts": _opcode_counts,
    "node_sums": _node_sums,
    "graph_features": _graph_features,
    "training": _training,
    "column_stats": _column_stats,
}


def derive(task: DeriveTask) -> ShardRecord:
    rows, record = _BUILDERS[task.table](task)
    part = write_part(task.scratch, task.table, rows)
    table = tables_of(task.kind)[task.table]
    written = Written(table, rows.schema, rows, task.files, task.settings)
    return replace(record, parts={task.table: part}, failures=run_checks(written))
