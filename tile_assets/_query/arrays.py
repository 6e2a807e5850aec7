"""`load_arrays`: one file's npz arrays, from the tables."""

from __future__ import annotations  # So that `help` shows them as they are written.

import reprlib
from collections.abc import Iterable

import numpy as np
import polars as pl

from tile_assets._errors import TileAssetsError
from tile_assets._files import Location
from tile_assets._kinds import kind_of
from tile_assets._kinds.kind import Arrays, Kind
from tile_assets._parquet import read_rows, scan_parquet
from tile_assets._query.lookup import FileRows, find_file
from tile_assets._query.opening import open_snapshot
from tile_assets._schema.columns import feature_matrix, opcode_ids
from tile_assets._schema.names import NODE_FEATURES


def load_arrays(
    file_id: str,
    split: str | None = None,
    collection: str = "tile_xla",
    out: Location | None = None,
    *,
    configs: Iterable[int] | slice | None = None,
    snapshot: int | str | None = None,
) -> Arrays:
    """The arrays of a source file, with exactly its values.

    `split` is needed only if the id occurs in several. `configs` chooses configs by id, in the
    order given, and the rest are not read.
    """
    kind = kind_of(collection)
    file = find_file(open_snapshot(out, snapshot), [collection], split, file_id)
    config = file.rows("config") if configs is None else _chosen(file, configs)
    return arrays_from_rows(kind, file.rows("file"), file.rows("node"), file.rows("edge"), config)


def arrays_from_rows(
    kind: Kind, file: pl.DataFrame, node: pl.DataFrame, edge: pl.DataFrame, config: pl.DataFrame
) -> Arrays:
    """One file's arrays, with the types that the official files use."""
    return {
        "node_feat": feature_matrix(node, NODE_FEATURES),
        "node_opcode": opcode_ids(node["node_opcode"]),
        "edge_index": edge["from", "to"].to_numpy(order="c").astype(np.int64),
        "config_runtime": config["config_runtime"].to_numpy(writable=True),
        **kind.arrays_of(file, node, config),
    }


def _chosen(file: FileRows, configs: Iterable[int] | slice) -> pl.DataFrame:
    rows = scan_parquet(path := file.path("config"))
    positions = (
        rows.with_row_index().filter(file_id=file.file_id).select("index").collect()["index"]
    )
    count = len(positions)
    try:
        ids = np.arange(count)[configs] if isinstance(configs, slice) else np.array(list(configs))
    except (TypeError, ValueError):
        ids = np.array([None])
    if not len(ids):
        return rows.clear().collect()
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TileAssetsError(
            f"configs is {reprlib.repr(configs)}. Give a list of whole config ids, or a slice, "
            "such as slice(64) for the first 64."
        )
    if len(stray := ids[(ids < 0) | (ids >= count)]):
        raise TileAssetsError(
            f"{file.file_id} has no config {stray[0]}. Its {count:,} configs count from 0."
        )
    distinct, order = np.unique(ids.astype(np.int64), return_inverse=True)
    return pl.concat(read_rows(path, distinct + positions[0]))[order]
