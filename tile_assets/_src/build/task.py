"""The work on one shard: its tables are made one after another, while its arrays are in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from tile_assets._src.build.feature_versions import require_same_code
from tile_assets._src.build.source_reader import STREAMING_MEMORY, read_file
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.parquet.polars_io import scan_parquet, stream_parquet, write_parquet
from tile_assets._src.schema.choices import Choices
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.lease import Writer
from tile_assets._src.snapshots.manifest import Blob, Part, identities, to_json_bytes
from tile_assets._src.snapshots.stored_file import StoredFile, fetch_all
from tile_assets._src.sources.discovery import SourceFile, prefetch_files
from tile_assets._src.tables.checks import run_checks
from tile_assets._src.tables.feature_calls import call_feature
from tile_assets._src.tables.inputs import Graphs, Shard
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table, files_identity
from tile_assets._src.tables.user_features import with_columns
from tile_assets._src.utils.machine import this_process

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class ShardTask:
    kind: Kind
    features: list[Table]
    settings: Settings
    split: str
    shard: str
    make: list[str]
    size: int
    """The bytes of its npz files."""
    parts: dict[str, list[Part]]
    """The existing parts of the input tables. A whole-split table gets every shard's."""
    read: list[SourceFile] = field(default_factory=list)
    files: dict[str, FileMetadata] = field(default_factory=dict)
    """For base tables, the files that are not read: bad ones, and those that keep their rows."""
    carried: dict[str, list[Blob]] = field(default_factory=dict)
    """For each base table, the old parts that have the rows to keep."""

    @property
    def memory(self) -> int:
        return STREAMING_MEMORY if self.kind.streams else 45 * self.size


@dataclass
class ShardResult:
    parts: dict[str, Part] = field(default_factory=dict)
    read: dict[str, FileMetadata] = field(default_factory=dict)
    failures: dict[str, list[str]] = field(default_factory=dict)
    learned: dict[str, dict[str, str]] = field(default_factory=dict)
    """The columns of a feature that had none. Later tables wait for a plan that knows them."""


def make_shard(writer: Writer, builder: str, task: ShardTask) -> ShardResult:
    """Run a task. `builder` is the process that has planned it."""
    if builder != this_process():
        for feature in task.features:
            if feature.name in task.make:
                require_same_code(writer, feature, task.kind.name)
    return _ShardMaker(writer, task).run()


def finished_shard(writer: Writer, task: ShardTask, result: ShardResult) -> Shard:
    """Open the tables that a task has made, together with their inputs."""
    parts = task.parts | {name: [part] for name, part in result.parts.items()}
    maker = _ShardMaker(writer, replace(task, parts=parts))
    maker.read_file_records()
    return maker.shard


class _ShardMaker:
    def __init__(self, writer: Writer, task: ShardTask) -> None:
        self.writer, self.task, self.result = writer, task, ShardResult()
        self.tables, self.parts = tables_of(task.kind, task.features), dict(task.parts)
        stored = {name: self._file(parts[0].data).verified for name, parts in task.parts.items()}
        self.shard = Shard(task.kind, self.tables, task.settings, task.split, dict(stored))
        self.streamed: dict[str, Blob] = {}

    def run(self) -> ShardResult:
        tables = [self.tables[name] for name in self.task.make]
        fetch_all(
            self._file(blob)
            for parts in self.parts.values()
            for p in parts
            for blob in (p.blobs[-1:] if tables[0].whole_split else p.blobs)
        )
        if tables[0].whole_split:
            parts = self.parts[tables[0].inputs[0]]
            self.shard.summaries = [self._file(p.summary).json() for p in parts if p.summary]
        elif not tables[0].is_base:
            self.read_file_records()
        elif not self._read_sources():
            return self.result
        for table in tables:
            if not table.is_base:
                self.shard.graphs = None  # Frees memory. The frames have copies.
            self._make(table)
            if self.result.failures or self.result.learned:
                break
        return self.result

    def read_file_records(self) -> None:
        metadata = self._file(self.parts["file"][0].summary).json()
        self.shard.files = {name: FileMetadata(*each) for name, each in metadata.items()}

    def _file(self, blob: Blob | None) -> StoredFile:
        assert blob
        return StoredFile(self.writer.storage.path(blob.name), blob.hash, "A table file")

    def _read_sources(self) -> bool:
        """Read the npz files.

        Returns False at a bad file that may not be skipped, which needs a new plan.
        """
        task, graphs, read = self.task, {}, self.result.read

        def sink(tables: Mapping[str, Iterator["pa.Table"]], choices: Choices) -> None:
            self.shard.known_choices = choices
            for name, batches in tables.items():
                write = partial(stream_parquet, schema=self.tables[name].schema, batches=batches)
                self.streamed[name] = self.writer.add(write, ".parquet")

        for file in prefetch_files(task.read):
            read[file.file_id], graph = read_file(file, task.kind, task.split, sink)
            if graph:
                graphs[file.file_id] = graph
        if len(graphs) < len(read) and task.settings.on_bad_file == "fail":
            return False
        self.shard.graphs = Graphs(task.kind, graphs)
        if graphs:
            found = self.shard.graphs.computations
            flags, counts = found.unconventional.tolist(), found.uncalled_counts.tolist()
            for file_id, flag, count in zip(graphs, flags, counts, strict=True):
                read[file_id] = read[file_id]._replace(unconventional=flag, uncalled=count)
        self.shard.files = dict(sorted((task.files | read).items()))
        return True

    def _make(self, table: Table) -> None:
        shard, name = self.shard, table.name
        if data := self.streamed.get(name):
            shard.stored[name] = self._file(data).verified
            rows = shard.rows_to_check(table)
        else:
            rows = shard.frames[name] = self._rows(table)
        if table.is_feature and rows.schema != table.schema:
            columns = {
                column: str(rows.schema[column]) for column in rows.columns[len(table.key) :]
            }
            self.result.learned[name], table = columns, with_columns(table, columns)
        self.result.failures = run_checks(shard, table, rows)
        if self.result.failures:
            return
        data = data or self.writer.add(partial(write_parquet, rows=rows), ".parquet")
        summary = None
        if table.summary:
            content = to_json_bytes(table.summary(shard, rows))
            summary = self.writer.add(lambda path: path.write_bytes(content), ".json")
        inputs = identities(part for each in table.inputs for part in self.parts[each])
        key = table.key_for(self.task.settings, inputs or files_identity(shard.files))
        self.result.parts[name] = Part(key, len(rows), data, summary)
        self.parts[name] = [self.result.parts[name]]

    def _rows(self, table: Table) -> pl.DataFrame:
        shard = self.shard
        if table.is_feature:
            return call_feature(shard, table)
        has_graphs = any(not file.error for file in shard.files.values())
        if shard.graphs:
            has_graphs = bool(shard.graphs.by_id)
        is_needed = has_graphs or table.per == "file" or table.whole_split
        rows = shard.make(table) if is_needed else table.schema.to_frame()
        if old := self.task.carried.get(table.name):
            kept = [name for name, file in self.task.files.items() if not file.error]
            carried = scan_parquet(*(self._file(blob).verified() for blob in old))
            carried = carried.filter(pl.col("file_id").is_in(kept))
            rows = pl.concat([carried.collect(), rows]).sort("file_id", maintain_order=True)
        return rows
