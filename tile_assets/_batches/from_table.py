"""What `Batches.from_table` fills in: a table's files, its features, and their scaling."""

from collections.abc import Mapping
from typing import Any

import pyarrow.parquet as pq

from tile_assets._arguments import one_of
from tile_assets._batches.finishing import as_list
from tile_assets._batches.outputs import name_outputs
from tile_assets._errors import TileAssetsError
from tile_assets._query.opening import stored_tables
from tile_assets._schema.collections import SPLITS
from tile_assets._store.snapshot import Snapshot
from tile_assets._store.stored_file import StoredFile
from tile_assets._tables.training import NOT_FEATURES
from tile_assets.transforms import MinMax, Standardize

_SCALINGS = {"standard": (Standardize, "mean", "std"), "minmax": (MinMax, "min", "max")}


def table_arguments(
    snapshot: Snapshot,
    table: str,
    split: str,
    collection: str,
    scale: str | None,
    drop_constant: bool,
    options: Mapping[str, Any],
) -> tuple[list[StoredFile], dict[str, Any]]:
    """The files and the options for `Batches`."""
    declared = stored_tables(snapshot, collection)
    one_of("table", table, declared)
    one_of("split", split, SPLITS)
    if scale is not None:
        one_of("scale", scale, _SCALINGS)
    needs_stats = scale is not None or drop_constant
    if needs_stats and table != "training":
        raise TileAssetsError(
            f"scale and drop_constant go by column_stats, which describes training and not "
            f"{table}. Leave them out, or pass transforms with statistics of your own."
        )
    filled, files = dict(options), list(snapshot.files(collection, table, split).values())
    with pq.ParquetFile(files[0].verified()) as first:
        names = first.schema_arrow.names
    features = [name for name in names if name not in NOT_FEATURES]
    if filled.get("columns") is None:
        if table == "training":
            filled["columns"] = {"x": features, "y": "label"}
        elif "layout_index" in names:  # It is null for most nodes.
            filled.setdefault("dtype", {"layout_index": "float32"})
        elif declared[table].is_feature:  # Any of them may have nulls.
            filled.setdefault("dtype", dict.fromkeys(features, "float64"))
    if needs_stats:
        stats = _feature_stats(snapshot, collection, set(features))
        if drop_constant:
            filled["columns"] = _without_constants(name_outputs(filled["columns"]), stats)
        if scale is not None:
            filled["transforms"] = _with_scaling(filled, scale, stats)
    return files, filled


_Stats = Mapping[str, Mapping[str, Any]]


def _feature_stats(snapshot: Snapshot, collection: str, features: set[str]) -> _Stats:
    (stored,) = snapshot.files(collection, "column_stats", "train").values()
    snapshot.require_joinable(collection, ["column_stats"], "train", directly=True)
    with pq.ParquetFile(stored.verified()) as file:
        stats = {row["column"]: row for row in file.read(use_threads=False).to_pylist()}
    # Rounding can leave a constant column a trace of spread, which scaling would blow up.
    return {
        name: row | {"std": 0} if row["is_constant"] else row
        for name, row in stats.items()
        if name in features
    }


def _without_constants(
    columns: Mapping[str, str | list[str]], stats: _Stats
) -> dict[str, str | list[str]]:
    constant = {name for name, row in stats.items() if row["is_constant"]}
    kept: dict[str, str | list[str]] = {}
    for output, names in columns.items():
        if isinstance(names, str):
            if names not in constant:
                kept[output] = names
        elif varying := [name for name in names if name not in constant]:
            kept[output] = varying
        else:
            raise TileAssetsError(
                f"Every column of {output!r} is constant in train, so drop_constant leaves none. "
                "Choose other columns, or turn it off."
            )
    return kept


def _with_scaling(options: Mapping[str, Any], scale: str, stats: _Stats) -> Any:
    """Scaling comes before the user's transforms, since the statistics are of the stored values."""
    transforms = options.get("transforms") or {}
    if not isinstance(transforms, Mapping):
        return transforms
    scaling, first, second = _SCALINGS[scale]
    scaled = dict(transforms)
    for output, names in name_outputs(options["columns"]).items():
        listed = [names] if isinstance(names, str) else names
        if any(name in stats for name in listed):
            # With 0 and 1, either scaling leaves a key or the label as it is.
            rows = [stats.get(name, {first: 0, second: 1}) for name in listed]
            statistics = ([row[key] or 0 for row in rows] for key in (first, second))
            scaled[output] = [scaling(*statistics), *as_list(transforms.get(output, []))]
    return scaled
