"""`compare`: several models' scores on the same graphs, with intervals."""

from __future__ import annotations  # So that `help` shows them as they are written.

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from tile_assets._src.errors import Option, TileAssetsError, format_list, plural, printable
from tile_assets._src.evaluation.intervals import intervals
from tile_assets._src.evaluation.listed_configs import Listed
from tile_assets._src.evaluation.metrics import HIGHER_IS_BETTER, direction, value_range
from tile_assets._src.evaluation.predictions import Predictions
from tile_assets._src.evaluation.scores import (
    Scores,
    implausible_note,
    score,
    score_text,
    score_title,
)
from tile_assets._src.read.output import open_snapshot
from tile_assets._src.read.selection import FileIds, Splits, file_ids
from tile_assets._src.storage.uri import Location, writing_result
from tile_assets._src.utils.arguments import check_choice
from tile_assets._src.utils.display import TextTable, as_html

_FEW_PROGRAMS = 10
_GRAPH = ("collection", "file_id", "program")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The first model is the reference. A difference is a model's score minus the reference's."""

    table: pl.DataFrame
    """`name`, `score`, `low`, `high`, `difference`, `difference_low` and `difference_high`."""
    metric: str
    """The name of the score."""
    by_graph: pl.DataFrame
    """`name`, `collection`, `file_id`, `program` and `score`, for each model and graph."""
    programs: int
    """How many programs were resampled."""
    snapshot: int
    notes: Sequence[str]
    _place: str

    def __repr__(self) -> str:
        return printable("\n\n".join(self._paragraphs()))

    def _repr_html_(self) -> str:
        return as_html(self._paragraphs())

    def save(self, path: Location) -> None:
        """Write it as one HTML page, with plots, that needs no other file."""
        from tile_assets._src.report.comparison_page import comparison_page

        page = comparison_page(self)
        with writing_result(path) as draft:
            draft.write_text(page, "utf-8", errors="backslashreplace")

    def _heading(self) -> str:
        graphs = plural(len(self.by_graph) // len(self.table), "graph")
        return (
            f"{score_title(self.metric).capitalize()} on {self._place}, where "
            f"{direction(self.metric)}. It has {graphs} of {plural(self.programs, 'program')}, "
            f"in snapshot {self.snapshot}."
        )

    def _cells(self) -> Iterator[tuple[str, ...]]:
        def interval(low: float | None, high: float | None, sign: str = "") -> str:
            ends = (score_text(self.metric, end, sign) for end in (low, high))
            return "-" if low is None else " to ".join(ends)

        for at, (name, mean, low, high, difference, *ends) in enumerate(self.table.rows()):
            own = name, score_text(self.metric, mean), interval(low, high)
            against = score_text(self.metric, difference, "+"), interval(*ends, sign="+")  # type: ignore[misc]
            yield (*own, *against, self._verdict(*ends)) if at else (*own, "", "", "reference")

    def _verdict(self, low: float | None, high: float | None) -> str:
        if low is None or high is None or low <= 0 <= high:
            return "no clear difference"
        is_better = (low > 0) == (self.metric in HIGHER_IS_BETTER)
        verdict = "better" if is_better else "worse"
        return f"perhaps {verdict}" if self.programs < _FEW_PROGRAMS else verdict

    def _paragraphs(self) -> Iterator[str]:
        headers = "Model", "Score", "95% interval", "Difference", "95% interval", "Verdict"
        yield from (self._heading(), TextTable.of(headers, self._cells(), "lrrrrl"), *self.notes)


def compare(
    predictions: Mapping[str, Predictions],
    split: Splits = "valid",
    collection: str | None = None,
    out: Location | None = None,
    *,
    files: FileIds | None = None,
    configs: Listed | None = None,
    metric: str | None = None,
    snapshot: int | str | None = None,
) -> Comparison:
    """Score several models on the same graphs, and say how sure each difference is.

    Each score has a 95% interval, and each difference from the first a paired one. They come from
    resampling whole programs, with a fixed seed. The other arguments are those of `score`.

    Args:
        predictions: Each model's predictions by its name, in any form that `score` takes.
        metric: A score's name. By default top_1_slowdown for tile, and kendall_tau for layout.
    """
    if not (isinstance(predictions, Mapping) and predictions):
        raise TileAssetsError(
            f"predictions is {reprlib.repr(predictions)}. Pass a dict of each model's predictions, "
            'as in {"old": old, "new": new}.'
        )
    opened, ids, scores = open_snapshot(out, snapshot), file_ids(files), {}
    for name, each in predictions.items():
        try:
            options: dict[str, Any] = {"configs": configs, "snapshot": opened.number or None}
            scores[str(name)] = score(each, split, collection, opened.root, files=ids, **options)
        except TileAssetsError as error:
            raise TileAssetsError(f"{name} cannot be scored. ", *error.args) from None
    return comparison_of(scores, metric)


def comparison_of(scores: Mapping[str, Scores], metric: str | None = None) -> Comparison:
    names, first = list(scores), next(iter(scores.values()))
    metric, graphs = _metric(scores, metric), first.by_graph.sort(_GRAPH)[_GRAPH]
    columns = [each.by_graph.sort(_GRAPH)[metric].to_numpy() for each in scores.values()]
    has_score = np.asarray(np.isfinite(columns).all(axis=0))
    if not has_score.any():
        raise TileAssetsError(
            f"No graph has a {metric}, since each one's runtimes are all equal. Choose another ",
            Option("metric"),
            ".",
        )
    graphs, values = graphs.filter(has_score), np.column_stack(columns)[has_score]
    # A graph with a hashed name has no known program, and counts as one of its own.
    programs = np.unique(graphs["program"].fill_null(graphs["file_id"]), return_inverse=True)[1]
    values = np.hstack([values, values - values[:, :1]])
    figures = np.vstack([values.mean(axis=0), intervals(values, programs)])
    own = figures[:, : len(names)].clip(*value_range(metric))
    against = figures[:, len(names) :]
    table = {"name": names} | dict(zip(("score", "low", "high"), own, strict=True))
    table |= dict(zip(("difference", "difference_low", "difference_high"), against, strict=True))
    by_graph = pl.concat(
        graphs.select(pl.lit(name).alias("name"), pl.all(), score=values[:, at])
        for at, name in enumerate(names)
    )
    count, place = int(programs.max()) + 1, f"{format_list(first._names)} {first._place}"
    notes = list(_notes(scores, count, int((~has_score).sum())))
    table_rows = pl.DataFrame(table, nan_to_null=True)
    return Comparison(table_rows, metric, by_graph, count, first.snapshot, notes, place)


def _metric(scores: Mapping[str, Scores], chosen: str | None) -> str:
    """Return the score to compare by, after checking that all are of the same collections."""
    collections = {name: sorted(each._names) for name, each in scores.items()}
    by_collection = next(iter(scores.values()))._names
    is_same = all(each == sorted(by_collection) for each in collections.values())
    known = {tuple(names) for names in by_collection.values()}
    if not is_same or len(known) > 1:
        covered = "; ".join(f"{name} has {format_list(each)}" for name, each in collections.items())
        raise TileAssetsError(
            f"A comparison needs the same collections for every model, all of one kind: {covered}. "
            "Choose one with ",
            Option("collection"),
            ".",
        )
    (names,) = known
    return names[0] if chosen is None else check_choice("metric", chosen, names)


def _notes(scores: Mapping[str, Scores], programs: int, unscored: int) -> Iterator[str]:
    if programs == 1:
        yield "One program is too few for an interval. Cross-validate, or add programs."
    elif programs < _FEW_PROGRAMS:
        yield (
            f"{programs} programs are too few for the intervals to mean much. Score more programs, "
            "as cross-validation over train and valid does."
        )
    if unscored:
        yield f"Left out, as having only equal runtimes: {plural(unscored, 'graph')}."
    first = next(iter(scores.values()))
    yield from map(implausible_note, first.implausible.values())
    for name, each in scores.items():
        if partial := sum(each._partly_ranked.values()):
            yield f"{name} ranks {plural(partial, 'graph')} only in part."
    yield from first._notes
