"""Reading anyone's predictions: a frame, a submission, or a table of predicted costs."""

import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.evaluation.spreadsheet import Sheet, numbers, plain_name, read_sheet
from tile_assets._src.parquet.file_search import find_files
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.schema.collections import OFFICIAL, Collection
from tile_assets._src.storage.uri import Location, StoragePath, is_location, resolve_uri

if TYPE_CHECKING:
    import pandas

Predictions: TypeAlias = "pl.DataFrame | pl.LazyFrame | pandas.DataFrame | Location"
PREDICTIONS = pl.Schema(
    {"collection": pl.String, "file_id": pl.String, "config_id": pl.Int32, "prediction": pl.Float64}
)
"""The schema of the predictions that we write."""

_SUBMISSION = ("ID", "TopConfigs")
_TABLE = ("file_id", "config_id", "prediction")
_SCHEMA = {
    "collection": pl.String,
    "file_id": pl.String,
    "config_id": pl.Int64,
    "prediction": pl.Float64,
}


def read_predictions(given: object, collections: Sequence[str]) -> pl.DataFrame:
    """Return `collection` (null if not given), `file_id`, `config_id` and `prediction`.

    `padding` marks the zeros with which the official trainer may have filled up a short ranking.
    """
    if not is_location(given):
        return _validated("The frame", _from_frame(given))
    path = resolve_uri(given)
    if not path.exists():
        raise TileAssetsError(f"There is no file {path}. Give the path of a CSV or Parquet file.")
    rows = _from_parquet(path) if _is_parquet(path) else _from_csv(path, collections)
    if rows is None:
        raise TileAssetsError(
            f"{path} lacks the columns of predictions. It needs {' and '.join(_SUBMISSION)}, "
            f"or {', '.join(_TABLE)}."
        )
    if rows.is_empty():
        raise TileAssetsError(f"{path} has a header and no rows. Add the predictions.")
    return _validated(path, rows)


def _from_frame(given: object) -> pl.DataFrame:
    # A pandas frame. pandas is not imported here.
    if hasattr(given, "reset_index") and hasattr(given, "columns"):
        given = _from_pandas(given)
    if not isinstance(given, pl.DataFrame | pl.LazyFrame):
        raise TileAssetsError(
            f"predictions is {reprlib.repr(given)}. Pass a Polars or pandas frame of "
            f"{', '.join(_TABLE)}, or the path of one."
        )
    try:
        rows = _columns_of(given.lazy())
    except pl.exceptions.PolarsError as error:
        raise TileAssetsError(
            f"The frame cannot be read as predictions: {error}. Give every row one number."
        ) from None
    if rows is None or rows.is_empty():
        has = (
            "no rows" if rows is not None else f"the columns {format_list(given.collect_schema())}"
        )
        raise TileAssetsError(f"The frame has {has}. Give it rows of {', '.join(_TABLE)}.")
    return rows


def _from_pandas(frame: Any) -> pl.DataFrame:
    """Convert a pandas frame.

    Of other columns, which may hold anything, only the names are kept.
    """
    frame = frame.reset_index([n for n in frame.index.names if n in _SCHEMA and n not in frame])
    known = set(map(plain_name, _SCHEMA))
    frame = frame.assign(**{str(n): 0 for n in frame.columns if plain_name(str(n)) not in known})
    wanted = [name for name in frame.columns if isinstance(name, str)]
    try:
        return pl.from_pandas(frame[wanted])
    except (TypeError, ValueError) as error:
        raise TileAssetsError(
            f"The frame cannot be read as predictions: {error}. Give it plain text and numbers."
        ) from None


def _columns_of(rows: pl.LazyFrame) -> pl.DataFrame | None:
    names = {plain_name(name): name for name in rows.collect_schema()}
    if not all(plain_name(name) in names for name in _TABLE):
        return None
    wanted = {name: names.get(plain_name(name)) for name in _SCHEMA}
    return rows.select(
        (pl.col(found) if found else pl.lit(None))
        .cast(pl.Float64 if name in _TABLE[1:] else pl.String, strict=False)
        .alias(name)
        for name, found in wanted.items()
    ).collect()


def _is_parquet(path: StoragePath) -> bool:
    if path.is_dir():
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _from_parquet(path: StoragePath) -> pl.DataFrame | None:
    parts, known = [], set(map(plain_name, _SCHEMA))
    for file in find_files(path):
        try:
            rows = _columns_of(scan_parquet(file))
            # Polars ignores page checksums, and PyArrow lacks some of Polars' types.
            with (
                suppress(pa.ArrowNotImplementedError),
                pq.ParquetFile(file.local_copy(), page_checksum_verification=True) as parquet,
            ):
                parquet.read([n for n in parquet.schema_arrow.names if plain_name(n) in known])
        except (OSError, pa.ArrowException, pl.exceptions.PolarsError) as error:
            raise TileAssetsError(
                f"{file} cannot be read as Parquet: {error}. Write it again."
            ) from None
        if rows is None:
            return None
        parts.append(rows)
    return pl.concat(parts)


