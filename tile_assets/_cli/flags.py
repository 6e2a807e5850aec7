"""Options that several commands share."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from tile_assets._errors import TileAssetsError
from tile_assets._schema.collections import SPLITS, TILE_XLA, Collection

Command = Callable[..., None]


def _collection(name: str) -> str:
    try:
        return Collection(name).name
    except TileAssetsError as error:
        raise click.BadParameter(str(error)) from None


COLLECTION = click.types.convert_type(_collection)
COLLECTION.name = "name"

source = click.option(
    "--source",
    metavar="DIR",
    help="The npz files. [default: $TILE_ASSETS_SOURCE, the last one built, or data/sample]",
)
_out = click.option(
    "--out", metavar="DIR", help="The tables. [default: $TILE_ASSETS_OUT or data/tables]"
)
collection = click.option(
    "--collection",
    type=COLLECTION,
    default=TILE_XLA,
    show_default=True,
    help="The collection.",
)
collections = click.option(
    "--collection",
    "collections",
    type=COLLECTION,
    multiple=True,
    help="Only this collection. May be repeated.",
)
splits = click.option(
    "--split",
    "splits",
    type=click.Choice(SPLITS),
    multiple=True,
    help="Only this split. May be repeated.",
)
_project = click.option(
    "--project",
    metavar="MODULE:NAME",
    help="A tile_assets.Project, which flags override. [default: $TILE_ASSETS_PROJECT]",
)
snapshot = click.option("--snapshot", metavar="ID", help="A number or a tag. [default: the latest]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
verbose = click.option("--verbose", is_flag=True, help="Show Dagster's log and warnings.")
workers = click.option(
    "--workers", type=click.IntRange(min=1), help="Shards to work on at once. [default: the cores]"
)
engine = click.option(
    "--engine",
    type=click.Choice(["local", "spark"]),
    default="local",
    show_default=True,
    help="Where shards are worked on.",
)
master = click.option("--master", metavar="URL", help="The Spark master, with --engine spark.")
spark_conf = click.option(
    "--spark-conf", metavar="KEY=VALUE", multiple=True, help="A Spark setting. May be repeated."
)


def with_project(*overriding: str) -> Callable[[Command], Command]:
    """Gives a command its `project`, which --out and these flags override where given."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(project: str | None, **given: Any) -> None:
            from tile_assets._project import load_project

            overrides = {name: given.pop(name) for name in ("out", *overriding)}
            source = click.get_current_context().get_parameter_source
            typed = {
                n: v
                for n, v in overrides.items()
                if source(n) != click.core.ParameterSource.DEFAULT
            }
            command(project=load_project(project, **typed), **given)

        return _out(_project(run))

    return decorate


def with_snapshot(command: Command) -> Command:
    """Gives a command that only reads the `snapshot` that its flags choose."""

    @wraps(command)
    def run(out: str | None, project: str | None, snapshot: str | None, **given: Any) -> None:
        from tile_assets._query.opening import open_snapshot

        where: Any = out
        if not out and (project or os.environ.get("TILE_ASSETS_PROJECT")):
            from tile_assets._project import load_project

            where = load_project(project)._out
        command(snapshot=open_snapshot(where, snapshot), **given)

    return _out(_project(snapshot(run)))
