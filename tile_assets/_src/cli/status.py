from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.cli.terminal import echo, echo_json

if TYPE_CHECKING:
    from tile_assets._src.project import Project


@click.command()
@flags.with_project("source")
@click.option("--verify", is_flag=True, help="Check every file's hash, and exit with 1 on damage.")
@flags.as_json
def status(project: "Project", verify: bool, as_json: bool) -> None:
    """Say what is built, what is stale, and why."""
    found = project.status(verify=verify)
    (echo_json if as_json else echo)(found)
    if found.get("damaged"):
        raise click.exceptions.Exit(1)
