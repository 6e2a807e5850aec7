"""A column, declared once for Parquet, the UI's metadata and the table reference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.schema.names import OPCODES

INT32, INT64, FLOAT32, FLOAT64 = pl.Int32(), pl.Int64(), pl.Float32(), pl.Float64()
STRING, BOOLEAN = pl.String(), pl.Boolean()
_OPCODE = pl.Enum(OPCODES)


@dataclass(frozen=True)
class Column:
    name: str
    dtype: pl.DataType
    description: str
    sources: tuple[str, ...] = ()
    """The `table.column` names that it is computed from."""
    family: str | None = None
    """What to call a long run of like columns, in a summary."""
    measured: bool = False
    """Whether it tells how fast a config is, which no feature may see."""


def from_npz(*arrays: str) -> tuple[str, ...]:
    return tuple(f"converted_npz.{array}" for array in arrays)


def copied(table: str, *columns: Column) -> list[Column]:
    return [replace(column, sources=(f"{table}.{column.name}",)) for column in columns]


def matrix_columns(names: Iterable[str], array: str) -> list[Column]:
    family = f"The columns of `{array}`"
    return [
        Column(name, FLOAT32, f"Column {index} of `{array}`.", from_npz(array), family)
        for index, name in enumerate(names)
    ]


STRUCTURE = from_npz("node_feat", "node_opcode", "edge_index")
FILE_ID = Column("file_id", STRING, "The npz file's name without `.npz`.")
CONFIG_ID = Column(
    "config_id",
    INT32,
    "The config's position in its file. A key, never a feature.",
    from_npz("config_runtime"),
)
RUNTIME = Column(
    "config_runtime",
    INT64,
    "Nanoseconds. 0 where runtimes are placeholders.",
    from_npz("config_runtime"),
    measured=True,
)


def opcode_ids(names: pl.Series) -> NDArray[np.uint8]:
    return names.cast(_OPCODE).to_physical().to_numpy().astype(np.uint8)


def feature_matrix(rows: pl.DataFrame, names: Sequence[str]) -> NDArray[np.float32]:
    return rows[list(names)].to_numpy(order="c", writable=True)


def as_columns(names: Sequence[str], matrices: Sequence[NDArray[Any]]) -> list[pl.Series]:
    """Turn stacked matrices into columns. It is the reverse of `feature_matrix`."""
    rows = sum(map(len, matrices))
    # Transposing file by file keeps each step within the cache.
    columns = np.empty((len(names), rows), matrices[0].dtype)
    np.concatenate([matrix.T for matrix in matrices], axis=1, out=columns)
    # Slicing one series takes a fifth of the time of making each from NumPy.
    joined = pl.Series(columns.reshape(-1))
    return [joined.slice(at * rows, rows).alias(name) for at, name in enumerate(names)]
