"""Features' tables as float32 matrices. No Polars runs here, since this may be a fork."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from tile_assets._src.parquet.arrow_io import factorize, file_rows, matrix_of
from tile_assets._src.tables.table import KEYS, Table
from tile_assets._src.utils.numbers import Array, Arrays

EXTRAS = {per: f"{per}_extra" for per in ("graph", "node", "edge", "config", "choice")}
"""The array that has the features' columns, for each thing that they can be per."""
FeatureNames = Mapping[str, Sequence[str]]
"""The names of features' tables, by what they are per."""
_LARGEST = np.finfo(np.float32).max


def names_by_per(features: Iterable[Table]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for each in features:
        # A feature has no columns if no file has ever had a row for it.
        if each.values and not each.is_curation:
            names.setdefault(each.per, []).append(each.name)
    return names


def extra_columns(features: Iterable[Table]) -> dict[str, list[str]]:
    """Return the names along the last axis of each array of `EXTRAS`."""
    columns: dict[str, list[str]] = {}
    for each in features:
        for column in () if each.is_curation else each.values:
            columns.setdefault(EXTRAS[each.per], []).append(column.name)
    return columns


class FeatureMatrices:
    """One shard's features."""

    def __init__(self, features: FeatureNames, read: Callable[[str], pa.Table]) -> None:
        self._found = {}
        for per, names in features.items():
            tables = [read(name) for name in names]
            values = [matrix_of(rows, rows.column_names[len(KEYS[per]) :]) for rows in tables]
            self._found[per] = file_rows(tables[0]), np.hstack(values).clip(-_LARGEST, _LARGEST)

    def of_file(self, file_id: str, graph: Mapping[str, Array] = {}) -> Arrays:
        """Return a file's rows. `graph` is its whole record, which features of edges need."""
        arrays = {
            EXTRAS[per]: values[places.get(file_id, slice(0))]
            for per, (places, values) in self._found.items()
        }
        if "edge_extra" in arrays:  # The table has a repeated edge once, where it first occurs.
            rows, _ = factorize(np.column_stack([graph["receivers"], graph["senders"]]))
            arrays["edge_extra"] = arrays["edge_extra"][rows]
        return arrays
