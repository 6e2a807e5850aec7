"""Call a user's feature on one shard, and validate what it returns."""

import inspect
import re
from collections.abc import Mapping

import polars as pl

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds.layout_rows import with_layouts
from tile_assets._src.schema.runs import runs
from tile_assets._src.tables.inputs import Shard
from tile_assets._src.tables.table import KEYS, Table
from tile_assets._src.tables.user_features import DTYPES, KEY_TABLES
from tile_assets._src.utils.user_code import describe_error

_UNCURATED = {"keep": True, "weight": 1.0, "always": False}


class FeatureFault(Exception):
    """What a feature did wrong, the files that show it, and the way out."""

    def __init__(self, what: str, way_out: str, files: list[str] | None = None) -> None:
        self.what, self.way_out, self.files = what, way_out, files


def call_feature(shard: Shard, feature: Table, *, even_without_rows: bool = False) -> pl.DataFrame:
    """Run a feature, and return its rows in table order.

    On a first run, they define its columns.
    """
    keys = shard.read(KEY_TABLES[feature.per], feature.key)
    if feature.per in ("graph", "edge"):
        keys = keys.unique(maintain_order=True)
    if keys.is_empty() and not even_without_rows:
        return feature.schema.to_frame()
    if feature.is_curation and shard.split == "test":
        return _curated(keys.with_columns(keep=True), [])
    files = runs(keys)[0].to_list() or list(shard.files)
    try:
        rows = _result(shard, feature, files)
        if not feature.is_curation:
            _require_good_columns(shard, feature, rows)
        return _in_order(feature, _typed(feature, rows), keys)
    except FeatureFault as fault:
        names, outcome = fault.files or files, ""
        if shard.split:
            names = [f"{shard.split}/{name}.npz" for name in names]
            outcome = " No table of this collection was changed."
        raise TileAssetsError(
            f"{feature.title}, on {format_list(names, 3)}, {fault.what}. {fault.way_out}.{outcome}"
        ) from fault.__cause__


def inputs_of(shard: Shard, feature: Table, files: list[str] | None) -> dict[str, pl.LazyFrame]:
    """Return what a feature is given of these files: its input tables.

    Only a curation is given runtimes.
    """
    frames = {}
    for name in feature.inputs:
        measured = [column.name for column in shard.tables[name].columns if column.measured]
        rows = shard.scan(name).drop(() if feature.is_curation else measured)
        if name == "config" and shard.kind.has_config_nodes:
            # A lazy frame reads a column only if it is selected.
            unused = () if _is_lazy(feature, name) else feature.unused_columns
            rows = with_layouts(rows, lambda _: shard.choices()).drop(unused)
        frames[name] = rows if files is None else rows.filter(pl.col("file_id").is_in(files))
    return frames


def _is_lazy(feature: Table, name: str) -> bool:
    assert feature.function
    return "LazyFrame" in str(inspect.signature(feature.function).parameters[name].annotation)


def run_feature(
    feature: Table, inputs: Mapping[str, pl.LazyFrame], files: list[str] | None = None
) -> pl.DataFrame:
    """Call a feature. A fault names `files`."""
    frames = {n: rows if _is_lazy(feature, n) else rows.collect() for n, rows in inputs.items()}
    try:
        result = feature(**frames)
        result = result.collect() if isinstance(result, pl.LazyFrame) else result
    except (Exception, SystemExit, pl.exceptions.PanicException) as error:
        # As text, which survives the way back from a worker.
        raise FeatureFault(f"raised {describe_error(error)}", "Fix it", files) from error
    if not isinstance(result, pl.DataFrame):
        raise FeatureFault(
            f"returned a {type(result).__name__}", "Return a Polars DataFrame", files
        )
    return _curated(result, files) if feature.is_curation else result


def _curated(rows: pl.DataFrame, files: list[str] | None) -> pl.DataFrame:
    """Validate a curation's rows, and add the columns that it has left out."""
    keys, given = KEYS["config"], set(rows.columns) - set(KEYS["config"])
    if not (given and given <= _UNCURATED.keys() and set(keys) <= set(rows.columns)):
        raise FeatureFault(
            f"returned the columns {format_list(rows.columns)}",
            "Return file_id, config_id, and any of keep, weight and always",
            files,
        )
    for name in given:
        dtype, wanted = rows.schema[name], "numbers" if name == "weight" else "booleans"
        if not (dtype.is_numeric() if name == "weight" else dtype == pl.Boolean):
            raise FeatureFault(f"returned {name} as {dtype}", f"Return {wanted}", files)
    rows = rows.with_columns(**{n: value for n, value in _UNCURATED.items() if n not in given})
    weight = pl.col("weight").cast(pl.Float32)
    is_valid = weight.is_finite() & (weight >= 0)
    is_valid &= pl.col("keep").is_not_null() & pl.col("always").is_not_null()
    if len(wrong := rows.filter(~is_valid.fill_null(False))):
        values = ", ".join(f"{name} {wrong[name][0]}" for name in ("config_id", *sorted(given)))
        raise FeatureFault(
            f"returned {values}",
            "Return no null, and a weight that is finite and at least 0",
            [str(wrong["file_id"][0])],
        )
    return rows.select(*keys, "keep", weight, always=pl.col("always") & pl.col("keep"))


