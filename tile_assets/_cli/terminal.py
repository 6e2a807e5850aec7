"""What commands print."""

import json
import logging
import warnings
from collections.abc import Mapping

import click

from tile_assets._errors import printable


def say(message: object = "") -> None:
    click.echo(printable(str(message)))


def say_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def say_scores(title: str, rows: Mapping[str, Mapping[str, float | None]]) -> None:
    from tile_assets._build.wording import text_table

    def cell(name: str, value: float | None) -> str:
        style = ".1%" if name.endswith("slowdown") else "," if name == "graphs" else ".3f"
        return "-" if value is None else format(value, style)

    names = list(next(iter(rows.values())))
    headers = [name.replace("top_", "top-").replace("_", " ") for name in names]
    lines = [(label, *(cell(name, row[name]) for name in names)) for label, row in rows.items()]
    say(text_table((title, *headers), lines, "l" + "r" * len(names)) + "\n")


def hush(verbose: bool) -> None:
    if not verbose:
        warnings.simplefilter("ignore")
        logging.lastResort = logging.NullHandler()
