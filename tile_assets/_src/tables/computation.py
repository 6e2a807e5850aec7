import numpy as np
import polars as pl

from tile_assets._src.schema.columns import BOOLEAN, FILE_ID, INT32, STRUCTURE, Column
from tile_assets._src.schema.runs import repeated
from tile_assets._src.tables.checks import WarningCheck, each_file
from tile_assets._src.tables.inputs import Graphs
from tile_assets._src.tables.table import table

_COLUMNS = (
    FILE_ID,
    Column("computation_id", INT32, "Counts from 0 in node order.", STRUCTURE),
    Column("first_node", INT32, "The first of its consecutive nodes.", STRUCTURE),
    Column("node_count", INT32, "How many nodes it has.", STRUCTURE),
    Column("root_node", INT32, "The node whose value it returns.", STRUCTURE),
    Column("is_entry", BOOLEAN, "True for the computation that the program starts in.", STRUCTURE),
    Column(
        "call_depth",
        INT32,
        "The longest chain of calls to it from the entry, which has 0. -1 if it is uncalled.",
        STRUCTURE,
    ),
)
_CONVENTIONAL = WarningCheck(
    "conventional_graphs",
    "Each graph divides into computations with one root each, and no call recurses.",
    "whose roots do not divide the graph into computations",
    each_file(lambda file: file.unconventional),
)


@table(per="computation", columns=_COLUMNS, version=1, warnings=[_CONVENTIONAL])
def computation(graphs: Graphs) -> pl.DataFrame:
    """One row for each computation: the entry, fusion bodies, reducers, loop bodies and so on."""
    found, starts = graphs.computations, graphs.starts
    return pl.DataFrame(
        {
            "file_id": repeated(graphs.by_id, np.bincount(found.graph)),
            "computation_id": found.ids,
            "first_node": (found.first - starts[found.graph]).astype(np.int32),
            "node_count": np.diff(found.first, append=starts[-1]).astype(np.int32),
            "root_node": (found.root - starts[found.graph]).astype(np.int32),
            "is_entry": found.is_entry,
            "call_depth": found.call_depth.astype(np.int32),
        }
    )
