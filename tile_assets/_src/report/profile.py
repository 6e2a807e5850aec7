"""What there is to show about a built table. The UI and the report show the same."""

from collections import Counter
from dataclasses import dataclass

import polars as pl

from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.read.output import file_metadata
from tile_assets._src.report.charts import Chart, config_chart, label_chart, opcode_chart
from tile_assets._src.snapshots.snapshot import Snapshot

_PREVIEW_ROWS, _PREVIEW_COLUMNS = 5, 10
_TALLY_CHARTS = {"opcode_counts": opcode_chart, "training": label_chart}


@dataclass(frozen=True)
class Profile:
    rows: int
    size: int
    shards: int
    preview: pl.DataFrame
    chart: Chart | None


def profile(snapshot: Snapshot, collection: str, table: str, split: str) -> Profile:
    stored, preview = snapshot.table(collection, table, split), pl.DataFrame()
    if first := next((shard for shard, part in stored.parts.items() if part.rows), None):
        rows = scan_parquet(snapshot.files(collection, table, split)[first].verified())
        shown = [name for name, dtype in rows.collect_schema().items() if dtype != pl.Binary]
        preview = rows.select(shown[:_PREVIEW_COLUMNS]).head(_PREVIEW_ROWS).collect()
    chart, tally = None, Counter[str]()
    if table == "config":
        files = file_metadata(snapshot, collection, split).values()
        chart = config_chart(file.configs for file in files if not file.error)
    elif table in _TALLY_CHARTS:
        for summary in snapshot.summaries(collection, table, split):
            tally.update(summary["tally"])
        chart = _TALLY_CHARTS[table](tally) if tally.total() else None
    return Profile(stored.rows, stored.size, len(stored.parts), preview, chart)
