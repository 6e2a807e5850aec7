"""`score`: each graph's scores, and their means."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from tabulate import tabulate

from tile_assets._src.errors import Option, TileAssetsError, format_list, plural, printable
from tile_assets._src.evaluation.listed_configs import Listed, listed_among, read_listed
from tile_assets._src.evaluation.matching import Measured, by_collection, matched, measured_files
from tile_assets._src.evaluation.metrics import HIGHER_IS_BETTER, graph_scores
from tile_assets._src.evaluation.predictions import Predictions, read_predictions
from tile_assets._src.kinds import kind_of
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.read.selection import FileIds, Splits, file_ids, named_splits, select
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.uri import Location
from tile_assets._src.tables.file import program_of
from tile_assets._src.utils.numbers import Floats, Ints

WITHOUT_IMPLAUSIBLE = "without implausible"
_WORST = 5
_KEYS = ("collection", "file_id", "program")
_PAPERS_SCORES = ("kendall_tau", "top_1_slowdown", "top_10_slowdown", "top_100_slowdown")


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """Every score is worked out for each graph, and then averaged. Slowdowns are fractions."""

    by_graph: pl.DataFrame
    """`collection`, `file_id`, `program`, and a column for each score."""
    snapshot: int
    implausible: Mapping[str, Sequence[str]]
    """By collection, the scored graphs whose runtimes `plausible_runtimes` has flagged."""
    _place: str
    _names: Mapping[str, Sequence[str]]
    """Each collection's scores."""
    _partly_ranked: Mapping[str, int]
    _notes: Sequence[str] = ()

    @property
    def overall(self) -> dict[str, Any]:
        """The number of `graphs`, and the mean of each score."""
        return mean_scores(self.by_graph)

    @property
    def without_implausible(self) -> dict[str, Any]:
        """The same as `overall`, without the `implausible` graphs."""
        return mean_scores(self._plausible)

    @property
    def _plausible(self) -> pl.DataFrame:
        graphs = self.by_graph
        for collection, names in self.implausible.items():
            graphs = graphs.remove(pl.col("file_id").is_in(names), collection=collection)
        return graphs

    @property
    def by_collection(self) -> pl.DataFrame:
        return self.by_graph.group_by("collection", maintain_order=True).agg(_means())

    @property
    def by_program(self) -> pl.DataFrame:
        return (
            self.by_graph.group_by("collection", "program")
            .agg(_means())
            .sort("collection", "program")
        )

    def _summaries(self) -> dict[str, dict[str, Any]]:
        """Return what `score --json` prints for each collection."""
        found = {}
        for collection, names in self._names.items():
            graphs = self.by_graph.filter(collection=collection).select(*_KEYS[1:], *names)
            plausible = self._plausible.filter(collection=collection)
            named = pl.col("program").fill_null("(unnamed)")
            programs = graphs.group_by(named).agg(_means()).sort("program")
            worst = graphs.sort(
                names[0],
                descending=names[0] not in HIGHER_IS_BETTER,
                nulls_last=True,
                maintain_order=True,
            )
            found[collection] = {
                "overall": mean_scores(graphs),
                "implausible_graphs": list(self.implausible.get(collection, ())),
                "without_implausible": mean_scores(plausible.select(graphs.columns)),
                "partly_ranked_graphs": self._partly_ranked[collection],
                "by_program": {row.pop("program"): row for row in programs.to_dicts()},
                "worst_graphs": worst.drop("program").head(_WORST).to_dicts(),
            }
        return found

    def __repr__(self) -> str:
        return printable("\n\n".join(self._paragraphs()))

    def _paragraphs(self) -> Iterator[str]:
        for name, found in self._summaries().items():
            rows, implausible = {"overall": found["overall"]}, found["implausible_graphs"]
            if implausible:
                rows[WITHOUT_IMPLAUSIBLE] = found["without_implausible"]
            yield score_table(f"{name} {self._place}", rows | found["by_program"])
            if implausible:
                yield implausible_note(implausible)
            yield score_table("Worst graphs", {r.pop("file_id"): r for r in found["worst_graphs"]})
            if partial := found["partly_ranked_graphs"]:
                yield f"{plural(partial, 'graph')} partly ranked: top-K takes the configs listed."
        yield from self._notes
        yield f"Scored against snapshot {self.snapshot}."


def implausible_note(names: Sequence[str]) -> str:
    return (
        f"The runtimes of {plural(len(names), 'graph')} are implausible, and may distort these "
        f"scores: {format_list(names)}."
    )


def _means() -> list[pl.Expr]:
    return [pl.len().alias("graphs"), pl.exclude(_KEYS).mean()]


def mean_scores(by_graph: pl.DataFrame) -> dict[str, Any]:
    return by_graph.select(_means()).row(0, named=True)


