"""An output of format 1, seen as snapshot 1 of format 2, and its migration.

Format 1 has its table files in the plain folders alone, and a record of each shard under
`_state/manifest`. Its base tables share one record.
"""

import json
import os
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.schema.collections import OFFICIAL, SPLITS
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.cache import cache_name
from tile_assets._src.snapshots.disk import Disk
from tile_assets._src.snapshots.lease import Writer
from tile_assets._src.snapshots.manifest import Blob, Manifest, Part, StoredTable, to_json_bytes
from tile_assets._src.snapshots.plain_folders import PLAIN_NAME, plain_files
from tile_assets._src.snapshots.provenance import Provenance
from tile_assets._src.snapshots.sharding import Sharding
from tile_assets._src.snapshots.snapshot import Snapshot, snapshot_name
from tile_assets._src.snapshots.store import Store
from tile_assets._src.snapshots.stored_file import hash_of
from tile_assets._src.storage.files import Stat, bytes_hash, digest, locked, remove_folder
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table, files_identity

_BASE = ("file", "node", "edge", "config", "computation")
_AGGREGATES = ("opcode_counts", "node_sums", "graph_features")
_INPUTS = {
    **dict.fromkeys(_BASE, ()),
    "opcode_counts": ("node",),
    "node_sums": ("node",),
    "graph_features": ("node", "edge", "computation", "config"),
    "training": ("config", "node", *_AGGREGATES),
    "column_stats": ("training",),
}
_VERSION = "1"
"""Of every table of that format."""


@dataclass(frozen=True, eq=False)
class Format1Disk(Disk):
    """The folder as it will be once it is migrated. Nothing is written to show it so."""

    root: Path
    documents: dict[str, bytes] = field(default_factory=dict)
    table_files: dict[str, Path] = field(default_factory=dict)

    def unmigrated(self, name: str) -> Path | None:
        return self.table_files.get(name)

    def get(self, name: str) -> bytes | None:
        stored = super().get(name)
        is_newer = name.startswith("models/") and Provenance.from_json(stored)
        return stored if is_newer else self.documents.get(name) or stored

    def list(self, folder: str) -> dict[str, Stat]:
        if folder == "snapshots":
            return {snapshot_name(1): os.stat(self.root.parent)}
        return super().list(folder)

    def add(self, value: bytes) -> Blob:
        found = bytes_hash(value)
        self.documents[name := self.name_for(found, ".json")] = value
        return Blob(name, found, len(value))

    def name_for(self, content_hash: str, suffix: str) -> str:
        return Writer(self, "format_1").name(content_hash, suffix)


def as_format_2(store: Store) -> Store:
    """For a folder that has no snapshot."""
    is_later_format = (
        store.disk.path("output.json").exists() and store.defaults().format_version > 1
    )
    if is_later_format and not store.disk.path("manifest").exists():  # Not half migrated.
        return store
    folders = [
        *store.root.glob("*/*/split=*"),
        *store.disk.path("manifest").glob("*/*/**"),
        *store.disk.path("models").glob("*"),
    ]
    times = tuple((folder, folder.stat().st_mtime_ns) for folder in sorted(folders))
    defaults = store.defaults()
    disk = _described(
        store.disk.root, defaults.source, defaults.synthetic_id, defaults.settings, times
    )
    return Store(disk) if disk.table_files else store


@lru_cache(4)
def _described(
    root: Path, source: str | None, synthetic_id: str | None, settings: Settings, times: Any
) -> Format1Disk:
    disk = Format1Disk(root)
    snapshot = Snapshot(
        disk, 1, max((t for _, t in times), default=0) / 1e9, source, synthetic_id, settings
    )
    snapshot.changes.append("Built in format 1.")
    for collection in OFFICIAL:
        for split in SPLITS:
            if (manifest := _Split(disk, collection, split).manifest()).tables:
                snapshot.manifests.setdefault(collection, {})[split] = disk.add(manifest.to_json())
        snapshot.folders.extend(
            f"{collection}/{t}" for t in _INPUTS if collection in snapshot.manifests
        )
    for collection in snapshot.collections:
        _describe_model(disk, snapshot, collection)
    disk.documents[snapshot_name(1)] = snapshot.to_json()
    return disk


