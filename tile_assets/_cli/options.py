"""Options that several commands share."""

import click

from tile_assets._schema.collections import COLLECTIONS, SPLITS, TILE

source = click.option(
    "--source",
    metavar="DIR",
    help="The npz files. [default: $TILE_ASSETS_SOURCE, the last one built, or data/sample]",
)
out = click.option(
    "--out", metavar="DIR", help="The tables. [default: $TILE_ASSETS_OUT or data/tables]"
)
collection = click.option(
    "--collection",
    type=click.Choice(list(COLLECTIONS)),
    default=TILE.name,
    show_default=True,
    help="The collection.",
)
collections = click.option(
    "--collection",
    "collections",
    type=click.Choice(list(COLLECTIONS)),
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
