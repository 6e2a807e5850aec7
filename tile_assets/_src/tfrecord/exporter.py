"""Export one split of the tables: plan its shards, map over those that are stale, publish."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tile_assets._src.engines.local_engine import Engine
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.read.output import stored_features
from tile_assets._src.schema.collections import OFFICIAL
from tile_assets._src.snapshots.lineage import Lineage, require_one_version
from tile_assets._src.snapshots.provenance import Provenance
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.storage.uri import StoragePath, is_within
from tile_assets._src.tables.table import Table
from tile_assets._src.tfrecord import graph_records, row_records
from tile_assets._src.tfrecord.description import RecordFile
from tile_assets._src.tfrecord.destination import Destination, Written
from tile_assets._src.tfrecord.ownership import (
    is_ours,
    output_id,
    remove_foreign_splits,
    require_own_folder,
)
from tile_assets._src.tfrecord.staging import ShardOptions, Staged, stage
from tile_assets._src.utils.arguments import check_choice, check_int
from tile_assets._src.utils.hashing import digest

_RECORDS = {"rows": row_records, "graphs": graph_records}
ENCODING_VERSION = 1
"""Raise it when the same tables would give other bytes, so that old exports become stale."""


class _Input(NamedTuple):
    """The files of each table that cover the same graphs."""

    files: dict[str, StoredFile]
    records: int
    memory: int


class _Slice(NamedTuple):
    input: _Input
    start: int
    stop: int


@dataclass(frozen=True)
class _Exporter:
    """The tasks of an export. They may run anywhere, and more than once."""

    kind: Kind
    extras: Sequence[Table]
    """The output's features."""
    records: str
    compression: str | None
    staging: StoragePath

    def measure(self, files: dict[str, StoredFile]) -> _Input:
        return _Input(
            files, *_RECORDS[self.records].measure(self.kind, self.extras, _verified(files))
        )

    def digest(self, slices: Sequence[_Slice]) -> str:
        tables = _RECORDS[self.records].tables(self.extras)
        inputs = [
            ([files[name].content_id.partition(":")[2] for name in tables], start, stop)
            for (files, _, _), start, stop in slices
        ]
        contents = (ENCODING_VERSION, self.records, self.compression, inputs)
        return hashlib.sha256(json.dumps(contents).encode()).hexdigest()

    def write(self, slices: Sequence[_Slice]) -> Staged:
        path = stage(self._frames(slices), self.staging, self.compression)
        return Staged(path, _count(slices), self.digest(slices))

    def _frames(self, slices: Sequence[_Slice]) -> Iterator[Any]:
        for item, start, stop in slices:
            files = _verified(item.files)
            yield from _RECORDS[self.records].frames(self.kind, self.extras, files, start, stop)
            _verified(item.files)  # Raises if they were altered meanwhile.


def _verified(files: dict[str, StoredFile]) -> dict[str, Path]:
    return {table: file.verified() for table, file in files.items()}


