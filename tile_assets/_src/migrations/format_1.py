"""An output of format 1, seen as snapshot 1 of format 2.

Format 1 has its table files in the plain folders alone, and a record of each shard under
`_state/manifest`. Its base tables share one record.
"""

import atexit
import json
import tempfile
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import polars as pl

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.migrations.format_2 import tables_of_format_2
from tile_assets._src.parquet.polars_io import scan_parquet
from tile_assets._src.schema.collections import OFFICIAL, SPLITS
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.cache import cache_name
from tile_assets._src.snapshots.lease import Writer
from tile_assets._src.snapshots.lineage import Lineage
from tile_assets._src.snapshots.manifest import Blob, Manifest, Part, StoredTable, to_json_bytes
from tile_assets._src.snapshots.plain_folders import PLAIN_NAME, plain_files
from tile_assets._src.snapshots.provenance import Provenance
from tile_assets._src.snapshots.sharding import Sharding
from tile_assets._src.snapshots.snapshot import Snapshot, snapshot_name
from tile_assets._src.snapshots.store import Store
from tile_assets._src.snapshots.stored_file import hash_of
from tile_assets._src.storage.backend import FileStatus
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.storage.uri import StoragePath, resolve_local
from tile_assets._src.tables.table import Table, files_identity
from tile_assets._src.utils.hashing import bytes_hash, digest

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
"""The version of every table in that format."""


@dataclass(frozen=True, eq=False)
class Format1Storage(Storage):
    """The store as it will be once it is migrated. Nothing in the output is written to show it."""

    converted: dict[str, LocalPath] = field(default_factory=dict)
    """Where each key's file is for now: a plain table file, or a record in a temporary folder."""

    def path(self, name: str) -> StoragePath:
        own = self.root / name
        is_rewritten = name.startswith("models/") and name in self.converted and _is_record(own)
        return own if is_rewritten else self.converted.get(name, own)

    def list(self, folder: str) -> dict[str, FileStatus]:
        if folder == "snapshots":
            return {snapshot_name(1): self.path(snapshot_name(1)).status()}
        return super().list(folder)


def _is_record(path: StoragePath) -> bool:
    return path.exists() and Provenance.from_json(path.read_bytes()) is not None


def convert(store: Store) -> Format1Storage | None:
    """Describe a folder that has no snapshot in format 2. Returns None if it has no tables."""
    root = resolve_local(store.storage.root)
    folders = [
        *root.parent.glob("*/*/split=*"),
        *root.glob("manifest/*/*/**"),
        *root.glob("models/*"),
    ]
    times = tuple((folder, folder.stat().st_mtime) for folder in sorted(folders))
    if not times:
        return None
    return _convert(root, store.storage.get("output.json"), times)


@lru_cache(4)
def _convert(
    root: LocalPath, defaults: bytes | None, times: tuple[tuple[LocalPath, float], ...]
) -> Format1Storage | None:
    """Convert an output once for all its readers. The arguments change whenever the output does."""
    saved, converter = Store(Storage(root)).defaults(), _Converter(Format1Storage(root))
    synthetic_id = json.loads(defaults or "{}").get("synthetic_id")
    built_at = max(time for _, time in times)
    snapshot = Snapshot(converter.storage, 1, built_at, saved.source, synthetic_id, saved.settings)
    snapshot.changes.append("Built in format 1.")
    for collection in OFFICIAL:
        for split in SPLITS:
            manifest = _Split(converter, collection, split).manifest()
            if manifest.tables:
                blob = converter.add(manifest.to_json())
                snapshot.manifests.setdefault(collection, {})[split] = blob
        if collection in snapshot.manifests:
            snapshot.folders.extend(f"{collection}/{table}" for table in _INPUTS)
            _convert_model(converter, snapshot, collection)
    if not snapshot.manifests:
        return None
    converter.put(snapshot_name(1), snapshot.to_json())  # Last, since it is the commit.
    return converter.storage


