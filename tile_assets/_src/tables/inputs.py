"""What a table's function is given: one shard's other tables, or its npz files' arrays."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from tile_assets._src.kinds.kind import Kind
from tile_assets._src.parquet.polars_io import read_parquet, read_rows, rows_among, scan_parquet
from tile_assets._src.schema.graph import FileMetadata, Graph
from tile_assets._src.schema.settings import Settings
from tile_assets._src.sources.layout_stream import BATCH_BYTES
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.tables.call_tree import Computations, find_computations
from tile_assets._src.tables.table import Table, Tables
from tile_assets._src.utils.numbers import Ints, offsets

if TYPE_CHECKING:
    import pyarrow as pa

_MOST_KEPT = 32 << 20


@dataclass(frozen=True)
class Graphs:
    """The good files that were read, in id order. Their nodes are numbered end to end."""

    kind: Kind
    by_id: Mapping[str, Graph]

    @cached_property
    def each(self) -> list[Graph]:
        return list(self.by_id.values())

    @cached_property
    def starts(self) -> Ints:
        return offsets([len(graph.node_opcode) for graph in self.each])

    @cached_property
    def computations(self) -> Computations:
        return find_computations(self.each)


@dataclass
class Shard:
    """Tables that were just made are in memory, and the others are read when they are needed."""

    kind: Kind
    tables: Tables
    settings: Settings
    split: str
    stored: dict[str, Callable[[], LocalPath]]
    files: Mapping[str, FileMetadata] = field(default_factory=dict)
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    graphs: Graphs | None = None
    summaries: Sequence[Any] = ()
    """For a table of the whole split, the summary of each shard of its input."""
    _drawn: tuple[Ints, list[pl.DataFrame]] | None = None

    def keeping(self, positions: Ints, batches: Iterable["pa.Table"]) -> Iterator["pa.Table"]:
        """Pass `config`'s rows on, and keep those that `configs` will be asked for, if they fit."""
        import pyarrow as pa

        kept, start, size = [], 0, 0
        for batch in batches:
            if size < _MOST_KEPT:
                kept.append(rows_among(batch, start, positions))
                start, size = start + len(batch), size + kept[-1].nbytes
            yield batch
        if 0 < size < _MOST_KEPT:
            step = max(1, len(positions) * BATCH_BYTES // size)
            self._drawn = positions, list(pl.DataFrame(pa.concat_tables(kept)).iter_slices(step))

    def scan(self, table: str) -> pl.LazyFrame:
        if table in self.frames:
            return self.frames[table].lazy()
        return scan_parquet(self.stored[table]())

    def read(self, table: str, columns: Sequence[str] | None = None) -> pl.DataFrame:
        if table not in self.frames:
            if columns is not None and self.kind.streams:
                return read_parquet(self.stored[table](), columns)
            self.frames[table] = read_parquet(self.stored[table]())
        return self.frames[table] if columns is None else self.frames[table][list(columns)]

    def configs(self, positions: Ints) -> Iterator[pl.DataFrame]:
        """Yield `config`'s rows at these ascending positions, in batches that fit memory."""
        if self._drawn and np.array_equal(self._drawn[0], positions):
            yield from self._drawn[1]
        elif self.kind.streams:
            yield from read_rows(self.stored["config"](), positions)
        elif len(positions):
            yield self.read("config")[positions]

    def make(self, table: Table) -> pl.DataFrame:
        """Call a built-in table's function."""
        assert table.function
        given = {"shard": self, "graphs": self.graphs}
        names = inspect.signature(table.function).parameters
        rows: pl.DataFrame = table(*(given[n] if n in given else self.read(n) for n in names))
        return rows.sort("file_id") if table.per == "graph" else rows