def score_table(title: str, rows: Mapping[str, Mapping[str, float | None]]) -> str:
    def cell(name: str, value: float | None) -> str:
        style = ".1%" if name.endswith("slowdown") else "," if name == "graphs" else ".3f"
        if style == ".1%" and 0 < (value or 0) < 0.0005:
            style = ".4%"
        return "-" if value is None else format(value, style)

    names = list(next(iter(rows.values())))
    headers = [name.replace("top_", "top-").replace("_", " ") for name in names]
    lines = [(label, *(cell(name, row[name]) for name in names)) for label, row in rows.items()]
    sides = ["left", *["right"] * len(names)]
    return tabulate(lines, (title, *headers), colalign=sides, disable_numparse=True)


def score(
    predictions: Predictions,
    split: Splits = "valid",
    collection: str | None = None,
    out: Location | None = None,
    *,
    files: FileIds | None = None,
    configs: Listed | None = None,
    snapshot: int | str | None = None,
) -> Scores:
    """Score how well predictions rank each graph's configs: `overall`, `by_program`, `by_graph`.

    Args:
        predictions: A Polars or pandas frame of `file_id`, `config_id` and `prediction`, where
            lower is faster. Or the path of such a table, or of a submission.
        split: The graphs to score. All of them must be predicted.
        collection: By default, what the predictions say, or the one that has their ids.
        out: The folder of the tables.
        files: Score these files, from whichever split has them, and pass over any others.
        configs: Score only the configs that this JSON file or mapping lists for each graph.
        snapshot: A number or a tag.
    """
    opened, ids = open_snapshot(out, snapshot), file_ids(files)
    rows, listed = read_predictions(predictions, opened.collections), None
    if configs is not None:
        listed = read_listed(configs)
    place = " and ".join(named_splits(split)) if ids is None else "files"
    groups = dict(by_collection(opened, rows, split if ids is None else None, collection))
    shards = select(opened, list(groups), split, ids, "config")
    rankings, notes = {}, list[str]()
    groups = {name: groups[name] for name in dict.fromkeys(shard.collection for shard in shards)}
    if listed and len(groups) > 1:
        raise TileAssetsError(
            f"A list of configs is for one collection, and the predictions are for "
            f"{format_list(groups)}. Choose one with ",
            Option("collection"),
            ".",
        )
    for name, own in groups.items():
        every = measured_files([shard for shard in shards if shard.collection == name])
        labelled = {file_id: each for file_id, each in every.items() if each.is_labelled}
        if not labelled:
            raise TileAssetsError(
                f"{name} {place} has no labels, because its runtimes are placeholders. "
                "Score predictions for valid or train instead."
            )
        needed: Mapping[str, Ints | None] = dict.fromkeys(labelled)
        if listed:
            needed = listed_among(listed, labelled)
            notes += _unscored(listed, labelled, needed)
        is_part = ids is not None or bool(listed)
        found = matched(own, name, place, every, needed, others_allowed=is_part)
        rankings[name] = [_at(configs, n, every[n], found[n]) for n, configs in needed.items()]
    return scores_of(opened, place, rankings, _PAPERS_SCORES if listed else None, notes)


def _at(
    configs: Ints | None, file_id: str, measured: Measured, predictions: Floats
) -> tuple[str, Measured, Floats]:
    rows = slice(None) if configs is None else configs
    chosen = measured._replace(labels=measured.labels[rows], runtimes=measured.runtimes[rows])
    return file_id, chosen, predictions[rows]


def _unscored(
    listed: Mapping[str, Ints], files: Iterable[str], scored: Mapping[str, object]
) -> Iterator[str]:
    if absent := len(listed) - len(scored):
        yield f"Left out, as listed but not in these tables: {plural(absent, 'graph')}."
    if unlisted := [name for name in files if name not in scored]:
        yield f"Left out, as having no list of configs: {format_list(unlisted)}."


def scores_of(
    snapshot: Snapshot,
    place: str,
    rankings: Mapping[str, Iterable[tuple[str, Measured, Floats]]],
    chosen: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> Scores:
    """Score `rankings`, which has each collection's graphs with their predictions."""
    names = {collection: chosen or kind_of(collection).scores for collection in rankings}
    rows, partial = [], dict.fromkeys(rankings, 0)
    implausible: dict[str, list[str]] = {}
    for collection, graphs in rankings.items():
        for file_id, measured, predictions in graphs:
            partial[collection] += bool(np.isnan(predictions).any())
            if measured.is_implausible:
                implausible.setdefault(collection, []).append(file_id)
            keys = collection, file_id, program_of(file_id, kind_of(collection))
            scores = graph_scores(
                names[collection], measured.labels, measured.runtimes, predictions
            )
            rows.append(dict(zip(_KEYS, keys, strict=True)) | scores)
    schema: dict[str, pl.DataType] = dict.fromkeys(_KEYS, pl.String())
    schema |= {name: pl.Float64() for each in names.values() for name in each}
    place += " (synthetic)" * snapshot.is_synthetic
    return Scores(
        pl.from_dicts(rows, schema), snapshot.number, implausible, place, names, partial, notes
    )
