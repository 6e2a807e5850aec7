import numpy as np
import polars as pl

from tile_assets._src.schema.columns import BOOLEAN, FILE_ID, INT32, STRUCTURE, Column, from_npz
from tile_assets._src.schema.runs import repeated
from tile_assets._src.tables.checks import files_where, per_row
from tile_assets._src.tables.inputs import Graphs, Shard
from tile_assets._src.tables.table import Table, table

_INDEX = from_npz("edge_index")
_COLUMNS = (
    FILE_ID,
    Column("from", INT32, "The consumer.", _INDEX),
    Column("to", INT32, "The operand, or the root of the computation that is called.", _INDEX),
    Column("is_call", BOOLEAN, "True when the edge calls another computation.", STRUCTURE),
)


def edges_in_range(shard: Shard, _: Table, rows: pl.DataFrame) -> list[str]:
    """Both ends of each edge are nodes of its graph."""
    low, high = pl.min_horizontal("from", "to"), pl.max_horizontal("from", "to")
    return files_where(rows, (low < 0) | (high >= per_row(shard, rows, "nodes")))


@table(per="edge", columns=_COLUMNS, version=1, checks=[edges_in_range])
def edge(graphs: Graphs) -> pl.DataFrame:
    """One row for each row of `edge_index`, repeats included."""
    ends = np.concatenate([graph.edge_index for graph in graphs.each]).astype(np.int32)
    return pl.DataFrame(
        {
            "file_id": repeated(graphs.by_id, [len(graph.edge_index) for graph in graphs.each]),
            "from": ends[:, 0],
            "to": ends[:, 1],
            "is_call": graphs.computations.is_call,
        }
    )
