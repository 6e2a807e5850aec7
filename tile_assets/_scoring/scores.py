"""Predictions against the tables: matched, checked, scored and summed up."""

import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from tile_assets._errors import TileAssetsError, name_some, plural
from tile_assets._kinds import kind_of
from tile_assets._parquet import read_parquet
from tile_assets._query.frames import scan_table
from tile_assets._schema.collections import TILE_XLA
from tile_assets._scoring.metrics import HIGHER_IS_BETTER, Floats, graph_scores
from tile_assets._store.snapshot import Snapshot
from tile_assets._tables.file import program_of

_WORST = 5

Ranking = Callable[[str, int], Floats]
"""From a file's id and its number of configs to their predictions."""


def score_predictions(
    snapshot: Snapshot, rows: pl.DataFrame, split: str, chosen: str | None
) -> dict[str, Any]:
    """The scores of each collection that the predictions are for."""
    if rows["collection"].has_nulls():
        name = chosen or _likeliest(snapshot, rows, split)
        rows = rows.with_columns(pl.col("collection").fill_null(name))
    if chosen and (rows := rows.filter(collection=chosen)).is_empty():
        raise TileAssetsError(f"None of the predictions is for {chosen}. Leave out --collection.")
    scores = {}
    for name in rows["collection"].unique(maintain_order=True):
        ranking = _matched(snapshot, name, split, rows.filter(collection=name))
        scores[name] = score_ranking(snapshot, name, split, ranking)
    return scores


def score_ranking(
    snapshot: Snapshot, collection: str, split: str, ranking: Ranking
) -> dict[str, Any]:
    kind, per_graph, partial = kind_of(collection), [], 0
    for file_id, configs in _labelled(snapshot, collection, split):
        predictions = ranking(file_id, len(configs))
        partial += bool(np.isnan(predictions).any())
        costs, runtimes = configs["label"].to_numpy(), configs["config_runtime"].to_numpy()
        scores = graph_scores(kind.scores, costs, runtimes, predictions)
        per_graph.append({"file_id": file_id, "program": program_of(file_id, kind), **scores})
    if not per_graph:
        raise _unlabelled(collection, split)
    metrics = list(per_graph[0])[2:]
    graphs = pl.from_dicts(
        per_graph, {"file_id": pl.String, "program": pl.String} | dict.fromkeys(metrics, pl.Float64)
    )
    means = (pl.len().alias("graphs"), pl.col(metrics).mean())
    programs = graphs.group_by(pl.col("program").fill_null("(unnamed)")).agg(means).sort("program")
    worst = graphs.sort(
        metrics[0],
        descending=metrics[0] not in HIGHER_IS_BETTER,
        nulls_last=True,
        maintain_order=True,
    )
    return {
        "overall": graphs.select(means).row(0, named=True),
        "partly_ranked_graphs": partial,
        "by_program": {row.pop("program"): row for row in programs.to_dicts()},
        "worst_graphs": worst.drop("program").head(_WORST).to_dicts(),
    }


def is_labelled(snapshot: Snapshot, collection: str, split: str) -> bool:
    return split in snapshot.splits(collection, "config") and any(
        _labelled(snapshot, collection, split)
    )


def _unlabelled(collection: str, split: str) -> TileAssetsError:
    return TileAssetsError(
        f"{collection} {split} has no labels, because its runtimes are placeholders. "
        "Score predictions for valid or train instead."
    )


def _labelled(
    snapshot: Snapshot, collection: str, split: str
) -> Iterator[tuple[str, pl.DataFrame]]:
    kind = kind_of(collection)
    for file in snapshot.files(collection, "config", split).values():
        configs = read_parquet(file.verified(), ["file_id", *kind.measurements])
        configs = configs.with_columns(kind.labels(configs))
        for rows in configs.drop_nulls("label").partition_by("file_id"):
            yield rows["file_id"][0], rows


def _spelling(file_id: str) -> str:
    return unicodedata.normalize("NFC", file_id).casefold().removesuffix(".npz")


def _likeliest(snapshot: Snapshot, rows: pl.DataFrame, split: str) -> str:
    """The collection that has the most of these ids."""
    given, matches = set(map(_spelling, rows["file_id"].unique())), {}
    for name in snapshot.collections:
        if split in snapshot.splits(name, "file"):
            ids = scan_table(snapshot, name, "file", split).select("file_id").collect()
            matches[name] = len(given.intersection(map(_spelling, ids.to_series())))
    most = max(matches.values(), default=0)
    best = [name for name, count in matches.items() if count == most]
    if most and len(best) > 1:
        raise TileAssetsError(
            f"These file ids occur in {' and '.join(best)}. Choose one with --collection."
        )
    return best[0] if best else TILE_XLA


def _matched(snapshot: Snapshot, collection: str, split: str, rows: pl.DataFrame) -> Ranking:
    """Raises one error that names everything wrong with the predictions."""
    kind, configs = kind_of(collection), scan_table(snapshot, collection, "config", split)
    facts = (
        configs.group_by("file_id", maintain_order=True)
        .agg(pl.len(), pl.col("config_runtime").max() > 0)
        .collect()
    )
    counts: dict[str, int] = dict(facts["file_id", "len"].rows())
    if not (labelled := facts.filter("config_runtime")["file_id"].to_list()):
        raise _unlabelled(collection, split)
    spellings = {_spelling(file_id): file_id for file_id in counts}
    proper = {
        name: name if name in counts else spellings.get(_spelling(name), name)
        for name in rows["file_id"].unique()
    }
    rows = rows.with_columns(pl.col("file_id").replace(proper))
    graphs = {name: group for (name,), group in rows.partition_by("file_id", as_dict=True).items()}

    def cases(wrong: pl.DataFrame) -> list[str]:
        return [
            f"{name} config {config}"
            for name, config in wrong["file_id", "config_id"].unique(maintain_order=True).rows()
        ]

    limit = pl.col("file_id").replace_strict(counts, default=None, return_dtype=pl.Int64)
    faults = {
        f"not in {split} (is --split right?)": [name for name in graphs if name not in counts],
        "missing": [name for name in labelled if name not in graphs],
    }
    problems = [
        f"{plural(len(names), 'graph')} {fault}: {name_some(names)}"
        for fault, names in faults.items()
        if names
    ]
    faults = {
        "unknown": cases(rows.filter((pl.col("config_id") < 0) | (pl.col("config_id") >= limit))),
        "repeated": cases(rows.filter(rows["file_id", "config_id"].is_duplicated())),
    }
    problems += [
        f"{plural(len(names), f'{fault} config id')}: {name_some(names)}"
        for fault, names in faults.items()
        if names
    ]
    short = [name for name in labelled if name in graphs and len(graphs[name]) < counts[name]]
    if short and kind.configs_submitted is None:
        problems.append(f"{plural(len(short), 'graph')} ranked only in part: {name_some(short)}")
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise TileAssetsError(
            f"The predictions do not fit {collection} {split}:{lines}\nPredict each graph's "
            f"configs once. "
            f'tile_assets.scan("examples", "{split}", "{collection}") has them all.'
        )

    def ranking(file_id: str, count: int) -> Floats:
        predictions = np.full(count, np.nan)
        predictions[graphs[file_id]["config_id"].to_numpy()] = graphs[file_id][
            "prediction"
        ].to_numpy()
        return predictions

    return ranking