@dataclass
class _Converter:
    storage: Format1Storage

    @cached_property
    def _folder(self) -> LocalPath:
        folder = LocalPath(tempfile.mkdtemp(prefix="tile-assets-"))
        atexit.register(folder.remove_tree)
        return folder

    def put(self, name: str, content: bytes) -> None:
        path = self.storage.converted[name] = self._folder / name
        path.parent.make_folder()
        path.write_bytes(content)

    def add(self, content: bytes) -> Blob:
        found = bytes_hash(content)
        blob = Blob(self.name_for(found, ".json"), found, len(content))
        self.put(blob.name, content)
        return blob

    def name_for(self, content_hash: str, suffix: str) -> str:
        return Writer(self.storage, "format_1").name(content_hash, suffix)


def _convert_model(converter: _Converter, snapshot: Snapshot, collection: str) -> None:
    """Make a record for a stored ranker. Only its age tells which tables it was trained on."""
    model, record = f"models/{collection}/ranker.txt", f"models/{collection}/ranker.json"
    with suppress(FileNotFoundError, TileAssetsError):
        made_at = converter.storage.path(model).status().modified
        files = snapshot.files(collection, "training", "train").values()
        tables = Lineage.of(snapshot, collection, {"train": ["training"]}).tables
        if any(file.path.status().modified > made_at for file in files):
            tables = dict.fromkeys(tables, "")
        if not _is_record(converter.storage.path(record)):
            made = Provenance(path=model, snapshot=0, collection=collection, tables=tables)
            converter.put(record, made.to_json())


class _Split:
    def __init__(self, converter: _Converter, collection: str, split: str) -> None:
        self.converter, self.storage = converter, converter.storage
        self.collection, self.split = collection, split
        self.declared = tables_of_format_2(kind_of(collection))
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
            self.converter.put(cache_name(self.collection, self.split), to_json_bytes(cache))
        bounds = split.get("bounds")
        return Manifest(
            self.tables, bounds if bounds is None else tuple(bounds), split.get("complete", False)
        )

    def _record(self, name: str) -> dict[str, Any]:
        if name not in self.records:
            try:
                path = f"manifest/{self.collection}/{self.split}/{name}.json"
                self.records[name] = dict(json.loads(self.storage.get(path) or ""))
            except (ValueError, TypeError):
                self.records[name] = {}
        return self.records[name]

    def _folder(self, table: str) -> LocalPath:
        return (
            resolve_local(self.storage.root.parent)
            / self.collection
            / table
            / f"split={self.split}"
        )

    def _table(self, name: str) -> StoredTable | None:
        names = [PLAIN_NAME.findall(each)[0] for each in plain_files(self._folder(name))]
        if not names:
            return None
        _, sharding, schema = names[0]
        stage = "base" if name in _BASE else name
        shards = {shard for shard, *_ in names}
        # A recorded file that is missing counts as damage, which readers must report.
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
        """Whether a table's build was cut short.

        A table that lacks shards but has a later table made from it is only behind.
        """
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
        self, table: Table, shard: str, record: dict[str, Any], path: LocalPath, schema: str
    ) -> Part:
        _, found, size, rows, _ = record.get("parts", {}).get(table.name, [None, "", -1, 0, None])
        is_recorded = True
        # A crash may have left a sound file that is newer than its record.
        with suppress(FileNotFoundError, pl.exceptions.PolarsError):
            if path.stat().st_size != size:
                rows = scan_parquet(path).select(pl.len()).collect().item()
                found, size, is_recorded = hash_of(path), path.stat().st_size, False
        data = Blob(
            self.converter.name_for(found or bytes_hash(bytes(path)), ".parquet"), found, size
        )
        self.storage.converted[data.name] = path

        files = {}
        for file_id, (content, signature, *metadata) in record.get("files", {}).items():
            files[file_id] = FileMetadata(content, *metadata)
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
            key, rows, data, None if summary is None else self.converter.add(to_json_bytes(summary))
        )
