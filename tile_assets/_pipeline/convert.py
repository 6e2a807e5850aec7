"""The work on one shard of the base tables: read its npz files once, and write their rows."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from tile_assets._features.base_rows import graph_rows, layout_config_rows, tile_config_rows
from tile_assets._features.computations import find_computations
from tile_assets._features.identity import (
    graph_hash,
    layout_config_groups,
    layout_digests,
    program_of,
    tile_config_groups,
)
from tile_assets._pipeline.checks import Written, run_checks
from tile_assets._schema.collections import Kind
from tile_assets._schema.graph import Graph, Ints
from tile_assets._schema.settings import Settings
from tile_assets._schema.tables import BASE, tables_of
from tile_assets._sources.discovery import SourceFile
from tile_assets._sources.fingerprint import digest, settled_signature
from tile_assets._sources.layouts import stream_layouts
from tile_assets._sources.npz import Archive, BadFileError
from tile_assets._sources.validation import read_graph
from tile_assets._store.manifest import FileRecord, PartRecord, ShardRecord
from tile_assets._store.parquet import scan_parts, stream_part, write_part

IMPLAUSIBLE_GAP = 50
LAYOUT_MEMORY = 250 * 10**6
"""What converting one layout file needs, however many configs it has."""


@dataclass(frozen=True)
class ConvertTask:
    shard: str
    kind: Kind
    code: str
    settings: Settings
    scratch: Path
    read: list[SourceFile]
    unread: list[str] = field(default_factory=list)
    """Files to leave as the tables have them now."""
    published: dict[str, FileRecord] | None = None
    """What the tables have now, or None if the manifest has lost track."""
    old_parts: dict[str, list[Path]] | None = None
    """The files that hold those rows, or None if they are damaged or outdated."""
    intact: ShardRecord | None = None
    """The shard's record, with only the parts that need no rewriting while its key stands."""

    @property
    def memory(self) -> int:
        if self.kind == "layout":
            return LAYOUT_MEMORY
        return 30 * sum(file.size for file in self.read)


@dataclass(frozen=True)
class Converted:
    record: ShardRecord | None
    """None if the shard has no files left, or is held."""
    rejected: dict[str, FileRecord] = field(default_factory=dict)
    held: bool = False
    """The shard stays as it is, since rewriting it would lose rows that cannot be made again."""


def base_key(code: str, files: Mapping[str, FileRecord]) -> str:
    return digest(code, sorted((file_id, file.hash, file.error) for file_id, file in files.items()))


def convert(task: ConvertTask) -> Converted:
    files: dict[str, FileRecord] = {}
    graphs: dict[str, Graph] = {}
    streamed: dict[str, PartRecord] = {}
    for file in task.read:
        files[file.file_id] = read_file(file, task.kind, task.scratch, graphs, streamed)

    strict = task.settings.on_bad_file == "fail"
    rejected = {file_id: file for file_id, file in files.items() if file.error and strict}
    left = [*task.unread, *rejected]
    published = task.published or {}
    kept = {file_id: published[file_id] for file_id in left if file_id in published}
    carried = [file_id for file_id, file in kept.items() if not file.error]
    # A layout shard is one file, so leaving it be is all that keeping its rows takes.
    can_carry = task.old_parts is not None and task.kind == "tile"
    if (left and task.published is None) or (carried and not can_carry):
        return Converted(None, rejected, held=True)
    files = {file_id: file for file_id, file in files.items() if file_id not in rejected} | kept
    if not files:
        return Converted(None, rejected)

    files, key = dict(sorted(files.items())), base_key(task.code, files)
    same = task.intact if task.intact and task.intact.key == key else ShardRecord(key, task.code)
    parts, failures = dict(same.parts), dict(same.failures)
    frames = _frames(task.kind, files, graphs)
    for name in BASE:
        if name in parts:
            continue
        table, rows = tables_of(task.kind)[name], frames.pop(name)
        if carried and name != "file" and task.old_parts:
            old = scan_parts(task.old_parts[name]).filter(pl.col("file_id").is_in(carried))
            rows = pl.concat([old.collect(), rows]).sort("file_id", maintain_order=True)
        if name in streamed:
            parts[name] = streamed[name]
            stored = scan_parts([task.scratch / parts[name].name])
            schema, rows = stored.collect_schema(), stored.select(table.key).collect()
        else:
            parts[name], schema = write_part(task.scratch, name, rows), rows.schema
        failures |= run_checks(Written(table, schema, rows, files, task.settings))
    return Converted(ShardRecord(key, task.code, {}, parts, files, failures), rejected)