def _describe_model(disk: Format1Disk, snapshot: Snapshot, collection: str) -> None:
    """Only its age tells what a ranker was made from. With no recipe, `train` makes it again."""
    model, stamp = f"models/{collection}/ranker.txt", f"models/{collection}/ranker.json"
    with suppress(FileNotFoundError, TileAssetsError):
        made_at = disk.path(model).stat().st_mtime
        files = snapshot.files(collection, "training", "train").values()
        tables = snapshot.contents(collection, {"train": ["training"]})
        if any(file.located().stat().st_mtime > made_at for file in files):
            tables = dict.fromkeys(tables, "")
        if not Provenance.from_json(disk.get(stamp)):
            disk.documents[stamp] = Provenance(model, 0, collection, tables).to_json()


def migrate(store: Store) -> Store:
    """Bring an output up to date, before anything is written to it."""
    if isinstance(store.root, Path):
        store = _from_format_1(store)
    with suppress(OSError):  # A tag that cannot be read stops gc, and no build.
        store.record_tag_ids()
    return store


def _from_format_1(store: Store) -> Store:
    """At every step the output reads the same, and from the first on the old program refuses it."""
    plain = Store(Disk(store.disk.root))
    if isinstance(store.disk, Format1Disk) or plain.defaults().format_version == 1:
        # The old program holds this lock while it works.
        with locked(plain.disk.path("locks/output")):
            plain.save_settings({})
            if not plain.numbers() and isinstance(old := as_format_2(plain).disk, Format1Disk):
                for name, path in old.table_files.items():
                    with suppress(FileNotFoundError):
                        plain.disk.copy(path, name)
                for name, content in old.documents.items():  # The snapshot is the last of them.
                    plain.disk.put(name, content)
    for leftover in ("manifest", "scratch", "staged"):
        remove_folder(plain.disk.path(leftover))
    return plain


