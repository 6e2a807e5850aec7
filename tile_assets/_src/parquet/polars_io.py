"""How a table's rows are laid out in a Parquet file, and read back."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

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
_STREAMED_ROW_GROUP = 200_000


def write_parquet(path: Path, rows: pl.DataFrame) -> None:
    is_wide = rows.width > _WIDE
    groups = max(round(len(rows) / (_WIDE_ROW_GROUP if is_wide else _NARROW_ROW_GROUP)), 1)
    buffer = io.BytesIO()  # Through memory, so that a full disk is a plain OSError.
    # Level 3 shrinks the long runs in wide tables for free. On configs it gains 1% and costs 20%.
    rows.write_parquet(
        buffer, compression_level=3 if is_wide else 1, row_group_size=len(rows) // groups + 1
    )
    path.write_bytes(buffer.getbuffer())


def stream_parquet(path: Path, schema: pl.Schema, batches: Iterable["pa.Table"]) -> None:
    """Write a row group for each batch, holding one at a time."""
    if pl.Int8 in schema.values():  # Polars encodes these in half of PyArrow's time.
        frames = (pl.DataFrame(batch) for batch in batches)
        rows = register_io_source(lambda *_: frames, schema=schema)
        rows.sink_parquet(path, compression_level=1, row_group_size=_STREAMED_ROW_GROUP)
        return

    import pyarrow.parquet as pq  # Tile builds never need it, and it is slow to import.

    with (
        path.open("wb") as file,
        pq.ParquetWriter(
            file,
            schema.to_frame().to_arrow().schema,
            compression="zstd",
            compression_level=3,
            use_dictionary=[name for name, dtype in schema.items() if dtype == pl.String],
            write_statistics=[name for name, dtype in schema.items() if dtype != pl.Binary],
            write_batch_size=64,  # A page can end only after so many rows, which may be long.
        ) as writer,
    ):
        for batch in batches:
            writer.write_table(batch)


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