def export_split(
    snapshot: Snapshot,
    collection: str,
    split: str,
    to: StoragePath,
    *,
    records: str,
    examples_per_file: int,
    compression: str | None,
    replace: bool,
    engine: Engine,
    progress: Callable[[int, int], None] = lambda done, total: None,
    note: Callable[[str], None] = lambda message: None,
) -> Written:
    """Bring `to/<collection>/<split>_*` up to date. `progress` counts records to be written."""
    encoding = _RECORDS[check_choice("records", records, _RECORDS)]
    examples_per_file = check_int("examples_per_file", examples_per_file, 1)
    options, kind = ShardOptions(examples_per_file, compression), kind_of(collection)
    destination = Destination(_folder(snapshot, to, collection), split)
    extras = stored_features(snapshot, collection)
    tables = encoding.tables(extras)
    exporter = _Exporter(kind, extras, records, compression, destination.staging)
    for table in tables:
        snapshot.table(collection, table, split)  # Raises if it is not built.
    if len(tables) > 1:
        snapshot.require_joinable(collection, tables, split)
    require_one_version(snapshot, [(collection, split)], tables)
    lineage = Lineage.of(snapshot, collection, {split: tables})
    read = dict.fromkeys((*tables, *(kind.config_tables if records == "graphs" else ())))
    listings = [snapshot.files(collection, table, split).values() for table in read]
    groups = [dict(zip(read, files, strict=True)) for files in zip(*listings, strict=True)]
    source = {
        "collection": collection,
        "synthetic": snapshot.is_synthetic,
        "records": records,
        "examples_per_file": examples_per_file,
        "encoding": ENCODING_VERSION,
        "tables": {t: snapshot.table(collection, t, split).content for t in tables},
    }
    if lineage.columns:
        source["feature_versions"] = {name: lineage.versions[name] for name in lineage.columns}
    origin = {"snapshot": snapshot.number, "output": output_id(snapshot)}
    source |= origin
    if not replace:
        require_own_folder(snapshot, to, collection)
    with destination.claimed(is_export=True, replace=replace) as claim:
        previous = claim.previous
        if previous and not replace and not is_ours(snapshot, destination, previous):
            require_own_folder(snapshot, to, collection)  # It was written while we waited.
        intact = destination.intact(previous, verify=replace)
        was = (previous and previous.source) or {}
        shards: Sequence[RecordFile | Staged]
        if (
            previous
            and was
            and (source | was | origin, previous.compression) == (source, compression)
            and len(intact) == len(previous.shards)
        ):
            shards, source, features = previous.shards, was, previous.features
        else:
            engine.prepare([snapshot.root], [destination.staging])
            measured = {files["training"]: m for files, m in engine.map(exporter.measure, groups)}
            inputs = [measured[files["training"]] for files in groups]
            shards = _refresh(
                exporter, list(_cut(inputs, options.examples_per_file)), intact, engine, progress
            )
            columns = scan_parquet(groups[0]["training"].verified()).collect_schema().names()
            features = encoding.features(kind, extras, columns)
        written = destination.publish(shards, features, compression, source, claim, intact)
    if replace:
        for other in remove_foreign_splits(snapshot, destination.folder):
            note(f"Removed {collection}/{other}, which another output had exported.")
    _register(snapshot, Provenance(path=str(destination.description_path), **lineage.to_dict()))
    return written


def _register(snapshot: Snapshot, provenance: Provenance) -> None:
    """Record the export for `status`, if the output is writable."""
    if snapshot.storage.is_writable():
        snapshot.storage.put(f"exports/{digest(provenance.path)}.json", provenance.to_json())


def _folder(snapshot: Snapshot, to: StoragePath, collection: str) -> StoragePath:
    folder, ours = to / collection, (*OFFICIAL, *snapshot.collections)
    if any(is_within(folder.resolve(), (snapshot.root / name).resolve()) for name in ours):
        raise TileAssetsError(
            f"{folder} is inside the tables' folders, where only Parquet belongs. Export to "
            "another folder."
        )
    return folder


def _cut(inputs: Sequence[_Input], size: int) -> Iterator[list[_Slice]]:
    """Divide the records into shards. Every shard but the last gets exactly `size` records."""
    slices, room = [], size
    for item in inputs:
        start = 0
        while taken := min(room, item.records - start):
            slices.append(_Slice(item, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield slices
                slices, room = [], size
    if slices:
        yield slices


def _refresh(
    exporter: _Exporter,
    planned: list[list[_Slice]],
    intact: dict[tuple[int, str], RecordFile],
    engine: Engine,
    progress: Callable[[int, int], None],
) -> list[RecordFile | Staged]:
    keys = list(enumerate(map(exporter.digest, planned)))
    stale = [slices for key, slices in zip(keys, planned, strict=True) if key not in intact]
    staged, done, total = {}, 0, sum(map(_count, stale))
    progress(done, total)
    for _, shard in engine.map(exporter.write, stale, memory=_memory):
        staged[shard.digest] = shard
        done += shard.records
        progress(done, total)
    return [intact.get(key) or staged[key[1]] for key in keys]


def _count(slices: Sequence[_Slice]) -> int:
    return sum(part.stop - part.start for part in slices)


def _memory(slices: Sequence[_Slice]) -> int:
    return max(part.input.memory for part in slices)
