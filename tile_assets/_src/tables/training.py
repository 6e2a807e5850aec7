from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.schema.columns import CONFIG_ID, FILE_ID, FLOAT64, Column, copied
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.runs import owners, runs
from tile_assets._src.tables.checks import files_where, miscounted, per_row
from tile_assets._src.tables.column_stats import training_moments
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.sampling import candidates_of, draw
from tile_assets._src.tables.table import Table, Tables, curation_among, table
from tile_assets._src.utils.numbers import Flags, Floats, Ints, offsets

_LABEL_BINS = (0, 0.5, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 5, 10, 20)


def not_features(columns: Sequence[str]) -> tuple[str, ...]:
    """Return the names that are no features, given the columns of `training` or their statistics.

    A curation's `weight` follows `label`. Any other column of that name is a user's feature.
    """
    is_curated = ("label", "weight") in pairwise(columns)
    return ("file_id", "config_id", "label", *["weight"] * is_curated)


def _columns(kind: Kind, earlier: Tables) -> list[Column]:
    label = Column(
        "label",
        FLOAT64,
        f"The runtime divided by {kind.label_divisor}. Null where runtimes are placeholders.",
        tuple(f"config.{name}" for name in kind.measurements),
    )
    joined = [
        column for each in earlier.values() if each.joined for column in _joined_columns(each)
    ]
    curation = curation_among(earlier.values())
    weight = copied(curation.name, curation.values[1]) if curation else []
    for each in earlier.values() if curation else ():
        if each is not curation and "weight" in map(str.lower, each.schema):
            raise TileAssetsError(
                f"{each.title} has a column called weight, and a curation needs that name. Rename "
                "the column."
            )
    return [*copied("config", FILE_ID, CONFIG_ID), label, *weight, *kind.feature_columns, *joined]


def _joined_columns(joined: Table) -> list[Column]:
    columns = copied(joined.name, *joined.values)
    if joined.per != "choice":
        return columns
    description = "Summed over the config's configurable nodes."
    return [replace(column, dtype=FLOAT64, description=description) for column in columns]


def every_file_present(shard: Shard, _: Table, rows: pl.DataFrame) -> list[str]:
    """Every good file with configs is here, with as many as the settings allow."""

    def expected(file: FileMetadata) -> int:
        available = file.distinct_configs if shard.settings.dedupe else file.configs
        return min(available, shard.settings.max_configs or available)

    curation = _curation_rows(shard)
    if curation is None:
        return miscounted(shard, rows, expected)
    allowed = curation.group_by("file_id").agg(pl.col("keep", "always").sum())
    counts = allowed.join(rows.group_by("file_id").len(), "file_id", "full", coalesce=True)
    drawn = pl.col("keep").clip(upper_bound=shard.settings.max_configs or None)
    most = pl.max_horizontal(drawn, "always")
    # The number of distinct configs among the kept ones is not recorded.
    least = pl.max_horizontal(drawn.sign(), "always") if shard.settings.dedupe else most
    return files_where(counts.fill_null(0), ~pl.col("len").is_between(least, most))


def _curation_rows(shard: Shard) -> pl.DataFrame | None:
    curation = curation_among(shard.tables.values())
    return shard.read(curation.name) if curation else None


def labels_valid(shard: Shard, _: Table, rows: pl.DataFrame) -> list[str]:
    """Labels are finite and positive where runtimes are real, and null elsewhere."""
    label, real = pl.col("label"), pl.lit(per_row(shard, rows, "labelled") == 1)
    is_valid = pl.when(real).then(label.is_finite() & (label > 0)).otherwise(label.is_null())
    return files_where(rows, ~is_valid)


def _summary(shard: Shard, rows: pl.DataFrame) -> dict[str, Any]:
    counts = np.histogram(rows["label"].drop_nulls(), (*_LABEL_BINS, np.inf))[0].tolist()
    summary: dict[str, Any] = {"tally": dict(zip(map(str, _LABEL_BINS), counts, strict=True))}
    if shard.split == "train":
        summary["moments"] = training_moments(rows, per_graph_columns(shard.tables.values()))
    return summary


@table(
    per="sampled config",
    columns=_columns,
    version=1,
    reads=["config", "node", "choice"],
    joins=True,
    settings=("seed", "max_configs", "dedupe"),
    checks=[every_file_present, labels_valid],
    summary=_summary,
)
def training(shard: Shard) -> pl.DataFrame:
    """One row for each sampled config, with its label and its graph's features."""
    schema = shard.tables["training"].schema
    if not (batches := list(config_rows(shard))):
        return schema.to_frame()
    return join_graphs(pl.concat(batches, rechunk=True), graph_rows(shard))[schema.names()]


