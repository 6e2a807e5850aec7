from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.cli.terminal import echo, quiet
from tile_assets._src.options import CODE_OPTIONS, FIELDS

if TYPE_CHECKING:
    from tile_assets._src.project import Project


@click.command()
@flags.with_project(*(name for name in FIELDS if name not in ("out", *CODE_OPTIONS)))
@click.option(
    "--feature",
    "built_in",
    type=click.Choice(["tile_costs", "layout_costs", "node_costs", "choice_costs"]),
    multiple=True,
    help="Add a built-in feature, until a build with --prune. May be repeated.",
)
@click.option(
    "--curation",
    type=click.Choice(["drop_implausible"]),
    help="Use the built-in curation, until a build with --prune.",
)
@click.option("--dry-run", is_flag=True, help="Show what is stale and why, and change nothing.")
@click.option("--force", is_flag=True, help="Rebuild everything.")
@click.option(
    "--prune",
    is_flag=True,
    help="Remove splits that the source lacks, and features or a curation that the project lacks.",
)
@flags.verbose
def build(project: "Project", **switches: bool) -> None:
    """Build the tables, redoing only what is stale."""
    quiet(switches["verbose"])
    echo(project.build(**switches))
