import numpy as np
import polars as pl

from tile_assets._src.schema.columns import FILE_ID, INT32, Column, as_columns, copied, opcode_ids
from tile_assets._src.schema.names import OPCODE_COLUMNS, OPCODES
from tile_assets._src.schema.runs import owners, runs
from tile_assets._src.tables.checks import files_where, per_row
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import Table, table

_COLUMNS = copied("node", FILE_ID) + [
    Column(column, INT32, f"Nodes that are `{name}`.", ("node.node_opcode",), "Opcode counts")
    for column, name in zip(OPCODE_COLUMNS, OPCODES, strict=True)
]


def counts_sum_to_nodes(shard: Shard, _: Table, rows: pl.DataFrame) -> list[str]:
    """A graph's opcode counts add up to its node count."""
    totals = pl.Series(rows[:, 1:].to_numpy().sum(axis=1))
    return files_where(rows, pl.lit(totals != per_row(shard, rows, "nodes")))


def _totals(_: Shard, rows: pl.DataFrame) -> dict[str, dict[str, int]]:
    totals = zip(OPCODES, rows[:, 1:].to_numpy().sum(axis=0).tolist(), strict=True)
    return {"tally": {name: total for name, total in totals if total}}


@table(
    per="graph",
    columns=_COLUMNS,
    version=1,
    checks=[counts_sum_to_nodes],
    joined=True,
    summary=_totals,
)
def opcode_counts(node: pl.DataFrame) -> pl.DataFrame:
    """How many nodes of each opcode a graph has."""
    files, _ = runs(node)
    cells = opcode_ids(node["node_opcode"]).astype(np.int64) * len(files) + owners(files, node)
    counts = np.bincount(cells, minlength=len(OPCODES) * len(files)).astype(np.int32)
    by_file = counts.reshape(len(OPCODES), len(files)).T
    return files.to_frame().hstack(as_columns(OPCODE_COLUMNS, [by_file]))
