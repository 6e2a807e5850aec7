"""Results as lines of text and tables, for a terminal or for a notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Self

from tabulate import tabulate

from tile_assets._src.errors import printable


class TextTable(str):
    """Rows as aligned text. It keeps its cells, so that it can be shown as HTML too."""

    _arguments: tuple[list[Sequence[object]], Sequence[str], list[str]]

    @classmethod
    def of(cls, headers: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> Self:
        """`align` has an l or an r for each column."""
        arguments = list(rows), headers, ["left" if side == "l" else "right" for side in align]
        table = cls(_formatted(*arguments, "simple"))
        table._arguments = arguments
        return table

    def html(self) -> str:
        return _formatted(*self._arguments, "html")


def _formatted(
    rows: list[Sequence[object]], headers: Sequence[str], sides: list[str], style: str
) -> str:
    return (
        str(tabulate(rows, headers, style, colalign=sides, disable_numparse=True)) if rows else ""
    )


def as_html(lines: Iterable[str]) -> str:
    """Make each table an HTML table, and escape all text."""
    parts = [
        line.html()
        if isinstance(line, TextTable)
        else f'<div style="white-space: pre-wrap">{escape(line)}</div>'
        for line in lines
    ]
    return printable("\n".join(parts))
