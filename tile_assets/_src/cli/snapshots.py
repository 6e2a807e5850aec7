"""`history`, `tag`, `diff` and `gc`."""

from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.cli.terminal import echo, echo_json
from tile_assets._src.errors import format_list, plural
from tile_assets._src.schema.settings import Settings
from tile_assets._src.utils.sizes import format_size

if TYPE_CHECKING:
    from tile_assets._src.project import Project


@click.command()
@flags.with_project()
@flags.as_json
def history(project: "Project", as_json: bool) -> None:
    """List the snapshots, newest first."""
    entries = project.history()
    if as_json:
        return echo_json(entries)
    for entry in entries:
        tags = f"  ({', '.join(entry['tags'])})" if entry["tags"] else ""
        echo(f"{entry['snapshot']}  {entry['time']}  {Settings(**entry['settings'])}{tags}")
        echo("".join(f"    {change}\n" for change in entry["changes"]))
    return None if entries else echo("There are no snapshots. Run `tile-assets build`.")


@click.command()
@click.argument("name")
@click.argument("snapshot", required=False)
@flags.with_project()
@click.option("--delete", is_flag=True, help="Remove the name, so that gc may remove its snapshot.")
def tag(project: "Project", name: str, snapshot: str | None, delete: bool) -> None:
    """Give a snapshot a name, so that it is never removed. By default, the latest."""
    number = project.tag(name, snapshot, delete=delete)
    named = f"snapshot {number}" if number else "a snapshot"
    echo(f"{name} {'no longer ' * delete}names {named}.")


@click.command()
@click.argument("first")
@click.argument("second", required=False)
@flags.with_project()
@flags.as_json
def diff(project: "Project", first: str, second: str | None, as_json: bool) -> None:
    """Say what differs between two snapshots.

    Each is a number or a tag. The second is by default the latest.
    """
    found = project.diff(first, second)
    if as_json:
        return echo_json(found)
    lines = [
        *(f"{name}: {old} -> {new}" for name, (old, new) in found["settings"].items()),
        *(f"{key}.npz: {change}" for key, change in found["files"].items()),
        *(
            f"{name}: {' -> '.join('absent' if n is None else plural(n, 'row') for n in rows)}"
            for name, rows in found["tables"].items()
        ),
    ]
    return echo("\n".join(lines) or "They have the same files, settings and tables.")


@click.command()
@flags.with_project()
@click.option(
    "--older-than",
    metavar="AGE",
    default="7d",
    show_default=True,
    help="Keep each snapshot that was the latest within this time, such as 12h or 0s.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and remove nothing.")
def gc(project: "Project", older_than: str, dry_run: bool) -> None:
    """Remove the snapshots and files that nothing needs."""
    gone = project.gc(older_than, dry_run=dry_run)
    numbers = f" ({format_list(gone['snapshots'])})" if gone["snapshots"] else ""
    echo(
        f"{'Would remove' if dry_run else 'Removed'} {plural(len(gone['snapshots']), 'snapshot')}"
        f"{numbers} and {plural(gone['files'], 'file')} of {format_size(gone['bytes'])}."
    )
