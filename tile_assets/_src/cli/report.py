from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.options import read_variables

if TYPE_CHECKING:
    from tile_assets._src.project import Project


@click.command()
@flags.with_project()
@flags.snapshot
@click.option("--to", metavar="FILE", help="The page to write. [default: report.html in --out]")
def report(project: "Project", snapshot: str | None, to: str | None) -> None:
    """Write a profile of the dataset as one HTML page."""
    from tile_assets._src.read.output import open_snapshot
    from tile_assets._src.report.page import report_page
    from tile_assets._src.storage.uri import resolve_uri

    opened = open_snapshot((options := read_variables(project)).out, snapshot)
    page, path = report_page(opened, options), resolve_uri(to or opened.root / "report.html")
    if to:  # It may be a link or a device, which must not be replaced.
        path.parent.make_folder()
        path.write_text(page, "utf-8", errors="backslashreplace")
    else:
        with path.atomic_write() as draft:
            draft.write_text(page, "utf-8", errors="backslashreplace")

    click.echo(f"Wrote {path}.")
