"""What a command shows while assets run, and the tables that it prints."""

import logging
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Never

import click
from tabulate import tabulate
from tqdm import tqdm

from tile_assets._errors import TileAssetsError, printable
from tile_assets._pipeline.outcome import Outcome


def say(message: str = "", *, err: bool = False) -> None:
    click.echo(printable(message), err=err)


def say_table(headers: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> None:
    """`align` has an l or an r for each column."""
    sides = ["left" if side == "l" else "right" for side in align]
    if rows := list(rows):
        say(tabulate(rows, headers, colalign=sides, disable_numparse=True))


def say_scores(title: str, rows: Mapping[str, Mapping[str, float | None]]) -> None:
    def cell(name: str, value: float | None) -> str:
        style = ".1%" if name.endswith("slowdown") else "," if name == "graphs" else ".3f"
        return "-" if value is None else format(value, style)

    names = list(next(iter(rows.values())))
    headers = [name.replace("top_", "top-").replace("_", " ") for name in names]
    lines = [(label, *(cell(name, row[name]) for name in names)) for label, row in rows.items()]
    say_table((title, *headers), lines, "l" + "r" * len(names))
    say()


def hush(verbose: bool) -> None:
    if not verbose:
        warnings.simplefilter("ignore")
        logging.lastResort = logging.NullHandler()


class Terminal:
    """Hears from the assets as they run."""

    def __init__(self) -> None:
        self.outcomes: dict[tuple[str, str], dict[str, Outcome]] = {}
        """By collection and stage, and then by split."""
        self.problems: list[str] = []
        self.cautions: dict[tuple[str, str], dict[str, str]] = {}
        self._noted: set[str] = set()
        self._bar: tqdm[Never] | None = None

    def note(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            tqdm.write(printable(message), file=sys.stderr)

    def progress(self, label: str, done: int, total: int) -> None:
        if done == 0 or self._bar is None:
            self._close_bar()
            self._bar = tqdm(desc=label, total=total, unit="shard", leave=False, disable=None)
        self._bar.update(done - self._bar.n)
        if done == total:
            self._close_bar()

    def refreshed(self, collection: str, stage: str, outcomes: dict[str, Outcome]) -> None:
        self.outcomes.setdefault((collection, stage), {}).update(outcomes)

    def problem(self, message: str) -> None:
        self._close_bar()
        self.problems.append(message)

    def caution(self, collection: str, check: str, findings: dict[str, str]) -> None:
        self.cautions[collection, check] = findings

    def require_success(self, succeeded: bool) -> None:
        if self.problems or not succeeded:
            unknown = "The Dagster run failed. Run the command again with --verbose to see why."
            raise TileAssetsError("\n".join(dict.fromkeys(self.problems)) or unknown)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
