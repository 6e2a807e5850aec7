from typing import Any

import click

from tile_assets._cli import options
from tile_assets._schema.collections import COLLECTIONS, SPLITS
from tile_assets._schema.settings import BAD_FILE_POLICIES

_REMEMBERED = "[default: as last time, or {}]"


@click.command()
@options.source
@options.out
@options.collections
@options.splits
@click.option(
    "--max-configs",
    type=click.IntRange(min=0),
    help=f"Configs a file in `training`, 0 for all. {_REMEMBERED.format(500)}",
)
@click.option("--seed", type=int, help=f"Seeds the draw of configs. {_REMEMBERED.format(0)}")
@click.option(
    "--dedupe/--no-dedupe",
    default=None,
    help=f"Merge identical configs before the draw. {_REMEMBERED.format('no')}",
)
@click.option(
    "--on-bad-file",
    type=click.Choice(BAD_FILE_POLICIES),
    help=f"Fail, or build without bad files. {_REMEMBERED.format('fail')}",
)
@options.workers
@click.option(
    "--memory", metavar="SIZE", help="A budget, such as 1GB, kept by working on fewer shards."
)
@options.engine
@options.master
@options.spark_conf
@click.option("--dry-run", is_flag=True, help="Say what is stale and why, and change nothing.")
@click.option("--force", is_flag=True, help="Rebuild everything.")
@click.option("--prune", is_flag=True, help="Remove built splits that the source no longer has.")
@options.verbose
def build(collections: tuple[str, ...], splits: tuple[str, ...], **flags: Any) -> None:
    """Build the tables, redoing only what is stale."""
    from tile_assets._cli.building import Request, run_build

    chosen = [name for name in COLLECTIONS if name in collections]
    run_build(Request(chosen, [split for split in SPLITS if split in splits], **flags))
