"""`tile-assets inspect`: what a Parquet file, folder or glob would take in memory."""

import json
from collections import defaultdict
from typing import Any

import click

from tile_assets._src.cli import flags
from tile_assets._src.errors import format_list, plural
from tile_assets._src.utils.sizes import format_size


@click.command()
@click.argument("path")
@click.option("--columns", "each_column", is_flag=True, help="List every column.")
@flags.as_json
def inspect(path: str, each_column: bool, as_json: bool) -> None:
    """Show the size and smallest dtypes of any Parquet data.

    PATH is a file, a folder or a quoted glob. Every value is read once, in little memory.
    """
    from tile_assets._src.loaders.rows.inspection import inspect_data

    found = inspect_data(path)
    click.echo(json.dumps(found, indent=2) if as_json else _describe(found, each_column))


def _describe(found: dict[str, Any], each_column: bool) -> str:
    columns = found["columns"]
    smallest = sum(column["smallest_bytes"] for column in columns)
    summary = (
        f"{plural(found['rows'], 'row')} of {plural(len(columns), 'column')}, in "
        f"{plural(found['files'], 'file')} and {plural(found['row_groups'], 'row group')} "
        f"(the largest has {plural(found['largest_row_group'], 'row')}).\n"
        f"{format_size(found['bytes_on_disk'])} on disk. In memory, "
        f"{format_size(found['bytes_in_memory'])} as stored and {format_size(smallest)} in the "
        "smallest lossless dtypes."
    )
    if partial := [column["name"] for column in columns if not column["in_every_file"]]:
        summary += f"\nNot in every file: {format_list(partial)}."
    casts = [
        (name, format_size(cast["bytes"]), f"{cast['lossy_columns']:,}")
        for name, cast in found["numbers_as"].items()
    ]
    return "\n\n".join(
        [
            summary,
            _table(casts, "All numbers as", "In memory", "Columns it cannot hold exactly"),
            _table(
                _by_type(columns, each_column),
                *("Stored as", "In memory", "Smallest lossless", "In memory", "Count", "Columns"),
            ),
        ]
    )


def _by_type(columns: list[dict[str, Any]], each_column: bool) -> list[tuple[str, ...]]:
    alike = defaultdict(list)
    for column in columns:
        alike[
            column["type"], column["smallest_dtype"] or "-", each_column and column["name"]
        ].append(column)
    return [
        (
            stored,
            format_size(sum(column["bytes"] for column in members)),
            smallest,
            format_size(sum(column["smallest_bytes"] for column in members)),
            f"{len(members):,}",
            format_list((column["name"] for column in members), limit=1),
        )
        for (stored, smallest, _), members in (
            alike.items() if each_column else sorted(alike.items())
        )
    ]


def _table(rows: list[Any], *headers: str) -> str:
    from tabulate import tabulate

    return tabulate(rows, headers, disable_numparse=True)
