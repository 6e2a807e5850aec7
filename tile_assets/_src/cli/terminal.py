"""What commands print."""

import json
import logging
import warnings

import click

from tile_assets._src.errors import printable


def echo(message: object = "") -> None:
    click.echo(printable(str(message)))


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def quiet(verbose: bool) -> None:
    if not verbose:
        warnings.simplefilter("ignore")
        logging.lastResort = logging.NullHandler()


def echo_note(message: object) -> None:
    click.echo(printable(str(message)), err=True)
