"""A record for each row of `training`, encoded thousands at a time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.kind import Kind
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table
from tile_assets._src.tables.training import not_features
from tile_assets._src.tfrecord import example
from tile_assets._src.tfrecord.description import KEPT, NULLS, ROUNDED, Feature, side_key
from tile_assets._src.tfrecord.framing import frame_rows

_BATCH = 1 << 16
_MEMORY = 250 * 10**6
_RUN = 1 << 12
_LARGEST = float(np.finfo(np.float32).max)
_EXACT_LABEL = side_key("label", "float64", ())


def tables(extras: Sequence[Table]) -> tuple[str, ...]:
    """Return the tables that decide the records. `extras` are the output's features."""
    return ("training",)


def features(kind: Kind, extras: Sequence[Table], columns: Sequence[str]) -> dict[str, Feature]:
    others = not_features(columns)
    names, weight = tuple(columns[len(others) :]), {"weight": Feature("float32", ())}
    note = f"{ROUNDED} So are integers. A number beyond float32 becomes the largest finite one."
    return {
        "features": Feature("float32", (len(names),), names, note),
        "label": Feature("float64", (), note=f"{NULLS} {KEPT}", exact_key=_EXACT_LABEL),
        "file_id": Feature("string", ()),
        "config_id": Feature("int64", ()),
        **(weight if "weight" in others else {}),
    }


def measure(kind: Kind, extras: Sequence[Table], files: dict[str, Path]) -> tuple[int, int]:
    """Return the number of records in these files, and the memory needed to encode them."""
    return scan_parquet(files["training"]).select(pl.len()).collect().item(), _MEMORY


def frames(
    kind: Kind, extras: Sequence[Table], files: dict[str, Path], start: int, stop: int
) -> Iterator[Any]:
    for first in range(start, stop, _BATCH):
        rows = scan_parquet(files["training"]).slice(first, min(_BATCH, stop - first))
        yield from _batch_frames(kind, rows.collect())


def _batch_frames(kind: Kind, rows: pl.DataFrame) -> Iterator[NDArray[np.uint8]]:
    others = not_features(rows.columns)
    names, own = rows.columns[len(others) :], len(kind.feature_columns)
    weights = _float32_bytes(rows[["weight"]]) if "weight" in others else None
    per_graph = {c.name for t in tables_of(kind).values() if t.per == "graph" for c in t.values}
    shared = own + len(list(takewhile(per_graph.__contains__, names[own:])))
    file_ids, graph_of = rows["file_id"], rows["file_id"].rle_id().to_numpy()
    # Nine tenths of the columns are the same in all of a graph's rows, so are converted once.
    firsts = np.flatnonzero(np.diff(graph_of.astype(np.int64), prepend=-1))
    graph_bytes = _float32_bytes(rows[names[own:shared]][firsts])
    config_bytes = _float32_bytes(rows[names[:own]])
    other_bytes = _float32_bytes(rows[names[shared:]]) if names[shared:] else config_bytes[:, :0]
    labels = rows["label"].to_numpy()[:, None]
    rounded, exact = labels.astype("<f4").view(np.uint8), labels.astype("<f8").view(np.uint8)
    ids = rows["config_id"].to_numpy().astype(np.int64)
    widths = example.varint_widths(ids)
    id_bytes = example.varint_matrix(ids, widths)
    vector_size = len(names) * np.float32().itemsize

    # Rows of one graph whose ids are equally wide make records of one length.
    cuts = {*firsts, *np.flatnonzero(np.diff(widths)) + 1, *range(0, len(ids), _RUN), len(ids)}
    for first, end in pairwise(sorted(map(int, cuts))):
        run, width, file_id = slice(first, end), int(widths[first]), file_ids[first].encode()
        parts: list[Any] = [
            example.value_head("config_id", example.INTS, width),
            id_bytes[run, :width],
            example.value_head("features", example.FLOATS, vector_size),
            config_bytes[run],
            graph_bytes[graph_of[first]].tobytes(),
            other_bytes[run],
            example.value_head("file_id", example.BYTES, len(file_id))
            + file_id
            + example.value_head("label", example.FLOATS, 4),
            rounded[run],
            example.value_head(_EXACT_LABEL, example.BYTES, 8),
            exact[run],
        ]
        if weights is not None:
            parts += [example.value_head("weight", example.FLOATS, 4), weights[run]]
        size = sum(len(part) if isinstance(part, bytes) else part.shape[1] for part in parts)
        yield frame_rows(end - first, [example.example_head(size) + parts[0], *parts[1:]])


def as_float32(columns: pl.DataFrame) -> NDArray[np.float32]:
    """Cast to float32. A null becomes NaN, and a number out of range the largest finite one."""
    matrix = columns.to_numpy(order="c")
    if matrix.dtype != np.float32:
        matrix = np.clip(matrix.astype(np.float64, copy=False), -_LARGEST, _LARGEST)
    return np.ascontiguousarray(matrix, "<f4")


def _float32_bytes(columns: pl.DataFrame) -> NDArray[np.uint8]:
    return as_float32(columns).view(np.uint8)
