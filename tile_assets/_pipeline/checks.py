"""The blocking checks. Each runs once, as its shard is written, and returns offending file ids."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from tile_assets._schema.names import OPCODE_COLUMNS
from tile_assets._schema.settings import Settings
from tile_assets._schema.tables import Table
from tile_assets._store.manifest import FileRecord


@dataclass(frozen=True)
class Written:
    """One table's part of a shard, beside what the source files said."""

    table: Table
    schema: pl.Schema
    rows: pl.DataFrame
    files: Mapping[str, FileRecord]
    settings: Settings

    @cached_property
    def runs(self) -> pl.DataFrame:
        return self.rows[self.table.columns[0].name].rle().struct.unnest()

    @cached_property
    def counts(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for length, file_id in self.runs.iter_rows():
            counts[file_id] = counts.get(file_id, 0) + length
        return counts

    def per_row(self, fact: str) -> pl.Series:
        """A fact of each row's source file."""
        unknown = FileRecord(None, None, 0)
        facts = [getattr(self.files.get(file_id, unknown), fact) for file_id in self.runs["value"]]
        return pl.Series(np.repeat(np.array(facts, np.int64), self.runs["len"]))

    def where(self, wrong: pl.Expr) -> list[str]:
        flags = self.rows.select(wrong.fill_null(True)).to_series()
        return self.rows["file_id"].filter(flags).unique().to_list() if flags.any() else []

    def miscounted(self, expected: Callable[[FileRecord], int]) -> list[str]:
        counts = {file_id: expected(file) for file_id, file in self.files.items()}
        return [
            file_id
            for file_id in counts.keys() | self.counts.keys()
            if counts.get(file_id, 0) != self.counts.get(file_id, 0)
        ]


def _schema(written: Written) -> list[str]:
    if written.schema == written.table.schema:
        return []
    return list(written.files) or [written.table.name]


def _unique_keys(written: Written) -> list[str]:
    owner, *position = written.table.key
    lengths = written.runs["len"].to_numpy()
    if len(written.counts) == len(lengths):
        # Rows in order prove it without hashing every key.
        rising = np.zeros(max(len(written.rows) - 1, 0), np.bool_)
        if position:
            rising = np.diff(written.rows[position[0]].to_numpy()) > 0
        rising[np.cumsum(lengths)[:-1] - 1] = True
        if rising.all():
            return []
    keys = written.rows[list(written.table.key)]
    return keys.filter(keys.is_duplicated())[owner].unique().to_list()


def _row_counts(written: Written) -> list[str]:
    name = written.table.name
    if name in ("node", "edge", "config"):
        return written.miscounted(lambda file: getattr(file, f"{name}s"))
    return written.miscounted(lambda file: int(name == "file" or file.error is None))


def _edges_in_range(written: Written) -> list[str]:
    ends = "from", "to"
    return written.where(
        (pl.min_horizontal(ends) < 0) | (pl.max_horizontal(ends) >= written.per_row("nodes"))
    )


def _counts_sum_to_nodes(written: Written) -> list[str]:
    totals = pl.Series(written.rows[list(OPCODE_COLUMNS)].to_numpy().sum(axis=1))
    return written.where(pl.lit(totals != written.per_row("nodes")))


def _every_file_present(written: Written) -> list[str]:
    def expected(file: FileRecord) -> int:
        available = file.distinct_configs if written.settings.dedupe else file.configs
        return min(available, written.settings.max_configs or available)

    return written.miscounted(expected)


def _labels_valid(written: Written) -> list[str]:
    label = pl.col("label")
    real = pl.lit(written.per_row("labelled") == 1)
    return written.where(
        ~pl.when(real).then(label.is_finite() & (label > 0)).otherwise(label.is_null())
    )


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    applies: Callable[[Table], bool]
    offenders: Callable[[Written], list[str]]


CHECKS = (
    Check(
        "schema", "The file has exactly the declared columns and types.", lambda _: True, _schema
    ),
    Check("unique_keys", "No two rows share a key.", lambda table: bool(table.key), _unique_keys),
    Check(
        "row_counts",
        "Each file has as many rows as its source calls for.",
        lambda table: table.name not in ("computation", "training", "column_stats"),
        _row_counts,
    ),
    Check(
        "edges_in_range",
        "Both ends of each edge are nodes of its graph.",
        lambda table: table.name == "edge",
        _edges_in_range,
    ),
    Check(
        "counts_sum_to_nodes",
        "A graph's opcode counts add up to its node count.",
        lambda table: table.name == "opcode_counts",
        _counts_sum_to_nodes,
    ),
    Check(
        "every_file_present",
        "Every good file with configs is here, with as many as the settings allow.",
        lambda table: table.name == "training",
        _every_file_present,
    ),
    Check(
        "labels_valid",
        "Labels are finite and positive where runtimes are real, and null elsewhere.",
        lambda table: table.name == "training",
        _labels_valid,
    ),
)


def checks_of(table: Table) -> list[Check]:
    return [check for check in CHECKS if check.applies(table)]


def run_checks(written: Written) -> dict[str, list[str]]:
    """The offending ids under `table/check`, for each check that fails."""
    failures = {}
    for check in checks_of(written.table):
        if offenders := check.offenders(written):
            failures[f"{written.table.name}/{check.name}"] = sorted(offenders)
            if check.name == "schema":
                break  # The other checks rely on the columns.
    return failures
