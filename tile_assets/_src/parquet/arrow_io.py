"""Parquet to NumPy through PyArrow alone, on one thread. Unlike Polars, it survives a fork."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import DTypeLike, NDArray


def read_arrow(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with pq.ParquetFile(path, pre_buffer=False) as file:
        return file.read(columns, use_threads=False)


def row_groups(path: Path, columns: Sequence[str]) -> Iterator[pa.Table]:
    with pq.ParquetFile(path, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns, use_threads=False)


def file_rows(rows: pa.Table) -> dict[str, slice]:
    """Return where each file's rows are."""
    found, start = {}, 0
    for entry in pc.value_counts(rows["file_id"]).to_pylist():
        found[entry["values"]] = slice(start, start := start + entry["counts"])
    return found


def vector(column: pa.Array | pa.ChunkedArray, dtype: DTypeLike) -> NDArray[Any]:
    """Read-only, and NaN where a float is null. `to_numpy` would import pandas."""
    wanted = np.dtype(dtype)
    if not len(column):
        return np.zeros(0, wanted)
    stored = np.dtype("u1") if wanted.kind == "b" else wanted
    column = column.cast(pa.from_numpy_dtype(stored), safe=False)
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    values = np.frombuffer(
        column.buffers()[1], wanted, len(column), column.offset * stored.itemsize
    )
    return np.where(vector(column.is_null(), bool), np.nan, values) if column.null_count else values


def matrix_of(
    table: pa.Table, names: Sequence[str], dtype: DTypeLike = "f4", rows: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Return columns as a matrix, of these rows or of all."""
    columns = [vector(table[name], dtype)[slice(None) if rows is None else rows] for name in names]
    matrix = np.empty((len(table if rows is None else rows), len(names)), dtype)
    step = max(1, (1 << 16) // max(len(names), 1))  # So that each block stays in the CPU's cache.
    for start in range(0, len(matrix), step):
        for position, column in enumerate(columns):
            matrix[start : start + step, position] = column[start : start + step]
    return matrix


def factorize(rows: NDArray[Any]) -> tuple[NDArray[np.int32], NDArray[Any]]:
    """Return a number for each row, which only rows of the same bytes share, and the distinct rows.

    Both are in order of first appearance.
    """
    if not rows.size:
        return np.zeros(len(rows), np.int32), rows[:1]
    width, content = rows.shape[1] * rows.itemsize, pa.py_buffer(np.ascontiguousarray(rows))
    found = pa.Array.from_buffers(pa.binary(width), len(rows), [None, content]).dictionary_encode()
    distinct = np.frombuffer(
        found.dictionary.buffers()[1], rows.dtype, len(found.dictionary) * rows.shape[1]
    )
    return vector(found.indices, np.int32), distinct.reshape(-1, rows.shape[1])
