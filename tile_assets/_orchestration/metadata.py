"""Tables and checks as the UI shows them.

File names go only into plain text, JSON and table values, never into Markdown.
"""

from collections.abc import Mapping
from typing import Any

import dagster as dg
import polars as pl

from tile_assets._drawing.charts import markdown_image
from tile_assets._orchestration.steps import key_of
from tile_assets._pipeline.outcome import Outcome
from tile_assets._pipeline.profile import profile
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import Collection
from tile_assets._schema.tables import Table
from tile_assets._sizes import format_size

LISTED = 1000
"""The most file ids in one piece of metadata."""


def column_metadata(collection: Collection, table: Table) -> dict[str, Any]:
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
    warehouse: Warehouse, collection: Collection, split: str, table: str, outcome: Outcome
) -> dict[str, Any]:
    if not outcome.records:
        return {"dagster/partition_row_count": 0, "note": f"This table has nothing for {split}."}
    shown = profile(warehouse.output, collection.name, split, table, outcome)
    metadata: dict[str, Any] = {
        "dagster/partition_row_count": shown.rows,
        "source_files": outcome.source_files,
        "parquet_files": shown.shards,
        "bytes": shown.size,
        "size": format_size(shown.size),
        "shards_rebuilt": outcome.rebuilt,
        "shards_reused": max(shown.shards - outcome.rebuilt, 0),
        "rebuilt_because": dg.MetadataValue.json(
            {why: names[:LISTED] for why, names in outcome.reasons.items()}
        ),
        "path": dg.MetadataValue.path(warehouse.output.folder(collection.name, table, split)),
        "data": "synthetic" if warehouse.output.is_synthetic else str(warehouse.source.root),
    }
    if table == "training":
        metadata["settings"] = str(warehouse.settings)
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
