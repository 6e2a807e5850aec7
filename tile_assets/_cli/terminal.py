"""What commands print."""

import json
import logging
import warnings

import click

from tile_assets._errors import printable


def say(message: object = "") -> None:
    click.echo(printable(str(message)))


def say_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def hush(verbose: bool) -> None:
    if not verbose:
        warnings.simplefilter("ignore")
        logging.lastResort = logging.NullHandler()
