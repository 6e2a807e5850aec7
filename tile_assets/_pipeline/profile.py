"""What there is to show about a built table. The UI and the report show the same."""

from dataclasses import dataclass

import polars as pl

from tile_assets._drawing.charts import Chart, config_chart, label_chart, opcode_chart
from tile_assets._pipeline.outcome import Outcome
from tile_assets._store.output import Output
from tile_assets._store.parquet import scan_parts

_PREVIEW_ROWS, _PREVIEW_COLUMNS = 5, 10


@dataclass(frozen=True)
class Profile:
    rows: int
    size: int
    shards: int
    preview: pl.DataFrame
    chart: Chart | None


def standing_outcome(output: Output, collection: str, split: str, table: str) -> Outcome:
    records = output.records(collection, split, table)
    return Outcome({part.shard: record for part, record in records.items() if record})


def profile(output: Output, collection: str, split: str, table: str, outcome: Outcome) -> Profile:
    parts = [record.parts[table] for record in outcome.records.values()]
    preview = pl.DataFrame()
    if first := next((part for part in parts if part.rows), None):
        rows = scan_parts([output.folder(collection, table, split) / first.name])
        shown = [name for name, dtype in rows.collect_schema().items() if dtype != pl.Binary]
        preview = rows.select(shown[:_PREVIEW_COLUMNS]).head(_PREVIEW_ROWS).collect()
    chart = None
    if table == "config":
        chart = config_chart(file.configs for file in outcome.files.values() if not file.error)
    elif table in ("opcode_counts", "training") and (tally := outcome.tally()).total():
        chart = label_chart(tally) if table == "training" else opcode_chart(tally)
    return Profile(outcome.rows(table), outcome.size(table), len(parts), preview, chart)
