from typing import TYPE_CHECKING

import click

from tile_assets._cli import flags

if TYPE_CHECKING:
    from tile_assets._project import Project


@click.command()
@flags.with_project()
@flags.snapshot
@click.option("--to", metavar="FILE", help="The page to write. [default: report.html in --out]")
def report(project: "Project", snapshot: str | None, to: str | None) -> None:
    """Write a profile of the dataset as one HTML page."""
    from tile_assets._files import located, replacing
    from tile_assets._query.opening import open_snapshot
    from tile_assets._report.page import report_page

    opened = open_snapshot((options := project._options).out, snapshot)
    page, path = report_page(opened, options), located(to or opened.root / "report.html")
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", errors="backslashreplace")
    click.echo(f"Wrote {path}.")
