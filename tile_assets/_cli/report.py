import click

from tile_assets._cli import options


@click.command()
@options.out
@click.option("--to", metavar="FILE", help="The page to write. [default: report.html in --out]")
def report(out: str | None, to: str | None) -> None:
    """Write a profile of the dataset as one HTML page."""
    from tile_assets._pipeline.report import report_page
    from tile_assets._sources.discovery import absolute
    from tile_assets._store.output import Output

    output = Output.at(out)
    page, path = report_page(output), absolute(to) if to else output.root / "report.html"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8", errors="backslashreplace")
    click.echo(f"Wrote {path}.")
