import numpy as np
import polars as pl

from tile_assets._src.schema.columns import FILE_ID, INT32, Column, from_npz
from tile_assets._src.schema.names import LAYOUT_SLOTS
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import Table, table

_SOURCE = from_npz("node_config_feat")
_COLUMNS = (
    FILE_ID,
    Column("node_id", INT32, "A configurable node.", from_npz("node_config_ids")),
    Column("choice_id", INT32, "From 0, in the order in which configs first use them.", _SOURCE),
    *(
        Column(name, pl.Int8(), f"Value {index} of the layout.", _SOURCE, "The layout's values")
        for index, name in enumerate(LAYOUT_SLOTS)
    ),
)


def numbered_in_order(shard: Shard, _: Table, rows: pl.DataFrame) -> list[str]:
    """Nodes are in `layout_index` order, and each one's choices count from 0."""
    from tile_assets._src.parquet.arrow_io import row_groups, vector

    nodes = shard.read("node", ["node_id", "layout_index"]).drop_nulls().sort("layout_index")
    has_configs = any(file.configs for file in shard.files.values())
    found, is_sound, last = [], True, (-1, -1)
    for group in (
        row_groups(shard.stored["choice"](), ["node_id", "choice_id"]) if len(rows) else ()
    ):
        node_ids, ids = (
            np.append(at, vector(each, "i4")) for at, each in zip(last, group, strict=True)
        )
        goes_on = (np.diff(ids) == 1) & (np.diff(node_ids) == 0)
        is_sound &= bool((goes_on | (ids[1:] == 0)).all())
        found += node_ids[1:][ids[1:] == 0].tolist()
        last = node_ids[-1], ids[-1]
    is_sound &= found == (nodes["node_id"].to_list() if has_configs else [])
    return [] if is_sound else list(shard.files)


@table(per="choice", columns=_COLUMNS, version=1, kinds=("layout",), checks=[numbered_in_order])
def choice(shard: Shard) -> pl.DataFrame:
    """One row for each configurable node and each layout that some config gives it."""
    # The rows of a file that is read are streamed, and never pass through here.
    return shard.tables["choice"].schema.to_frame()