def read_file(
    file: SourceFile,
    kind: Kind,
    scratch: Path,
    graphs: dict[str, Graph],
    streamed: dict[str, PartRecord] | None,
) -> FileRecord:
    """Validate and fingerprint a file. If it is good, add its graph to `graphs`.

    A layout file's configs are too large to keep, so they are written at once, if `streamed`
    is there to take the part.
    """
    record = FileRecord(None, None, file.size)
    try:
        with file.opened() as (content, content_hash, status):
            record = _fingerprint(content_hash, status)
            archive = Archive(content)
            graph = read_graph(archive, kind)
            if kind == "tile":
                groups = tile_config_groups(graph.config_feat)
            else:
                groups = _stream_configs(file.file_id, archive, graph, scratch, streamed)
    except BadFileError as error:
        return record._replace(error=str(error))
    graphs[file.file_id] = graph
    runtime = graph.config_runtime
    labelled = bool(len(runtime) and runtime[0])
    return record._replace(
        nodes=len(graph.node_opcode),
        edges=len(graph.edge_index),
        configs=len(runtime),
        distinct_configs=int(groups.max(initial=-1)) + 1,
        labelled=labelled,
        graph_hash=graph_hash(graph),
        opcodes=sum(1 << opcode for opcode in set(graph.node_opcode.tolist())),
        implausible=labelled and _has_gap(runtime),
    )


def fingerprint_files(files: list[SourceFile]) -> dict[str, FileRecord]:
    """Hash files without parsing them. One that cannot be opened is left out."""
    records = {}
    for file in files:
        try:
            with file.opened() as (_, content_hash, status):
                records[file.file_id] = _fingerprint(content_hash, status)
        except BadFileError:
            continue
    return records


def _fingerprint(content_hash: str, status: os.stat_result) -> FileRecord:
    return FileRecord(content_hash, settled_signature(status), status.st_size)


def _has_gap(runtime: Ints) -> bool:
    if runtime.max() / IMPLAUSIBLE_GAP <= runtime.min():
        return False
    ordered = np.sort(runtime)
    return bool((ordered[1:] / IMPLAUSIBLE_GAP > ordered[:-1]).any())


def _stream_configs(
    file_id: str,
    archive: Archive,
    graph: Graph,
    scratch: Path,
    streamed: dict[str, PartRecord] | None,
) -> Ints:
    digests = bytearray()

    def batches() -> Iterator[pl.DataFrame]:
        first = 0
        for layouts in stream_layouts(archive, graph, scratch):
            digests.extend(layout_digests(layouts))
            yield layout_config_rows(file_id, graph, first, layouts)
            first += len(layouts)

    if streamed is None:
        for _ in batches():
            pass
    else:
        streamed["config"] = stream_part(scratch, tables_of("layout")["config"], batches())
    return layout_config_groups(bytes(digests))


def _frames(
    kind: Kind, files: dict[str, FileRecord], graphs: dict[str, Graph]
) -> dict[str, pl.DataFrame]:
    """Also notes in `files` which graphs are unconventional."""
    tables = tables_of(kind)
    frames = {
        name: tables[name].schema.to_frame() for name in BASE if not graphs or name == "config"
    }
    if graphs:
        found = find_computations(list(graphs.values()))
        for file_id, unconventional in zip(graphs, found.unconventional.tolist(), strict=True):
            files[file_id] = files[file_id]._replace(unconventional=unconventional)
        frames |= graph_rows(kind, graphs, found)
        if kind == "tile":
            frames["config"] = tile_config_rows(graphs)
    rows = [
        {
            "file_id": file_id,
            "program": program_of(file_id, kind),
            "content_hash": file.hash,
            "bytes": file.size,
            "error": file.error,
            "node_splits": graphs[file_id].node_splits.tolist() if file_id in graphs else None,
        }
        for file_id, file in files.items()
    ]
    graphs.clear()  # The frames hold copies, and writing them needs the room.
    return frames | {"file": pl.from_dicts(rows, tables["file"].schema)}