def _from_csv(path: StoragePath, collections: Sequence[str]) -> pl.DataFrame | None:
    sheet = read_sheet(path, (_SUBMISSION, _TABLE))
    if sheet is None:
        return None
    for name in (*_SUBMISSION, *_TABLE):
        if sheet.header.count(plain_name(name)) > 1:
            raise TileAssetsError(f"{path} has two columns called {name}. Remove one.")
    return (
        _submission(path, sheet, collections)
        if "topconfigs" in sheet.header
        else _table(path, sheet)
    )


def _table(path: StoragePath, sheet: Sheet) -> pl.DataFrame:
    for line, row in zip(sheet.lines, sheet.rows, strict=True):
        if "".join(row[len(sheet.header) :]).strip():
            raise TileAssetsError(
                f"{path}, line {line} has more cells than the header. "
                "Quote any number that has a comma, or write it with a decimal point."
            )
    columns = {"collection": pl.repeat(None, len(sheet.rows), dtype=pl.String, eager=True)}
    for name in _SCHEMA:
        if plain_name(name) in sheet.header:
            index = sheet.header.index(plain_name(name))
            columns[name] = pl.Series([row[index] for row in sheet.rows], dtype=pl.String)
            if name != "file_id":  # An id may really start or end with a space.
                columns[name] = columns[name].str.strip_chars()
    # Beside plain ids, 1.000 is a thousand and not a one with decimals.
    if columns["config_id"].str.contains(r"^\d+$").any():
        columns["config_id"] = columns["config_id"].str.replace(
            r"^([1-9]\d{0,2})[.,](\d{3})$", "$1$2"
        )
    for name in _TABLE[1:]:
        texts = columns[name]
        try:
            columns[name] = numbers(texts, sheet.delimiter)
        except ValueError as error:
            raise TileAssetsError(
                f"{path}: the comma in {name} {error} could mark decimals or thousands. "
                "Save the numbers with a decimal point and no grouping."
            ) from None
        for row in columns[name].is_null().arg_true():
            raise TileAssetsError(
                f"{path}, line {sheet.lines[row]}: the {name} of {columns['file_id'][row]} is "
                f"{texts[row]!r}, which is not a number. Give every row one."
            )
    return pl.DataFrame(columns)


def _submission(path: StoragePath, sheet: Sheet, collections: Sequence[str]) -> pl.DataFrame:
    known = [Collection(name) for name in dict.fromkeys((*OFFICIAL, *collections))]
    at_id, at_configs = (sheet.header.index(plain_name(name)) for name in _SUBMISSION)
    rows: list[tuple[str, str, int, int, bool]] = []
    for line, row in zip(sheet.lines, sheet.rows, strict=True):
        name, where = row[at_id].lstrip(), f"{path}, line {line}"
        found = [c for c in known if name.lower().startswith(c.submission_prefix)]
        if not found:
            raise TileAssetsError(
                f"{where}: the ID {name!r} names no collection. Start it with one of "
                f"{', '.join(c.submission_prefix for c in known)}"
            )
        # If semicolons also separate the columns, an unquoted list continues in later cells.
        end = at_configs + 1 if any(sheet.header[at_configs + 1 :]) else None
        configs = re.findall(r"[^;\s]+", ";".join(row[at_configs:end]))
        if not configs or not all(
            re.fullmatch(r"\d{1,9}(\.0+)?", config, re.ASCII) for config in configs
        ):
            raise TileAssetsError(
                f"{where}: TopConfigs of {name} is {';'.join(configs)[:60]!r}. "
                "Give config ids joined by semicolons, best first."
            )
        file_id = name[len(found[0].submission_prefix) :]
        ids = [int(float(config)) for config in configs]
        last = max((rank for rank, config in enumerate(ids) if config), default=0)
        last = max(last, ids.index(0) if 0 in ids else 0)
        rows += [(found[0].name, file_id, n, rank, rank > last) for rank, n in enumerate(ids)]
        rows.append((found[0].name, file_id, -1, -1, False))  # Marks the line, to find repeats.
    frame = pl.DataFrame(rows, _SCHEMA | {"padding": pl.Boolean}, orient="row")
    lines = frame.filter(pl.col("config_id") < 0)
    if len(repeated := lines.filter(lines.is_duplicated())["file_id"].unique(maintain_order=True)):
        raise TileAssetsError(
            f"{path} has several lines for {format_list(repeated)}. Keep one each."
        )
    return frame.filter(pl.col("config_id") >= 0)


def _validated(path: StoragePath | str, rows: pl.DataFrame) -> pl.DataFrame:
    config, prediction = pl.col("config_id"), pl.col("prediction")
    faults = {
        "no file_id": pl.col("file_id").fill_null("") == "",
        "a config_id that is not a whole number": (
            config != config.cast(pl.Int64, strict=False)
        ).fill_null(True),
        "NaN or no prediction": prediction.is_nan().fill_null(True),
        "an infinite prediction": prediction.is_infinite(),
    }
    for fault, test in faults.items():
        if len(wrong := rows.filter(test)):
            cases = wrong.select(
                pl.format(
                    "{} config {}",
                    pl.col("file_id").fill_null(""),
                    config.cast(pl.String).str.strip_suffix(".0").fill_null("?"),
                )
            )
            raise TileAssetsError(
                f"{path} has {fault} for {format_list(cases.to_series())}. Fix those rows."
            )
    if "padding" not in rows:
        rows = rows.with_columns(padding=False)
    return rows.with_columns(config.cast(pl.Int64), pl.col("collection").str.to_lowercase())
