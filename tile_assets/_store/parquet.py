"""How shards are laid out in Parquet files, and read back."""

import hashlib
import io
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import polars as pl

from tile_assets._schema.graph import Ints
from tile_assets._schema.tables import Table
from tile_assets._sources.fingerprint import content_hash
from tile_assets._store.manifest import PartRecord

# Small enough that one file's rows bring few others along, and large enough to compress well.
_ROW_GROUP = {"config": 65_000, "edge": 65_000}
_WIDE_ROW_GROUP = 20_000
# Level 3 shrinks the long runs in wide tables for free. On configs it gains 1% and costs 20%.
_ZSTD_LEVEL = {"config": 1}


def write_part(scratch: Path, table: str, rows: pl.DataFrame) -> PartRecord:
    """Every attempt has a name of its own, so a task can safely run twice."""
    # Through memory, so that a full disk is a plain OSError, and hashing reads nothing back.
    buffer = io.BytesIO()
    groups = max(round(len(rows) / _ROW_GROUP.get(table, _WIDE_ROW_GROUP)), 1)
    rows.write_parquet(
        buffer, compression_level=_ZSTD_LEVEL.get(table, 3), row_group_size=len(rows) // groups + 1
    )
    name, content = uuid.uuid4().hex, buffer.getbuffer()
    (scratch / name).write_bytes(content)
    return PartRecord(
        name, f"sha256:{hashlib.sha256(content).hexdigest()}", len(content), len(rows)
    )


def stream_part(scratch: Path, table: Table, batches: Iterable[pl.DataFrame]) -> PartRecord:
    """Write a row group for each batch, holding one at a time."""
    import pyarrow.parquet as pq  # Tile builds never need it, and it is slow to import.

    name, rows = uuid.uuid4().hex, 0
    schema = table.schema.to_frame().to_arrow().schema
    with open(scratch / name, "w+b") as file:
        with pq.ParquetWriter(
            file,
            schema,
            compression="zstd",
            compression_level=3,
            use_dictionary=["file_id"],
            write_statistics=list(table.key),
            data_page_size=64 << 20,
        ) as writer:
            for batch in batches:
                writer.write_table(batch.to_arrow())
                rows += len(batch)
        size = file.tell()
        file.seek(0)
        return PartRecord(name, content_hash(file), size, rows)


def scan_parts(paths: Sequence[Path]) -> pl.LazyFrame:
    # Without glob=False, brackets in a folder's name would be read as a pattern.
    return pl.scan_parquet(list(paths), glob=False, hive_partitioning=False)


def read_part(path: Path, columns: Sequence[str] | None = None) -> pl.DataFrame:
    rows = scan_parts([path])
    return (rows if columns is None else rows.select(columns)).collect(engine="in-memory")


def read_rows(path: Path, positions: Ints | None = None) -> Iterator[pl.DataFrame]:
    """The rows at these ascending positions, or all, from only the row groups that hold them."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, pre_buffer=False) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        for group, end in enumerate(accumulate(sizes)):
            start = end - sizes[group]
            if positions is None:
                wanted = np.arange(sizes[group])
            else:
                wanted = positions[slice(*np.searchsorted(positions, (start, end)))] - start
            if len(wanted):
                yield pl.DataFrame(file.read_row_group(group, use_threads=False).take(wanted))
