"""Measures what Parquet data would take in memory, and the smallest types that hold it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tile_assets._src.loaders.rows import lists
from tile_assets._src.loaders.rows.casting import dtype_of, view
from tile_assets._src.loaders.rows.catalog import Catalog
from tile_assets._src.loaders.rows.parquet_file import File
from tile_assets._src.storage.uri import Location
from tile_assets._src.utils.numbers import Array, limits

_BAND_COLUMNS = 32
_CHUNK_BYTES = 16_000_000
# In order of size, and integers first within a size.
_CANDIDATES = (
    *("uint8", "int8", "uint16", "int16", "float16", "uint32", "int32", "float32"),
    *("uint64", "int64", "float64"),
)
_USUAL = ("uint8", "float16", "float32", "float64")


@dataclass
class _ColumnSizes:
    types: dict[str, None] = field(default_factory=dict)
    nulls: int = 0
    numbers: int = 0
    bytes: int = 0
    lossless: set[str] | None = None
    """The types that hold every value so far. None if it has no numbers."""

    def add(self, array: pa.Array) -> None:
        null_lists = 0
        while lists.is_list((array := lists.plain(array)).type):
            null_lists += array.null_count
            array = array.flatten()
        self.nulls += null_lists + array.null_count
        if (dtype := dtype_of(array.type)) is None:
            self.bytes += array.nbytes
            return
        self.numbers += len(array)
        self.bytes += len(array) * dtype.itemsize
        values = view(array.drop_null() if array.null_count else array)
        candidates = {"bool", *_CANDIDATES} if self.lossless is None else self.lossless
        if dtype.kind != "b":
            candidates.discard("bool")
        if self.nulls:
            candidates = {name for name in candidates if name.startswith("float")}
        self.lossless = set(_holding(values, candidates)) if len(values) else candidates

    @property
    def smallest(self) -> str | None:
        return next(
            (name for name in ("bool", *_CANDIDATES) if name in (self.lossless or ())), None
        )


def _holding(values: Array, candidates: set[str]) -> Iterator[str]:
    low, high = values.min().item(), values.max().item()
    if low == high:
        values = values[:1]
    whole = values.dtype.kind != "f" or (math.isfinite(low - high) and (values % 1 == 0).all())
    for name in candidates:
        dtype = np.dtype(name)
        if dtype.kind != "f":
            holds = whole and limits(dtype)[0] <= low and high <= limits(dtype)[1]
        elif whole and max(-low, high) <= 2 ** (np.finfo(dtype).nmant + 1):
            holds = True
        else:
            with np.errstate(all="ignore"):
                cast = values.astype(dtype)
                back = cast.astype(values.dtype)
            # Casting back saturates on some processors, which would hide a rounded-up maximum.
            in_range = values.dtype.kind == "f" or cast.max().item() <= limits(values.dtype)[1]
            holds = in_range and np.array_equal(back, values, equal_nan=True)
        if holds:
            yield name


def inspect_data(path: Location) -> dict[str, Any]:
    """Describe Parquet data. It reads every value once, a few columns at a time."""
    catalog = Catalog(path)
    columns = {name: _ColumnSizes() for name in catalog.names}
    for file in catalog.files:
        _measure(catalog, file, columns)
    numeric = [column for column in columns.values() if column.lossless is not None]
    numbers = sum(column.numbers for column in numeric)
    described = [
        {
            "name": name,
            "type": " or ".join(column.types),
            "nulls": column.nulls,
            "bytes": column.bytes,
            "smallest_dtype": column.smallest,
            "smallest_bytes": (
                column.numbers * np.dtype(column.smallest).itemsize
                if column.smallest
                else column.bytes
            ),
            "in_every_file": all(
                name in file.fields or name in file.keys for file in catalog.files
            ),
        }
        for name, column in columns.items()
    ]
    return {
        "files": len(catalog.stamps),
        "rows": catalog.rows,
        "row_groups": sum(len(file.row_groups) for file in catalog.all_files),
        "largest_row_group": int(np.diff(catalog.edges).max(initial=0)),
        "bytes_on_disk": sum(size for size, _ in catalog.stamps.values()),
        "bytes_in_memory": sum(column.bytes for column in columns.values()),
        "numbers_as": {
            name: {
                "bytes": numbers * np.dtype(name).itemsize,
                "lossy_columns": sum(name not in (column.lossless or ()) for column in numeric),
            }
            for name in _USUAL
        },
        "columns": described,
    }


def _measure(catalog: Catalog, file: File, columns: dict[str, _ColumnSizes]) -> None:
    types = {
        name: pa.int64() if isinstance(key, int) else pa.string() for name, key in file.keys.items()
    }
    types |= {name: each.type for name, each in file.fields.items()}
    for name, arrow_type in types.items():
        columns[name].types[_type_name(arrow_type)] = None
    names = [name for name in types if name not in file.fields or not file.fields[name].fault]
    with file.open() as opened:
        for group in np.flatnonzero(file.row_groups).tolist():
            for first in range(0, len(names), _BAND_COLUMNS):
                band = names[first : first + _BAND_COLUMNS]
                rows = int(_CHUNK_BYTES / (sum(map(catalog.stored_bytes, band)) + 8)) + 1
                for _, arrays in opened.chunks(group, band, min(rows, file.row_groups[group])):
                    for name, array in zip(band, arrays, strict=True):
                        columns[name].add(array)


def _type_name(arrow_type: pa.DataType) -> str:
    *nesting, leaf = lists.levels(arrow_type)
    dtype = dtype_of(leaf)
    name = str(leaf).removeprefix("large_") if dtype is None else dtype.name
    return "list of " * len(nesting) + name
