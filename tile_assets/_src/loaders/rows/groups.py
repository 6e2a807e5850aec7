"""Finds where the groups of `group_by` start, from that one column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.rows.casting import (
    dtype_of,
    indices,
    require_whole_numbers_kept,
    valid,
    view,
)
from tile_assets._src.loaders.rows.catalog import Catalog
from tile_assets._src.loaders.rows.lists import is_list, plain
from tile_assets._src.loaders.rows.outputs import common_type
from tile_assets._src.utils.numbers import Ints

_CHUNK_ROWS = 65_536


def group_edges(catalog: Catalog, name: str, *, may_repeat: bool = False) -> Ints:
    """Return the first row of each group, and the row count. Nulls are a group like any other."""
    key_type = common_type(catalog, name)
    if is_list(key_type):
        raise TileAssetsError(f"Column {name!r} holds lists. Group by a column of single values.")
    starts, keys, row = [], [], 0
    last_key = None
    for chunk in catalog.chunks(name, _CHUNK_ROWS):
        if (dtype := dtype_of(key_type)) is not None:
            require_whole_numbers_kept(plain(chunk), dtype, name)
        values = plain(chunk).cast(key_type, safe=dtype is None)
        firsts = _run_starts(values)
        runs = values.take(indices(firsts))
        if not may_repeat:
            _refuse_repeats(name, runs)
        continued = int(last_key is not None and _is_one_run(last_key, runs[:1]))
        starts.append(row + firsts[continued:])
        keys.append(runs[continued:])
        last_key = runs[-1:]
        row += len(chunk)
    if keys and not may_repeat:
        _refuse_repeats(name, pa.concat_arrays(keys))
    return np.concatenate([*starts, [row]]).astype(np.int64)


def _is_one_run(*keys: pa.Array) -> bool:
    """Whether all values are equal. Unlike `equals`, it counts NaN as equal to NaN."""
    return len(_run_starts(pa.concat_arrays(keys))) == 1


def _run_starts(keys: pa.Array) -> Ints:
    ends = view(pc.run_end_encode(keys, run_end_type=pa.int64()).run_ends)
    starts: Ints = np.r_[0, ends][:-1]
    if keys.null_count:  # Older PyArrow may split a run of nulls.
        is_valid = valid(keys)
        starts = starts[(starts == 0) | is_valid[starts] | is_valid[starts - 1]]
    return starts


def _refuse_repeats(name: str, keys: pa.Array) -> None:
    try:
        counted = pc.value_counts(keys)
    except pa.ArrowNotImplementedError:
        raise TileAssetsError(
            f"Column {name!r} holds {keys.type}, which PyArrow cannot group by. "
            "Write it as an integer or as text."
        ) from None
    if len(counted) < len(keys):
        key = counted.field("values")[int(view(counted.field("counts")).argmax())].as_py()
        raise TileAssetsError(
            f"The rows with {name} = {key!r} are not next to each other, so they cannot be read "
            f"as one group. Sort the data by {name}, or read fewer files at once."
        )
