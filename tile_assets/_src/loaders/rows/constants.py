"""Skip decoding a column that has one value throughout a row group, as sparse ones do.

Statistics only suggest that, since they leave out NaN. So one such chunk is decoded, and a later
chunk that has the very same bytes is known to have the same values.
"""

import os
from collections.abc import Iterable

import pyarrow as pa

from tile_assets._src.loaders.rows.casting import dtype_of, view
from tile_assets._src.loaders.rows.parquet_file import OpenFile
from tile_assets._src.loaders.rows.remote import chunk_start

_FEWEST_ROWS = 4096
_LARGEST_CHUNK = 512
_MOST_REMEMBERED = 2048


class Constants:
    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], pa.Array | None] = {}

    def among(self, opened: OpenFile, row_group: int, names: Iterable[str]) -> dict[str, pa.Array]:
        """Return the constant columns among these, each as an array of its one value."""
        if opened.file.row_groups[row_group] < _FEWEST_ROWS:
            return {}
        group, found = opened.parquet.metadata.row_group(row_group), {}
        for name in names:
            field = opened.file.fields.get(name)
            if field is None or not field.is_stored_so or dtype_of(field.type) is None:
                continue
            chunk = group.column(field.leaves[0])
            if (size := chunk.total_compressed_size) > _LARGEST_CHUNK:
                continue
            stats = chunk.statistics
            if stats is None or not stats.has_min_max or stats.min_raw != stats.max_raw:
                continue
            nullable = opened.parquet.metadata.schema.column(field.leaves[0]).max_definition_level
            stored = os.pread(opened.descriptor, size, chunk_start(chunk))
            key = (stored, field.type.id, nullable, chunk.compression)
            value = self._known.get(key, False)
            if value is False:
                if len(self._known) >= _MOST_REMEMBERED:
                    self._known.clear()
                value = self._known[key] = _only_value(opened, row_group, name)
            if value is not None:
                found[name] = value
        return found


def _only_value(opened: OpenFile, row_group: int, name: str) -> pa.Array | None:
    first = None
    for _, (array,) in opened.chunks(row_group, [name], 4 * _FEWEST_ROWS):
        first = pa.concat_arrays([array[:1]]) if first is None else first
        # As bits, since 0.0 equals -0.0.
        bits = f"u{view(first).itemsize}"
        if array.null_count or (view(array).view(bits) != view(first).view(bits)).any():
            return None
    return first
