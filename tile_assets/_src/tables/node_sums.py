from itertools import pairwise

import numpy as np
import polars as pl

from tile_assets._src.schema.columns import (
    FILE_ID,
    FLOAT64,
    Column,
    as_columns,
    copied,
    feature_matrix,
)
from tile_assets._src.schema.names import NODE_FEATURES
from tile_assets._src.schema.runs import runs
from tile_assets._src.tables.table import table
from tile_assets._src.utils.numbers import offsets

_COLUMNS = copied("node", FILE_ID) + [
    Column(name, FLOAT64, "Summed over nodes.", (f"node.{name}",), "Node feature sums")
    for name in NODE_FEATURES
]


@table(per="graph", columns=_COLUMNS, version=1, joined=True)
def node_sums(node: pl.DataFrame) -> pl.DataFrame:
    """Each node feature, summed over a graph's nodes."""
    (files, lengths), features = runs(node), feature_matrix(node, NODE_FEATURES)
    sums = np.empty((len(files), len(NODE_FEATURES)))
    # In node order, file by file: a sum's rounding must not depend on the file's neighbours.
    for index, (start, end) in enumerate(pairwise(offsets(lengths))):
        sums[index] = features[start:end].sum(axis=0, dtype=np.float64)
    return files.to_frame().hstack(as_columns(NODE_FEATURES, [sums]))
