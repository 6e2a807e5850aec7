"""What `Batches.from_table` fills in: a table's files, its features, and their scaling."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from tile_assets._errors import TileAssetsError
from tile_assets._loading.files import Location
from tile_assets._loading.finishing import as_list
from tile_assets._loading.outputs import name_outputs
from tile_assets._schema.collections import collection_named, splits_named
from tile_assets._schema.tables import feature_names, table_named
from tile_assets._store.output import Output
from tile_assets.transforms import MinMax, Standardize

_SCALINGS = {"standard": (Standardize, "mean", "std"), "minmax": (MinMax, "min", "max")}


@contextmanager
def table_arguments(
    table: str,
    split: str,
    collection: str,
    out: Location | None,
    scale: str | None,
    drop_constant: bool,
    options: Mapping[str, Any],
) -> Iterator[tuple[list[Path], dict[str, Any]]]:
    """The files and the options for `Batches`. No build replaces the files meanwhile."""
    kind = collection_named(collection).kind
    schema = table_named(table, kind).schema
    if len(splits_named(split)) > 1:
        raise TileAssetsError("split is None. Name one: train, valid or test.")
    if scale is not None and scale not in _SCALINGS:
        raise TileAssetsError(f"There is no scale {scale!r}. Use {' or '.join(_SCALINGS)}.")
    needs_stats = scale is not None or drop_constant
    if needs_stats and table != "training":
        raise TileAssetsError(
            f"scale and drop_constant go by column_stats, which describes training and not "
            f"{table}. Leave them out, or pass transforms with statistics of your own."
        )
    filled, features = dict(options), feature_names(kind)
    if table == "training" and filled.get("columns") is None:
        filled["columns"] = {"x": features, "y": "label"}
    if "layout_index" in schema and filled.get("columns") is None:
        # It is null for most nodes.
        filled.setdefault("dtype", {"layout_index": "float32"})
    output = Output.at(out)
    tables, splits = (
        ([table, "column_stats"], {split, "train"}) if needs_stats else ([table], {split})
    )
    with output.reading(collection, tables, splits):
        files = output.table_files(collection, table, split)
        if needs_stats:
            stats = _feature_stats(output, collection, set(features))
            if drop_constant:
                filled["columns"] = _without_constants(name_outputs(filled["columns"]), stats)
            if scale is not None:
                filled["transforms"] = _with_scaling(filled, scale, stats)
        yield files, filled


_Stats = Mapping[str, Mapping[str, Any]]


def _feature_stats(output: Output, collection: str, features: set[str]) -> _Stats:
    stats: dict[str, dict[str, Any]] = {}
    for path in output.table_files(collection, "column_stats", "train"):
        with pq.ParquetFile(path) as file:
            stats |= {row["column"]: row for row in file.read(use_threads=False).to_pylist()}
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
