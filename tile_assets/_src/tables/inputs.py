"""What a table's function is given: one shard's other tables, or its npz files' arrays."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import polars as pl

from tile_assets._src.kinds.kind import Kind
from tile_assets._src.kinds.layout_rows import read_choices
from tile_assets._src.parquet.polars_io import read_parquet, read_rows, scan_parquet
from tile_assets._src.schema.choices import Choices
from tile_assets._src.schema.graph import FileMetadata, Graph
from tile_assets._src.schema.settings import Settings
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.tables.call_tree import Computations, find_computations
from tile_assets._src.tables.table import Table, Tables
from tile_assets._src.utils.numbers import Ints, offsets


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
    """Empty for a program in memory."""
    stored: dict[str, Callable[[], LocalPath]]
    files: Mapping[str, FileMetadata] = field(default_factory=dict)
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    graphs: Graphs | None = None
    summaries: Sequence[Any] = ()
    """For a table of the whole split, the summary of each shard of its input."""
    known_choices: Choices | None = None

    def choices(self) -> Choices:
        """Return the choices of a layout shard's one file."""
        self.known_choices = self.known_choices or read_choices(self.stored["choice"]())
        return self.known_choices

    def rows_to_check(self, table: Table) -> pl.DataFrame:
        """Return a stored table's rows. A large table gives only the columns that checks need."""
        if not (self.kind.streams and table.name in self.kind.config_tables):
            return self.read(table.name)
        if table.name == "config":
            return self.read(table.name, table.key)
        return pl.select(pl.repeat(None, self.scan(table.name).select(pl.len()).collect().item()))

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
        if self.kind.streams and "config" not in self.frames:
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