class _Split:
    def __init__(self, disk: Format1Disk, collection: str, split: str) -> None:
        self.disk, self.collection, self.split = disk, collection, split
        self.declared = tables_of(kind_of(collection))
        self.tables: dict[str, StoredTable] = {}
        self.old_keys: dict[str, dict[str, str]] = {}
        self.records: dict[str, dict[str, Any]] = {}
        self.sources: dict[str, list[Any]] = {}

    def manifest(self) -> Manifest:
        for name in _INPUTS:
            if stored := self._table(name):
                self.tables[name] = stored
        split = self._record("split")
        for file_id, (found, signature, size, error, *_) in split.get("rejected", {}).items():
            self.sources[file_id] = [signature, found, size, error]
        if self.tables:
            cache = {"sources": {"version": [_VERSION] * len(_BASE), "files": self.sources}}
            self.disk.documents[cache_name(self.collection, self.split)] = to_json_bytes(cache)
        bounds = split.get("bounds")
        return Manifest(
            self.tables, bounds if bounds is None else tuple(bounds), split.get("complete", False)
        )

    def _record(self, name: str) -> dict[str, Any]:
        if name not in self.records:
            try:
                path = f"manifest/{self.collection}/{self.split}/{name}.json"
                self.records[name] = dict(json.loads(self.disk.get(path) or ""))
            except (ValueError, TypeError):
                self.records[name] = {}
        return self.records[name]

    def _folder(self, table: str) -> Path:
        return self.disk.root.parent / self.collection / table / f"split={self.split}"

    def _table(self, name: str) -> StoredTable | None:
        names = [PLAIN_NAME.findall(each)[0] for each in plain_files(self._folder(name))]
        if not names:
            return None
        _, sharding, schema = names[0]
        stage = "base" if name in _BASE else name
        shards = {shard for shard, *_ in names}
        # A file that has a record and is not there is damage, which no reader may pass over.
        for base in _BASE if name != "column_stats" else ():
            known = (each.split("-")[1] for each in plain_files(self._folder(base)))
            shards.update(shard for shard in known if self._record(f"{stage}/{sharding}-{shard}"))
        records = {shard: self._record(f"{stage}/{sharding}-{shard}") for shard in sorted(shards)}
        self.old_keys[name] = {shard: record.get("key", "") for shard, record in records.items()}
        if self._is_half_built(name, shards):
            return None
        table = replace(self.declared[name], version=_VERSION)
        stored = StoredTable(
            {}, sharding, schema, _VERSION, records[names[0][0]].get("settings", {}), {}
        )
        for shard, record in records.items():
            path = self._folder(name) / stored.plain_name(shard)
            stored.parts[shard] = self._part(table, shard, record, path, schema)
        inputs = {each: self.tables.get(each) for each in _INPUTS[name]}
        is_current = all(self._follows(name, *each) for each in records.items()) and all(
            each and (name == "column_stats" or each.parts.keys() == shards)
            for each in inputs.values()
        )
        stored.made_from.update(
            {n: t.content if t and is_current else "" for n, t in inputs.items()}
        )
        return stored

    def _is_half_built(self, name: str, shards: Container[str]) -> bool:
        """One that lacks shards may only be behind, but then a later table was made from it."""
        base = self.tables.get("config")
        if name in (*_BASE, "column_stats") or not base or all(s in shards for s in base.parts):
            return False
        if name != "training":
            return not plain_files(self._folder("training"))
        if self.split != "train":
            return not plain_files(self._folder("column_stats").with_name("split=train"))
        only = Sharding(())
        statistics = self._record(f"column_stats/{only.id}-{only.shard_of('')}")
        return not self._follows("column_stats", "", statistics)

    def _follows(self, name: str, shard: str, record: dict[str, Any]) -> bool:
        """Whether a shard was made from the earlier tables as they are now."""
        if name == "column_stats":
            training = list(self.old_keys.get("training", {}).values())
            return record.get("key") == digest(name, record.get("code"), {}, training)
        base = self.old_keys.get("config", {}).get(shard)
        return name in _BASE or (bool(base) and record.get("made_from") == base)

    def _part(
        self, table: Table, shard: str, record: dict[str, Any], path: Path, schema: str
    ) -> Part:
        _, found, size, rows, _ = record.get("parts", {}).get(table.name, [None, "", -1, 0, None])
        is_recorded = True
        # A crash may have left a sound file that is newer than its record.
        with suppress(FileNotFoundError, pl.exceptions.PolarsError):
            if path.stat().st_size != size:
                rows = scan_parquet(path).select(pl.len()).collect().item()
                found, size, is_recorded = hash_of(path), path.stat().st_size, False
        data = Blob(self.disk.name_for(found or bytes_hash(bytes(path)), ".parquet"), found, size)
        self.disk.table_files[data.name] = path

        files = {}
        for file_id, (content, signature, *facts) in record.get("files", {}).items():
            files[file_id] = FileMetadata(content, *facts)
            self.sources[file_id] = [signature, *files[file_id][:3]]
        summary: dict[str, Any] | None = files if table.name == "file" else None
        if table.name in ("opcode_counts", "training"):
            summary = {"tally": record.get("tally", {})}
        if summary and (table.name, self.split) == ("training", "train"):
            summary["moments"] = json.loads(record.get("moments", "{}"))

        key = ""  # Never current, so the next build makes it anew.
        inputs = [self.tables[each].parts for each in _INPUTS[table.name] if each in self.tables]
        is_sound = record and is_recorded and not record["failures"] and schema == table.schema_id
        if is_sound and self._follows(table.name, shard, record):
            identities = [
                part.identity
                for parts in inputs
                for at, part in parts.items()
                if at == shard or table.whole_split
            ]
            key = table.key_for(Settings(**record["settings"]), identities or files_identity(files))
        return Part(
            key, rows, data, None if summary is None else self.disk.add(to_json_bytes(summary))
        )
