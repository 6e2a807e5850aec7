from typing import TYPE_CHECKING

import click

from tile_assets._cli import flags

if TYPE_CHECKING:
    from tile_assets._store.snapshot import Snapshot


@click.command()
@flags.with_snapshot
@click.option("--to", metavar="FILE", help="The page to write. [default: report.html in --out]")
def report(snapshot: "Snapshot", to: str | None) -> None:
    """Write a profile of the dataset as one HTML page."""
    from tile_assets._files import absolute
    from tile_assets._report.page import report_page

    page, path = report_page(snapshot), absolute(to or snapshot.root / "report.html")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8", errors="backslashreplace")
    click.echo(f"Wrote {path}.")
