"""A comparison of models, as one self-contained page."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from tile_assets._src.evaluation.scores import score_text, score_title
from tile_assets._src.report.templates import render

if TYPE_CHECKING:
    from tile_assets._src.evaluation.comparison import Comparison

_MOST_DIFFERENT, _MARGIN = 10, 4


def comparison_page(comparison: "Comparison") -> str:
    table, text = comparison.table, partial(score_text, comparison.metric)
    cells = list(comparison._cells())
    return render(
        "comparison.html",
        heading=comparison._heading(),
        notes=comparison.notes,
        title=score_title(comparison.metric),
        reference=table["name"][0],
        scores=_interval_plot(table["score", "low", "high"], [row[:3] for row in cells], text),
        differences=_interval_plot(
            table[1:, "difference":],
            [(row[0], *row[3:]) for row in cells[1:]],
            partial(text, sign="+"),
            around=(0,),
        ),
        pairs=list(_pairs(comparison, text)),
    )


class _Axis:
    """Places values between 0 and 100."""

    def __init__(self, values: Sequence[float]) -> None:
        self.low, self.high = min(values, default=0), max(values, default=0)

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(_MARGIN + share * (100 - 2 * _MARGIN), 2)


def _interval_plot(
    figures: pl.DataFrame,
    cells: Sequence[Sequence[str]],
    text: Callable[[float], str],
    around: Sequence[float] = (),
) -> dict[str, Any]:
    rows = [[row[0] if each is None else each for each in row] for row in figures.rows()]
    axis = _Axis([*around, *(each for row in rows for each in row)])
    return {
        "rows": [(words, [*map(axis, row)]) for words, row in zip(cells, rows, strict=True)],
        "lines": [*map(axis, around)],
        "ends": (text(axis.low), text(axis.high)),
    }


def _pairs(comparison: "Comparison", text: Callable[..., str]) -> Iterator[dict[str, Any]]:
    """Describe each other model against the reference, graph by graph."""
    first, *others = comparison.by_graph.partition_by("name", maintain_order=True)
    has_several = first["collection"].n_unique() > 1
    label = pl.format("{} {}", "collection", "file_id") if has_several else pl.col("file_id")
    for other in others:
        rows = first.select(graph=label, x="score", y=other["score"])
        axis = _Axis([*rows["x"], *rows["y"]])
        by_difference = rows.sort((pl.col("y") - pl.col("x")).abs(), descending=True)
        yield {
            "name": other["name"][0],
            "points": [(graph, axis(x), 100 - axis(y)) for graph, x, y in rows.rows()],
            "ends": (text(axis.low), text(axis.high)),
            "different": [
                (graph, text(x), text(y), text(y - x, sign="+"))
                for graph, x, y in by_difference.head(_MOST_DIFFERENT).rows()
                if x != y
            ],
        }
