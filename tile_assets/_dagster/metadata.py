"""Tables and checks as the UI shows them.

File names go only into plain text, JSON and table values, never into Markdown.
"""

from collections.abc import Mapping
from typing import Any

import dagster as dg
import polars as pl

from tile_assets._build.run import Outcome
from tile_assets._dagster.steps import key_of
from tile_assets._report.charts import markdown_image
from tile_assets._report.profile import profile
from tile_assets._sizes import format_size
from tile_assets._tables.table import Table

LISTED = 1000
"""The most file ids in one piece of metadata."""


def column_metadata(collection: str, table: Table) -> dict[str, Any]:
    columns = [dg.TableColumn(c.name, str(c.dtype), c.description) for c in table.columns]
    lineage = {
        column.name: [
            dg.TableColumnDep(key_of(collection, parent), name)
            for parent, _, name in (source.partition(".") for source in column.sources)
        ]
        for column in table.columns
        if column.sources
    }
    return {
        "dagster/column_schema": dg.TableSchema(columns),
        "dagster/column_lineage": dg.TableColumnLineage(lineage),
    }


def partition_metadata(
    outcome: Outcome, collection: str, split: str, table: Table
) -> dict[str, Any]:
    snapshot, name = outcome.snapshot, table.name
    if split not in snapshot.splits(collection, name):
        return {"dagster/partition_row_count": 0, "note": f"This table has nothing for {split}."}
    shown, rebuilt = profile(snapshot, collection, name, split), outcome.rebuilt[split][name]
    reasons = outcome.reasons.get(split, {}).get(name, {})
    metadata: dict[str, Any] = {
        "dagster/partition_row_count": shown.rows,
        "snapshot": snapshot.number,
        "source_files": snapshot.table(collection, "file", split).rows,
        "parquet_files": shown.shards,
        "bytes": shown.size,
        "size": format_size(shown.size),
        "shards_rebuilt": rebuilt,
        "shards_reused": max(shown.shards - rebuilt, 0),
        "rebuilt_because": dg.MetadataValue.json(
            {k: names[:LISTED] for k, names in reasons.items()}
        ),
        "path": dg.MetadataValue.path(snapshot.plain_folder(collection, name, split)),
        "data": "synthetic" if snapshot.is_synthetic else str(snapshot.source),
    }
    if table.settings:
        metadata["settings"] = str(outcome.settings)
    if len(shown.preview):
        metadata["preview"] = table_value(shown.preview)
    if shown.chart:
        metadata["plot"] = dg.MetadataValue.md(markdown_image(shown.chart.svg()))
    return metadata


def table_value(rows: pl.DataFrame) -> dg.TableMetadataValue:
    records = [
        dg.TableRecord(
            {name: str(cell) if isinstance(cell, list) else cell for name, cell in row.items()}
        )
        for row in rows.iter_rows(named=True)
    ]
    columns = [dg.TableColumn(name, str(dtype)) for name, dtype in rows.schema.items()]
    return dg.MetadataValue.table(records, dg.TableSchema(columns))


def check_result(
    key: dg.AssetCheckKey, findings: Mapping[str, str], severity: dg.AssetCheckSeverity
) -> dg.AssetCheckResult:
    """`findings` has each offending `<split>/<file_id>`, with any detail."""
    listed = list(findings)[:LISTED]
    metadata: dict[str, Any] = {
        "offending_files": len(findings),
        "file_ids": dg.MetadataValue.json(listed),
    }
    if details := {name: findings[name] for name in listed if findings[name]}:
        metadata["details"] = dg.MetadataValue.json(details)
    return dg.AssetCheckResult(
        passed=not findings,
        asset_key=key.asset_key,
        check_name=key.name,
        severity=severity,
        metadata=metadata,
    )
