"""Tables and checks as the UI shows them.

File names go only into plain text, JSON and table values, never into Markdown.
"""

from typing import Any

import dagster as dg
import polars as pl

from tile_assets._src.build.outcome import Outcome
from tile_assets._src.dagster.naming import Names
from tile_assets._src.read.output import dropped_configs, stored_features
from tile_assets._src.report.charts import markdown_image
from tile_assets._src.report.profile import profile
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.table import Table, curation_among
from tile_assets._src.utils.sizes import format_size

LISTED = 1000
"""The most file ids in one piece of metadata."""


def column_metadata(names: Names, collection: str, table: Table) -> dict[str, Any]:
    columns = [dg.TableColumn(c.name, str(c.dtype), c.description) for c in table.columns]
    lineage = {
        column.name: [
            dg.TableColumnDep(names.key(collection, parent), name)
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
    snapshot: Snapshot, collection: str, table: str, split: str, outcome: Outcome | None
) -> dict[str, Any]:
    """Return a partition's metadata.

    The row count covers all splits, since the overview shows the latest event's.
    """
    stored = {s: snapshot.table(collection, table, s) for s in snapshot.splits(collection, table)}
    metadata: dict[str, Any] = {
        "dagster/row_count": sum(each.rows for each in stored.values()),
        "dagster/partition_row_count": stored[split].rows if split in stored else 0,
    }
    if split not in stored:
        return metadata | {"note": f"This table has nothing for {split}."}
    shown = profile(snapshot, collection, table, split)
    metadata |= {
        "snapshot": snapshot.number,
        "source_files": snapshot.table(collection, "file", split).rows,
        "parquet_files": shown.shards,
        "bytes": shown.size,
        "size": format_size(shown.size),
        "path": dg.MetadataValue.path(str(snapshot.plain_folder(collection, table, split))),
        "data": "synthetic" if snapshot.is_synthetic else str(snapshot.source),
    }
    if outcome:
        rebuilt = outcome.rebuilt[split][table]
        reasons = outcome.reasons.get(split, {}).get(table, {})
        metadata |= {
            "shards_rebuilt": rebuilt,
            "shards_reused": max(shown.shards - rebuilt, 0),
            "rebuilt_because": dg.MetadataValue.json(
                {reason: names[:LISTED] for reason, names in reasons.items()}
            ),
        }
    curation = curation_among(stored_features(snapshot, collection))
    if curation and table in (curation.name, "training"):
        counts = dropped_configs(snapshot, collection).get(split, {})
        metadata |= {"curation": curation.name, "configs_dropped": counts.get("dropped", 0)}
    if settings := stored[split].settings:
        metadata["settings"] = ", ".join(f"{name}: {value}" for name, value in settings.items())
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
