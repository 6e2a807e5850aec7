"""In every table, one file's rows are consecutive. These work on such runs of rows."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.utils.numbers import Ints


def runs(rows: pl.DataFrame) -> tuple[pl.Series, Ints]:
    """Return each run's file id, and its length."""
    found = rows["file_id"].rle().struct.unnest()
    return found["value"].alias("file_id"), found["len"].to_numpy().astype(np.int64)


def owners(file_ids: Iterable[str], rows: pl.DataFrame) -> Ints:
    """Return, for each row, the position of its file among `file_ids`."""
    position, (ids, lengths) = {name: at for at, name in enumerate(file_ids)}, runs(rows)
    return np.repeat(np.array([position[name] for name in ids], np.int64), lengths)


def repeated(file_ids: Iterable[str], counts: Sequence[int] | Ints) -> pl.Series:
    return pl.Series(list(file_ids)).gather(np.repeat(np.arange(len(counts), dtype="u4"), counts))


def positions(counts: Sequence[int] | Ints) -> NDArray[np.int32]:
    """Return each row's position within its run."""
    return np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
