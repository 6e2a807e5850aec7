import json
from typing import Any

import click

from tile_assets._cli import options


@click.command()
@options.source
@options.out
@options.as_json
def status(source: str | None, out: str | None, as_json: bool) -> None:
    """Say what is built, what is stale, and why."""
    from tile_assets._cli.summary import say_settings, say_stale
    from tile_assets._cli.terminal import say, say_table
    from tile_assets._errors import name_some
    from tile_assets._pipeline.status import status_of
    from tile_assets._pipeline.survey import survey
    from tile_assets._pipeline.warehouse import Warehouse
    from tile_assets._schema.collections import SPLITS
    from tile_assets._sizes import format_size

    warehouse = Warehouse.open(source, out)
    surveys = survey(warehouse)
    report = status_of(warehouse, surveys)
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return

    def rows(entry: dict[str, Any] | None) -> str:
        return (
            f"{entry['rows']:,}{' (stale)' * bool(entry['stale'])}"
            if entry and entry["shards"]
            else "-"
        )

    say_settings(warehouse)
    say()
    lines = [
        (f"{name}/{table}", *(rows(splits.get(split)) for split in SPLITS), format_size(size))
        for name, collection in report["collections"].items()
        for table, splits in collection["tables"].items()
        if (size := sum(entry["bytes"] for entry in splits.values()))
    ]
    say_table(("Rows in", *SPLITS, "Size"), lines, "lrrrr")
    say("" if lines else "Nothing is built. Run `tile-assets build`.")
    if report["synthetic"] and not warehouse.source.synthetic_id:
        say("The tables hold synthetic data. The next build replaces them all.")
    for name, collection in report["collections"].items():
        for split in collection["missing_from_source"]:
            say(f"{name} {split} is built, but the source has no files for it.")
        for check, ids in collection["failed_checks"].items():
            say(f"{name} fails {check}: {name_some(ids, 2)}")
    say_stale([found for found in surveys if found.in_source])
