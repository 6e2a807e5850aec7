from functools import reduce
from operator import or_

import numpy as np
import polars as pl

from tile_assets._src.schema.columns import (
    BOOLEAN,
    FILE_ID,
    INT32,
    STRING,
    STRUCTURE,
    Column,
    as_columns,
    from_npz,
    matrix_columns,
)
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.names import NODE_FEATURES, OPCODES
from tile_assets._src.schema.runs import positions, repeated
from tile_assets._src.tables.checks import Files, Findings, WarningCheck, each_file
from tile_assets._src.tables.inputs import Graphs
from tile_assets._src.tables.table import table

_COLUMNS = (
    FILE_ID,
    Column("node_id", INT32, "The node's position in its file.", from_npz("node_feat")),
    Column("node_opcode", STRING, "The name of the node's operation.", from_npz("node_opcode")),
    *matrix_columns(NODE_FEATURES, "node_feat"),
    Column("computation_id", INT32, "The computation that holds the node.", STRUCTURE),
    Column("is_output", BOOLEAN, "True for the one node that is the program's output.", STRUCTURE),
)


def _unseen_opcodes(files: Files) -> Findings:
    seen = reduce(or_, (file.opcodes for (split, _), file in files.items() if split == "train"), 0)

    def unseen(file: FileMetadata) -> str | None:
        if not (new := file.opcodes & ~seen):
            return None
        return ", ".join(name for bit, name in enumerate(OPCODES) if new >> bit & 1)

    return each_file(unseen)(files) if seen else {}


_SEEN_IN_TRAIN = WarningCheck(
    "opcodes_seen_in_train",
    "Valid and test use only opcodes that train has.",
    "with opcodes that train lacks",
    _unseen_opcodes,
    compares_with_train=True,
)


@table(
    per="node",
    columns=lambda kind, _: (*_COLUMNS, *kind.node_columns),
    version=1,
    warnings=[_SEEN_IN_TRAIN],
)
def node(graphs: Graphs) -> pl.DataFrame:
    """One row for each node."""
    found, counts = graphs.computations, np.diff(graphs.starts)
    is_output = np.zeros(graphs.starts[-1], np.bool_)
    is_output[found.root[found.is_entry]] = True
    opcodes = np.concatenate([graph.node_opcode for graph in graphs.each])
    before = {
        "file_id": repeated(graphs.by_id, counts),
        "node_id": positions(counts),
        "node_opcode": pl.Series(OPCODES).gather(opcodes),
    }
    features = as_columns(NODE_FEATURES, [graph.node_feat for graph in graphs.each])
    after = {"computation_id": found.ids[found.of_node], "is_output": is_output}
    own = graphs.kind.node_values(graphs.each)
    return pl.DataFrame(before).hstack(features).hstack(pl.DataFrame(after | own))
