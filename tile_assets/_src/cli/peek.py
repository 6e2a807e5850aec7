from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.schema.collections import SPLITS

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot


@click.command()
@click.argument("table")
@flags.with_snapshot
@flags.collection
@click.option("--split", type=click.Choice(SPLITS), help="[default: the first that is built]")
@click.option(
    "-n", "--rows", type=click.IntRange(min=0), default=10, show_default=True, help="Rows to print."
)
@click.option("--columns", metavar="A,B", help="The columns to print. [default: those that fit]")
def peek(
    table: str,
    snapshot: "Snapshot",
    collection: str,
    split: str | None,
    rows: int,
    columns: str | None,
) -> None:
    """Print the first rows of a table, or of `examples`."""
    import shutil

    import polars as pl

    from tile_assets._src.cli.terminal import echo
    from tile_assets._src.errors import TileAssetsError, suggest
    from tile_assets._src.read.scan import scan
    from tile_assets._src.report.templates import cell_text
    from tile_assets._src.utils.display import TextTable

    frame = scan(table, split, collection, snapshot.root, snapshot=snapshot.number or None)
    head = frame.head(rows).collect()
    known = head.columns
    wanted = [name.strip() for name in columns.split(",")] if columns else known
    for name in wanted:
        if name not in known:
            raise TileAssetsError(f"{table} has no column {name!r}.{suggest(name, known)}")
    head = head[list(dict.fromkeys(wanted))]

    shown: dict[str, list[str]] = {}
    room = max(shutil.get_terminal_size((120, 0)).columns, 100)
    for column in head.get_columns():
        cells = [cell_text(value) for value in column.to_list()]
        room -= max([len(column.name) + 2, *map(len, cells)]) + 2
        if room < 0 and len(shown) > 3 and not columns:
            break
        shown[column.name] = cells
    align = "".join("l" if head.schema[name] == pl.String else "r" for name in shown)
    echo(TextTable.of(list(shown), zip(*shown.values(), strict=True), align))
    synthetic = " of synthetic data" if snapshot.is_synthetic else ""
    hint = ". Choose others with --columns" if len(shown) < len(known) else ""
    echo(
        f"\nThe first {len(head)} rows{synthetic}, and {len(shown)} of {len(known)} columns{hint}."
    )