def _result(shard: Shard, feature: Table, files: list[str]) -> pl.DataFrame:
    # Files that have no rows, such as bad ones, are not passed to the feature.
    chosen = None if len(files) == len(shard.files) else files
    try:
        return run_feature(feature, inputs_of(shard, feature, chosen), chosen)
    except FeatureFault:
        for file_id in files if len(files) > 1 else ():  # To name the file that it fails on.
            run_feature(feature, inputs_of(shard, feature, [file_id]), [file_id])
        raise


def _require_good_columns(shard: Shard, feature: Table, rows: pl.DataFrame) -> None:
    names = [name for name in rows.columns if name not in feature.key]
    if not names or not set(feature.key) <= set(rows.columns):
        raise FeatureFault(
            f"returned the columns {format_list(rows.columns)}",
            f"Return the keys {', '.join(feature.key)}, and at least one numeric column",
        )
    if feature.values and set(names) != (known := {column.name for column in feature.values}):
        raise FeatureFault(
            "returned other columns than on other files: "
            f"{format_list(sorted(known ^ set(names)))}",
            "Return the same ones for every file",
        )
    # DuckDB and Spark ignore the case of a column's name.
    taken = {name.lower(): "a table" for name in ("split", *shard.kind.measurements)}
    training = set(shard.tables["training"].schema) - {column.name for column in feature.values}
    taken |= {name.lower(): "training" for name in training}
    for other in shard.tables.values():
        if other.is_feature and not other.is_curation and other.name != feature.name:
            taken |= {column.name.lower(): other.name for column in other.values}
    taken |= dict.fromkeys(feature.key, "its key")
    for name in names:
        dtype = rows.schema[name]
        if not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
            raise FeatureFault(
                f"returned {name!r} as {dtype}", "Return numbers, or drop that column"
            )
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise FeatureFault(f"returned {name!r}", "Name it with letters, digits and underscores")
        if name.lower() in taken:
            raise FeatureFault(
                f"returned {name!r}, a name in use in {taken[name.lower()]}", "Rename it"
            )
        taken[name.lower()] = feature.name


def _typed(feature: Table, rows: pl.DataFrame) -> pl.DataFrame:
    schema = dict(feature.schema)
    if not feature.values:
        schema |= {
            name: _storable(rows.schema[name]) for name in rows.columns if name not in schema
        }
    return pl.DataFrame([_cast(rows[name], dtype) for name, dtype in schema.items()])


def _storable(dtype: pl.DataType) -> pl.DataType:
    other = pl.Int8() if dtype == pl.Boolean else pl.Int64() if dtype.is_integer() else pl.Float64()
    return DTYPES.get(str(dtype), other)


def _cast(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    if column.dtype in (dtype, pl.Null) or column.dtype.is_decimal():
        return column.cast(dtype)
    if (column.dtype.is_numeric() or column.dtype == pl.Boolean) == dtype.is_numeric():
        cast = column.cast(dtype, strict=False)
        if not dtype.is_numeric() or cast.cast(column.dtype, strict=False).equals(column):
            return cast
    raise FeatureFault(
        f"returned {column.name!r} as {column.dtype}, where its table has {dtype}",
        "Other files gave it that type. Cast it to one type for all",
    )


def _in_order(feature: Table, rows: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
    given = rows[keys.columns]
    if given.equals(keys):
        return rows
    faults = {
        "repeated": given.filter(given.is_duplicated()),
        "dropped": keys.join(given, on=keys.columns, how="anti", maintain_order="left"),
        "made up": given.join(keys, on=keys.columns, how="anti", maintain_order="left"),
    }
    for fault, wrong in faults.items():
        if len(wrong):
            key = ", ".join(f"{name} {value!r}" for name, value in wrong.row(0, named=True).items())
            raise FeatureFault(
                f"{fault} the row of {key}",
                f"Return one row for each key ({', '.join(keys.columns)}) that it is given, with "
                + (
                    "keep=False to drop it" if feature.is_curation else "null where it has no value"
                ),
                sorted(set(wrong["file_id"]) & set(keys["file_id"])),
            )
    return keys.join(rows, on=keys.columns, how="left", maintain_order="left")
