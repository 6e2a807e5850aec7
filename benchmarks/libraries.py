"""The npz reader and the Parquet writer, each in turns with the usual alternatives."""

import io
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benchmarks.measure import markdown
from tile_assets._src.parquet.polars_io import write_options
from tile_assets._src.sources.npz import NpzFile

_FILES, _SHARDS = 1000, 10


def compare(corpus: Path, out: Path, repeats: int) -> str:
    files = sorted(corpus.rglob("*.npz"))[:_FILES]
    with np.load(files[0]) as arrays:
        names = arrays.files
    readers = {"Ours": partial(_read, names), "`np.load`": partial(_read_with_numpy, names)}
    shards = [
        pl.read_parquet(path).rechunk()
        for table in ("config", "training")
        for path in sorted(out.glob(f"tile_xla/{table}/split=train/*"))[:_SHARDS]
    ]
    writers = {
        "Polars, Zstandard": _write,
        "Without statistics": partial(_write, statistics=False),
        "LZ4": partial(_write, compression="lz4"),
        "Snappy": partial(_write, compression="snappy"),
        "One row group for each file": partial(_write, row_group_size=10**9),
        "PyArrow, Zstandard": _write_with_pyarrow,
    }
    return f"{_in_turns(readers, files, repeats)}\n\n{_in_turns(writers, shards, repeats)}"


def _in_turns(cases: Mapping[str, Callable[[Any], int]], items: Sequence[Any], repeats: int) -> str:
    """Tabulate each case's time and bytes, as ratios to the first case."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    sizes = {}
    for _ in range(repeats):
        for name, case in cases.items():
            start = time.perf_counter()
            sizes[name] = sum(map(case, items))
            times[name].append(time.perf_counter() - start)
    seconds, first = {name: statistics.median(times[name]) for name in cases}, next(iter(cases))
    rows = [
        (name, f"{seconds[name] / seconds[first]:.2f}", f"{sizes[name] / sizes[first]:.2f}")
        for name in cases
    ]
    return markdown(("Case", "Time", "Bytes"), rows)


def _read(names: Sequence[str], path: Path) -> int:
    with path.open("rb") as file:
        arrays = NpzFile(file)
        return sum(arrays.open(name).read().nbytes for name in names)


def _read_with_numpy(names: Sequence[str], path: Path) -> int:
    with np.load(path) as arrays:
        return sum(arrays[name].nbytes for name in names)


def _write(rows: pl.DataFrame, **changes: Any) -> int:
    rows.write_parquet(buffer := io.BytesIO(), **(write_options(rows) | changes))
    return buffer.getbuffer().nbytes


def _write_with_pyarrow(rows: pl.DataFrame) -> int:
    buffer = io.BytesIO()
    pq.write_table(rows.to_arrow(), buffer, compression="zstd", **write_options(rows))
    return buffer.getbuffer().nbytes
