"""How a table's rows are laid out in a Parquet file, and read back."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars.io.plugins import register_io_source

from tile_assets._src.storage.uri import StoragePath, resolve_uri

if TYPE_CHECKING:
    import pyarrow as pa

# Small enough that one file's rows bring few others along, and large enough to compress well.
_NARROW_ROW_GROUP, _WIDE_ROW_GROUP = 65_000, 20_000
_WIDE = 100
_STREAMED_ROW_GROUP, _PAGE_BYTES = 200_000, 1 << 20


def write_options(rows: pl.DataFrame) -> dict[str, Any]:
    """Return the arguments with which Polars writes these rows."""
    is_wide = rows.width > _WIDE
    groups = max(round(len(rows) / (_WIDE_ROW_GROUP if is_wide else _NARROW_ROW_GROUP)), 1)
    # Level 3 shrinks the long runs in wide tables for free. On configs it gains 1% and costs 20%.
    return {"compression_level": 3 if is_wide else 1, "row_group_size": len(rows) // groups + 1}


def write_parquet(path: Path, rows: pl.DataFrame) -> None:
    buffer = io.BytesIO()  # Through memory, so that a full disk is a plain OSError.
    rows.write_parquet(buffer, **write_options(rows))
    path.write_bytes(buffer.getbuffer())


def stream_parquet(path: Path, schema: pl.Schema, batches: Iterable["pa.Table"]) -> None:
    """Write a row group for each batch, holding one at a time."""
    remaining = iter(batches)
    first = list(islice(remaining, 2))
    if pl.Int8 in schema.values():  # Polars encodes these in half of PyArrow's time.
        _write_with_polars(path, schema, map(pl.DataFrame, chain(first, remaining)), len(first) > 1)
        return

    import pyarrow.parquet as pq  # Tile builds never need it, and it is slow to import.

    # A page can end only after so many rows, which may be long.
    row_bytes = first[0].nbytes // max(len(first[0]), 1) if first else 0
    rows_a_page = max(1, min(8192, _PAGE_BYTES // (row_bytes + 1)))
    with (
        path.open("wb") as file,
        pq.ParquetWriter(
            file,
            schema.to_frame().to_arrow().schema,
            compression="zstd",
            compression_level=3,
            use_dictionary=[name for name, dtype in schema.items() if dtype == pl.String],
            write_statistics=[name for name, dtype in schema.items() if dtype != pl.Binary],
            write_batch_size=rows_a_page,
        ) as writer,
    ):
        for batch in chain(first, remaining):
            writer.write_table(batch)


def _write_with_polars(
    path: Path, schema: pl.Schema, frames: Iterator[pl.DataFrame], is_long: bool
) -> None:
    if not is_long:
        write_parquet(path, pl.concat([schema.to_frame(), *frames], rechunk=True))
        return
    failures: list[Exception] = []

    def read(*_: object) -> Iterator[pl.DataFrame]:
        try:
            yield from frames
        except Exception as error:
            failures.append(error)
            raise

    rows = register_io_source(read, schema=schema)
    try:
        rows.sink_parquet(path, compression_level=1, row_group_size=_STREAMED_ROW_GROUP)
    except pl.exceptions.ComputeError as error:
        if failures:  # Older Polars hides the source's error in one of its own.
            raise failures[0] from None
        # Polars reports a full disk in this way, and the build knows what to do with an OSError.
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
        raise


def scan_parquet(*paths: Path | StoragePath, schema: pl.Schema | None = None) -> pl.LazyFrame:
    # Without glob=False, brackets in a folder's name would be read as a pattern.
    return pl.scan_parquet(
        [resolve_uri(path).local_copy() for path in paths],
        glob=False,
        hive_partitioning=False,
        schema=schema,
    )


def read_parquet(path: Path, columns: Sequence[str] | None = None) -> pl.DataFrame:
    rows = scan_parquet(path)
    return (rows if columns is None else rows.select(columns)).collect(engine="in-memory")


def read_rows(path: Path, positions: NDArray[np.int64]) -> Iterator[pl.DataFrame]:
    """Yield the rows at these ascending positions, reading only the row groups that hold them."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, pre_buffer=False) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        for group, end in enumerate(accumulate(sizes)):
            start = end - sizes[group]
            if np.diff(np.searchsorted(positions, (start, end))):
                rows = file.read_row_group(group, use_threads=False)
                yield pl.DataFrame(_rows_among(rows, start, positions))


def _rows_among(rows: "pa.Table", start: int, positions: NDArray[np.int64]) -> "pa.Table":
    """Return the rows at these ascending positions, where the first of `rows` is number `start`."""
    wanted = positions[slice(*np.searchsorted(positions, (start, start + len(rows))))] - start
    return rows.take(pl.Series(wanted).to_arrow())  # To take NumPy's, it would import pandas.