def per_graph_columns(tables: Iterable[Table]) -> set[str]:
    return {c.name for each in tables if each.joined and each.per == "graph" for c in each.values}


def _joined(shard: Shard, per: str) -> list[Table]:
    return [each for each in shard.tables.values() if each.joined and each.per == per]


def graph_rows(shard: Shard) -> pl.DataFrame:
    """Return the columns that are the same for all of a graph's configs, with one row a graph."""
    first, *others = (shard.read(each.name) for each in _joined(shard, "graph"))
    return first.hstack([column for rows in others for column in _values(rows, first, 1)])


def config_rows(shard: Shard) -> Iterator[pl.DataFrame]:
    """Yield the keys, label and other columns of the chosen configs, in batches."""
    kind = shard.kind
    config = shard.read("config", ["file_id", "config_id", *kind.measurements])
    curation, own = _curation_rows(shard), config["file_id", "config_id"]
    keep, always = np.ones(len(own), bool), np.zeros(len(own), bool)
    if curation is not None:
        _, weight, _ = _values(curation, own, 2)
        keep, always = curation["keep"].to_numpy(), curation["always"].to_numpy()
        own = own.hstack([weight])
    own = own.hstack([kind.labels(config, keep)])
    for each in _joined(shard, "config"):
        own = own.hstack(_values(shard.read(each.name), own, 2))
    chosen = _chosen(shard, own, keep, always)
    features = kind.features(partial(shard.read, "node"), shard.choices)
    of_choices = _choice_columns(shard)
    for rows in shard.configs(chosen):
        places, chosen = chosen[: len(rows)], chosen[len(rows) :]
        yield own[places].hstack([*features(rows), *_summed(shard, of_choices, rows)])


def _choice_columns(shard: Shard) -> dict[str, Floats]:
    """Return the columns of the choice features, with 0 for null."""
    tables = [shard.read(each.name).drop(each.key) for each in _joined(shard, "choice")]
    return {c.name: c.cast(FLOAT64).fill_null(0).to_numpy() for rows in tables for c in rows}


def _summed(shard: Shard, of_choices: dict[str, Floats], config: pl.DataFrame) -> list[pl.Series]:
    if not of_choices:
        return []
    codes = shard.choices().codes_of(config["choices"].to_arrow())
    with np.errstate(invalid="ignore", over="ignore"):
        sums = shard.choices().sums(codes, of_choices.values())
    return [pl.Series(name, values) for name, values in zip(of_choices, sums, strict=True)]


def _chosen(shard: Shard, own: pl.DataFrame, keep: Flags, always: Flags) -> Ints:
    settings, (files, counts) = shard.settings, runs(own)
    chosen, labels = [np.zeros(0, np.int64)], own["label"].to_numpy()
    for file_id, start, count in zip(files, offsets(counts), counts, strict=False):
        rows, groups = slice(start, start + count), None
        if settings.dedupe:
            groups = shard.kind.config_groups(shard.configs(start + np.arange(count)))
        ids = candidates_of(labels[rows], groups, keep[rows], always[rows])
        drawn = draw(ids, always[rows][ids], settings.max_configs, settings.seed, file_id)
        chosen.append(start + drawn)
    return np.concatenate(chosen)


def _values(rows: pl.DataFrame, beside: pl.DataFrame, keys: int) -> list[pl.Series]:
    if not rows[:, :keys].equals(beside[:, :keys]):
        raise ValueError(
            f"the rows of {rows.columns[keys]}'s table are not in file and config order"
        )
    return rows.get_columns()[keys:]


def join_graphs(configs: pl.DataFrame, graphs: pl.DataFrame) -> pl.DataFrame:
    """Join each config with its graph's columns."""
    owner = owners(graphs["file_id"], configs)
    counts = np.bincount(owner, minlength=len(graphs))
    # Repeating is quicker than gathering, and equal columns, mostly zeros, can share the result.
    shared: dict[tuple[str, bytes], pl.Series] = {}
    columns = []
    for column in graphs.get_columns()[1:]:
        if column.has_nulls():
            columns.append(column.gather(owner))
            continue
        values = column.to_numpy()
        if (content := (values.dtype.str, values.tobytes())) not in shared:
            shared[content] = pl.Series(np.repeat(values, counts))
        columns.append(shared[content].alias(column.name))
    return configs.hstack(columns)
