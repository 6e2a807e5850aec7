"""`load_arrays`: one file's npz arrays, from the tables."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._errors import TileAssetsError
from tile_assets._features.arrays import arrays_from_rows
from tile_assets._reading.lookup import StoredFile, find_file
from tile_assets._schema.collections import collection_named
from tile_assets._store.output import Output
from tile_assets._store.parquet import read_rows


def load_arrays(
    file_id: str,
    split: str | None = None,
    collection: str = "tile_xla",
    out: str | os.PathLike[str] | None = None,
    *,
    configs: Iterable[int] | slice | None = None,
) -> dict[str, NDArray[Any]]:
    """The arrays of a source file, with exactly its values.

    `split` is needed only if the id occurs in several. `configs` chooses configs by id, in the
    order given, and the rest are not read.
    """
    with find_file(Output.at(out), [collection_named(collection)], split, file_id) as file:
        rows = {table: file.rows(table) for table in ("file", "node", "edge")}
        config = file.rows("config") if configs is None else _chosen(file, configs)
    return arrays_from_rows(file.collection.kind, config=config, **rows)


def _chosen(file: StoredFile, configs: Iterable[int] | slice) -> pl.DataFrame:
    path = file.path("config")
    positions = file.scan("config", row_index="position").select("position").collect().to_series()
    count = len(positions)
    ids = np.arange(count)[configs] if isinstance(configs, slice) else np.array(list(configs))
    if not len(ids):
        return file.scan("config").clear().collect()
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TileAssetsError(
            f"configs holds {ids.dtype} values. Give whole config ids or a slice."
        )
    if len(stray := ids[(ids < 0) | (ids >= count)]):
        raise TileAssetsError(
            f"{file.file_id} has no config {stray[0]}. Its {count:,} configs count from 0."
        )
    distinct, order = np.unique(ids.astype(np.int64), return_inverse=True)
    return pl.concat(read_rows(path, distinct + positions[0]))[order]
