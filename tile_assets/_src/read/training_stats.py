"""The statistics of `training`'s features: of the train split, or of some files."""

from collections.abc import Container, Iterator, Sequence

import numpy as np
import pyarrow.parquet as pq

from tile_assets._src.parquet.arrow_io import file_rows, read_arrow, row_groups, vector
from tile_assets._src.read.output import stored_tables
from tile_assets._src.read.selection import StoredShard
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.tables.statistics import (
    ColumnStats,
    Moments,
    describe_columns,
    moments_by_file,
)
from tile_assets._src.tables.training import not_features, per_graph_columns


def training_stats(
    snapshot: Snapshot, collection: str, shards: Sequence[StoredShard] | None
) -> dict[str, ColumnStats]:
    """Return the statistics of `training` over these shards, or else from `column_stats`."""
    if shards is None:
        (stored,) = snapshot.files(collection, "column_stats", "train").values()
        snapshot.require_joinable(collection, ["column_stats"], "train", directly=True)
        rows = [list(row.values()) for row in read_arrow(stored.verified()).to_pylist()]
        stats = {name: ColumnStats(*values) for name, *values in rows}
    else:
        names = pq.read_schema(shards[0].file("training").verified()).names[2:]
        per_graph = per_graph_columns(stored_tables(snapshot, collection).values())
        parts = [each for shard in shards for each in _moments_of(shard, names, per_graph)]
        stats = describe_columns(names, parts)
    others = not_features(list(stats))
    return {name: each for name, each in stats.items() if name not in others}


def _moments_of(
    shard: StoredShard, names: Sequence[str], per_graph: Container[str]
) -> Iterator[Moments]:
    for group in row_groups(shard.file("training").verified(), ["file_id", *names]):
        places = [rows for file_id, rows in file_rows(group).items() if shard.has(file_id)]
        if places:
            firsts, every = np.array([rows.start for rows in places]), np.r_[tuple(places)]
            columns = (
                (name, vector(group[name], "f8")[firsts if name in per_graph else every])
                for name in names
            )
            yield moments_by_file(columns, np.array([rows.stop - rows.start for rows in places]))
