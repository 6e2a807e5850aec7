"""Per-graph counts and sums of the nodes.

Each function takes `files`, with one row a graph in table order, so that none can go missing.
"""

from itertools import pairwise

import numpy as np
import polars as pl

from tile_assets._features.arrays import feature_matrix, opcode_ids
from tile_assets._schema.graph import Ints
from tile_assets._schema.names import NODE_FEATURES, OPCODE_COLUMNS


def owners(files: pl.DataFrame, rows: pl.DataFrame) -> Ints:
    """For each row, the position of its file in `files`."""
    runs = rows["file_id"].rle().struct.unnest()
    position = {file_id: index for index, file_id in enumerate(files["file_id"])}
    return np.repeat(np.array([position[file_id] for file_id in runs["value"]], "i8"), runs["len"])


def opcode_counts(files: pl.DataFrame, node: pl.DataFrame) -> pl.DataFrame:
    cells = opcode_ids(node["node_opcode"]).astype(np.int64) * len(files) + owners(files, node)
    counts = np.bincount(cells, minlength=len(OPCODE_COLUMNS) * len(files)).astype(np.int32)
    columns = counts.reshape(len(OPCODE_COLUMNS), len(files))
    return pl.DataFrame(
        {"file_id": files["file_id"], **dict(zip(OPCODE_COLUMNS, columns, strict=True))}
    )


def node_sums(files: pl.DataFrame, node: pl.DataFrame) -> pl.DataFrame:
    features = feature_matrix(node, NODE_FEATURES)
    bounds = np.searchsorted(owners(files, node), np.arange(len(files) + 1))
    sums = np.empty((len(NODE_FEATURES), len(files)))
    # In node order, file by file: a sum's rounding must not depend on the file's neighbours.
    for index, (start, end) in enumerate(pairwise(bounds)):
        sums[:, index] = features[start:end].sum(axis=0, dtype=np.float64)
    return pl.DataFrame(
        {"file_id": files["file_id"], **dict(zip(NODE_FEATURES, sums, strict=True))}
    )
