"""`score`: each graph's scores, and their means."""

from __future__ import annotations  # So that `help` shows them as they are written.

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tile_assets._src.errors import Option, TileAssetsError, format_list, plural, printable
from tile_assets._src.evaluation.listed_configs import Listed, listed_among, read_listed
from tile_assets._src.evaluation.matching import Measured, by_collection, matched, measured_files
from tile_assets._src.evaluation.metrics import HIGHER_IS_BETTER, graph_scores
from tile_assets._src.evaluation.predictions import Predictions, read_predictions
from tile_assets._src.kinds import kind_of
from tile_assets._src.read.output import curation_of, open_snapshot, stored_features
from tile_assets._src.read.selection import (
    FileIds,
    Splits,
    StoredShard,
    file_ids,
    named_splits,
    select,
)
from tile_assets._src.snapshots.lineage import require_one_version
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.storage.uri import Location
from tile_assets._src.tables.noise import is_mostly_noise
from tile_assets._src.tables.table import curation_among
from tile_assets._src.utils.display import TextTable, as_html
from tile_assets._src.utils.numbers import Floats, Ints

WITHOUT_IMPLAUSIBLE = "without implausible"
_WORST = 5
_KEYS = ("collection", "file_id", "program")
_NONE = np.zeros(0)
_NOISE = ("noise", "spread")
_PAPERS_SCORES = ("kendall_tau", "top_1_slowdown", "top_10_slowdown", "top_100_slowdown")


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """Every score is worked out for each graph, and then averaged. Slowdowns are fractions."""

    by_graph: pl.DataFrame
    """`collection`, `file_id`, `program`, a column for each score, and `noise` and `spread`."""
    snapshot: int
    implausible: Mapping[str, Sequence[str]]
    """By collection, the scored graphs whose runtimes `plausible_runtimes` has flagged."""
    curated: Mapping[str, int]
    """For each collection that has a curation, how many configs of these graphs it drops."""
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
                "curated": collection in self.curated,
                "dropped_configs": self.curated.get(collection, 0),
                "partly_ranked_graphs": self._partly_ranked[collection],
                "by_program": {row.pop("program"): row for row in programs.to_dicts()},
                "worst_graphs": worst.drop("program").head(_WORST).to_dicts(),
            }
        return found

    def __repr__(self) -> str:
        return printable("\n\n".join(self._paragraphs()))

    def _repr_html_(self) -> str:
        return as_html(self._paragraphs())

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
    return [pl.len().alias("graphs"), pl.exclude(*_KEYS, *_NOISE).mean()]


def mean_scores(by_graph: pl.DataFrame) -> dict[str, Any]:
    return by_graph.select(_means()).row(0, named=True)


def score_table(title: str, rows: Mapping[str, Mapping[str, float | None]]) -> TextTable:
    names = list(next(iter(rows.values())))
    lines = [(label, *(score_text(n, row[n]) for n in names)) for label, row in rows.items()]
    return TextTable.of((title, *map(score_title, names)), lines, "l" + "r" * len(names))


def score_title(name: str) -> str:
    return name.replace("top_", "top-").replace("_", " ")


def score_text(name: str, value: float | None, sign: str = "") -> str:
    style = ".1%" if name.endswith("slowdown") else "," if name == "graphs" else ".3f"
    if style == ".1%" and 0 < abs(value or 0) < 0.0005:
        style = ".4%"
    return "-" if value is None else format(value, sign + style)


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
        chosen = [shard for shard in shards if shard.collection == name]
        _require_one_curation(chosen)
        every = measured_files(chosen)
        labelled = {file_id: each for file_id, each in every.items() if each.runtimes[0]}
        if not labelled:
            raise TileAssetsError(
                f"{name} {place} has no labels, because its runtimes are placeholders. "
                "Score predictions for valid or train instead."
            )
        if unlabelled := len(every) - len(labelled):
            graphs = plural(unlabelled, "graph")
            notes.append(f"{name} has {graphs} without labels, which the scores leave out.")
        needed: Mapping[str, Ints | None] = dict.fromkeys(labelled)
        if listed:
            found_ids = listed_among(listed, labelled).items()
            needed = {file_id: ids[labelled[file_id].keep[ids]] for file_id, ids in found_ids}
            notes += _unscored(listed, labelled, needed)
        is_part = ids is not None or bool(listed)
        kept = {n: at for n, at in needed.items() if Ranking(n, every[n], _NONE, at).configs.size}
        found = matched(own, name, place, every, kept, others_allowed=is_part)
        rankings[name] = [Ranking(n, every[n], found.get(n, _NONE), at) for n, at in needed.items()]
    return scores_of(opened, place, rankings, _PAPERS_SCORES if listed else None, notes)


class Ranking(NamedTuple):
    """One graph, with a prediction for each of its configs, or NaN."""

    file_id: str
    measured: Measured
    predictions: Floats
    listed: Ints | None = None
    """The configs to score, if not all that are kept."""

    @property
    def configs(self) -> Ints:
        return np.flatnonzero(self.measured.keep) if self.listed is None else self.listed


def _require_one_curation(shards: Sequence[StoredShard]) -> None:
    snapshot, places = shards[0].snapshot, dict.fromkeys(shard.place for shard in shards)
    for place in places:
        if curation := curation_of(snapshot, *place):
            require_one_version(snapshot, [place], [curation])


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
    rankings: Mapping[str, Iterable[Ranking]],
    chosen: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> Scores:
    """Score `rankings`, which has each collection's graphs with their predictions."""
    names = {collection: chosen or kind_of(collection).scores for collection in rankings}
    rows, partial = [], dict.fromkeys(rankings, 0)
    implausible: dict[str, list[str]] = {}
    noisy: list[str] = []
    emptied: list[str] = []
    curated = {
        collection: 0
        for collection in rankings
        if curation_among(stored_features(snapshot, collection))
    }
    for collection, graphs in rankings.items():
        for graph in graphs:
            (file_id, measured, predictions, _), configs = graph, graph.configs
            if collection in curated:
                curated[collection] += int((~measured.keep).sum())
            if not len(configs):
                emptied.append(file_id)
                continue
            partial[collection] += bool(np.isnan(predictions[configs]).any())
            if measured.is_implausible:
                implausible.setdefault(collection, []).append(file_id)
            if is_mostly_noise(measured.metadata):
                noisy.append(file_id)
            keys = collection, file_id, measured.program
            arrays = measured.labels[configs], measured.runtimes[configs], predictions[configs]
            noise = measured.metadata.noise, measured.metadata.spread
            row = dict(zip((*_KEYS, *_NOISE), (*keys, *noise), strict=True))
            rows.append(row | graph_scores(names[collection], *arrays))
        if not (rows and rows[-1]["collection"] == collection):
            raise TileAssetsError(
                f"The curation of {collection} drops every config that would be scored in {place}. "
                "Choose other files, or change the curation."
            )
    schema: dict[str, pl.DataType] = dict.fromkeys(_KEYS, pl.String())
    schema |= {name: pl.Float64() for each in (*names.values(), _NOISE) for name in each}
    place += " (synthetic)" * snapshot.is_synthetic
    notes = [*notes, *(curated_note(name, count) for name, count in curated.items())]
    if emptied:
        notes.append(
            f"Left out, as the curation drops all of their configs: {format_list(emptied)}."
        )
    if noisy:
        notes.append(
            f"The runtimes of {plural(len(noisy), 'graph')} differ mostly by noise, so scores on "
            f"them are mostly chance: {format_list(noisy)}."
        )
    by_graph = pl.from_dicts(rows, schema)
    return Scores(by_graph, snapshot.number, implausible, curated, place, names, partial, notes)


def curated_note(collection: str, dropped: int) -> str:
    return (
        f"{collection} is curated, so its scores are not comparable with published figures. "
        f"The curation drops {plural(dropped, 'config')} of these graphs."
    )
