"""Layout tables of formats 1 and 2, where `config` has `layouts` and there is no `choice`.

A reader sees today's two tables, and each shard is converted into this machine's cache when it is
first read. A build converts the latest snapshot permanently. Converted parts keep their identity,
so nothing that was made from them becomes stale.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from tile_assets._src.errors import DamagedError, TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.kinds.layout_rows import write_layouts
from tile_assets._src.parquet.polars_io import stream_parquet
from tile_assets._src.schema.choices import SLOTS, Layouts
from tile_assets._src.schema.columns import Column
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.schema.settings import Settings
from tile_assets._src.snapshots.lease import Writer
from tile_assets._src.snapshots.manifest import Blob, Manifest, Part
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import StoredFile, fetch_all, hash_of
from tile_assets._src.storage.keyed import Storage
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.storage.object_cache import cache_folder, use_cached, writing_cached
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Table, files_identity
from tile_assets._src.utils.hashing import digest

if TYPE_CHECKING:
    import pyarrow as pa

_CONVERTED = ("config", "choice")
_ROWS_AT_ONCE = 1 << 13
_RENAMED = {"choice": "choice_feature"}
"""A user's feature could have the name that the new table has. It is shown under another."""


def tables_of_format_2(kind: Kind) -> dict[str, Table]:
    tables = tables_of(kind)
    if tables.pop("choice", None):
        columns = (*tables["config"].columns[:-1], Column("layouts", pl.Binary(), ""))
        tables["config"] = replace(tables["config"], columns=columns)
    return tables


def _today() -> dict[str, Table]:
    return tables_of(kind_of("layout_xla_default"))


class AnyFormatSnapshot(Snapshot):
    @classmethod
    def from_json(cls, storage: Storage, content: bytes) -> Self:
        snapshot = super().from_json(storage, content)
        features = {
            collection: _renamed_records(records) if kind_of(collection).streams else records
            for collection, records in snapshot.features.items()
        }
        return replace(snapshot, features=features)

    def manifest(self, collection: str, split: str) -> Manifest:
        if not has_old_layouts(self, collection, split):
            return super().manifest(collection, split)
        key = self.manifests[collection][split]._replace(name="as format 3")
        if key not in self._opened:
            self._opened[key] = _as_format_3(self, collection, super().manifest(collection, split))
        return self._opened[key]

    def shard_file(self, collection: str, table: str, split: str, shard: str) -> StoredFile:
        file = super().shard_file(collection, table, split, shard)
        if table not in _CONVERTED or not has_old_layouts(self, collection, split):
            return file
        node = super().shard_file(collection, "node", split, shard)
        return replace(file, convert=_CachedConversion(table, file.hash, node))


def has_old_layouts(snapshot: Snapshot, collection: str, split: str) -> bool:
    tables = Snapshot.manifest(snapshot, collection, split).tables
    has_choices = "choice" in tables and not tables["choice"].made_from  # A feature has inputs.
    return "config" in tables and not has_choices and kind_of(collection).has_config_nodes


def _renamed_records(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not any(each["name"] in _RENAMED for each in records):
        return records
    return [
        each
        | {"name": _RENAMED.get(each["name"], each["name"])}
        | {"inputs": [_RENAMED.get(name, name) for name in each["inputs"]]}
        for each in records
    ]


def _renamed(by_table: Mapping[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(name, name): value for name, value in by_table.items()}


def _as_format_3(snapshot: Snapshot, collection: str, old: Manifest) -> Manifest:
    """Describe a split as it will be. Both new tables still point at the old files."""
    renamed = {n: replace(t, made_from=_renamed(t.made_from)) for n, t in old.tables.items()}
    old = replace(old, tables=_renamed(renamed))
    config, today = old.tables["config"], _today()
    declared = tables_of_format_2(kind_of(collection))["config"]
    records = old.tables["file"].parts if "file" in old.tables else {}
    fetch_all(snapshot.file(p.summary, "A table's summary") for p in records.values() if p.summary)
    parts: dict[str, dict[str, Part]] = {name: {} for name in _CONVERTED}
    for shard, part in config.parts.items():
        files: dict[str, Any] = {}
        if (record := records.get(shard)) and record.summary:
            with suppress(DamagedError):
                files = snapshot.summary(record.summary)
        sources = files_identity({name: FileMetadata(*each) for name, each in files.items()})
        is_current = part.key == declared.key_for(Settings(), sources)
        for name in _CONVERTED:
            key = today[name].key_for(Settings(), sources) if is_current else ""
            parts[name][shard] = part._replace(key=key, origin=part.identity)
        choice = parts["choice"][shard]
        parts["choice"][shard] = choice._replace(rows=0, data=choice.data._replace(size=0))
    tables = old.tables | {name: replace(config, parts=parts[name]) for name in _CONVERTED}
    if training := tables.get("training"):
        inputs = training.made_from | {"choice": training.made_from["config"]}
        tables["training"] = replace(training, made_from=inputs)
    return replace(old, tables=tables)


def _convert(
    config: Path, node: Path, write: Callable[[str, Callable[[Path], None]], None]
) -> dict[str, int]:
    """Convert one shard. `write` is given each new table's name and writer. Returns their rows."""
    from tile_assets._src.parquet.arrow_io import read_arrow, row_groups, vector

    rows = read_arrow(config, ["file_id", "config_runtime"])
    nodes = read_arrow(node, ["node_id", "layout_index"]).drop_null().sort_by("layout_index")
    counts = {"config": len(rows)}

    def blocks() -> Iterator[Layouts]:
        for group in row_groups(config, ["layouts"]):
            layouts = np.frombuffer(b"".join(group["layouts"].to_pylist()), np.int8).reshape(
                -1, SLOTS
            )
            yield from np.split(layouts, range(_ROWS_AT_ONCE, len(layouts), _ROWS_AT_ONCE))

    def sink(tables: Mapping[str, Iterator["pa.Table"]], choices: Any) -> None:
        counts["choice"] = len(choices.values)
        for name, batches in tables.items():
            write(name, partial(stream_parquet, schema=_today()[name].schema, batches=batches))

    file_id = rows["file_id"][0].as_py() if len(rows) else ""
    runtimes, node_ids = vector(rows["config_runtime"], "i8"), vector(nodes["node_id"], "i8")
    write_layouts(file_id, runtimes, node_ids, blocks(), sink)
    return counts


@dataclass(frozen=True)
class _CachedConversion:
    table: str
    old_hash: str
    node: StoredFile

    def __call__(self, config: LocalPath) -> LocalPath:
        try:
            if not self._is_cached():
                with self._path("lock").lock():
                    if not self._is_cached():
                        _convert(config, self.node.verified(), self._write)
        except OSError as error:
            raise TileAssetsError(
                f"The layouts of this older snapshot cannot be converted for reading: {error}. "
                "Set TILE_ASSETS_CACHE to a folder of yours that has room."
            ) from error
        return self._path(self.table)

    def changes(self, columns: Collection[str]) -> bool:
        return self.table == "choice" or "choices" in columns

    def _path(self, name: str) -> LocalPath:
        return use_cached(cache_folder() / digest(self.old_hash, self.node.hash, name))

    def _is_cached(self) -> bool:
        with suppress(FileNotFoundError):
            expected = self._path(f"{self.table} hash").read_text(errors="replace")
            return hash_of(self._path(self.table)) == expected
        return False

    def _write(self, table: str, write: Callable[[Path], None]) -> None:
        with writing_cached(self._path(table)) as draft:
            write(draft)
        with writing_cached(self._path(f"{table} hash")) as draft:
            draft.write_text(str(hash_of(self._path(table))))


@dataclass(frozen=True)
class OldShard:
    split: str
    name: str
    config: StoredFile
    node: StoredFile

    @property
    def hashes(self) -> tuple[str, str]:
        return self.config.hash, self.node.hash


Converted = Mapping[str, tuple[int, Blob]]
"""The rows and the file of each new table. It is empty if the old files are damaged."""


def old_shards(snapshot: Snapshot, collection: str, split: str) -> Iterator[OldShard]:
    for shard in snapshot.table(collection, "config", split).parts:
        with suppress(TileAssetsError):  # Its nodes are lost, so the build makes it anew.
            files = [_repaired(snapshot, collection, t, split, shard) for t in ("config", "node")]
            yield OldShard(split, shard, *files)


def _repaired(
    snapshot: Snapshot, collection: str, table: str, split: str, shard: str
) -> StoredFile:
    """Return an old file. If it is damaged, it is first restored from an intact plain file."""
    file = Snapshot.shard_file(snapshot, collection, table, split, shard)
    stored = snapshot.table(collection, table, split)
    plain = snapshot.plain_folder(collection, table, split) / stored.plain_name(shard)
    if hash_of(file.path) != file.hash and hash_of(plain) == file.hash:
        snapshot.storage.copy(plain, stored.parts[shard].data.name)
    return file


def convert_shard(writer: Writer, shard: OldShard) -> Converted:
    blobs = {}

    def write(table: str, write_file: Callable[[Path], None]) -> None:
        blobs[table] = writer.add(write_file, ".parquet")
        writer.storage.path(blobs[table].name).flush()

    try:
        counts = _convert(shard.config.verified(), shard.node.verified(), write)
    except DamagedError:
        return {}
    return {name: (counts[name], blob) for name, blob in blobs.items()}


def converted_manifest(view: Manifest, by_shard: Mapping[str, Converted]) -> Manifest:
    """Put converted files in the place of the old ones. A shard without any counts as damaged."""
    tables = dict(view.tables)
    for name in _CONVERTED:
        parts = {}
        for shard, part in tables[name].parts.items():
            lost = part.rows, Blob(f"{part.data.name}.{name}.lost", "sha256:lost", 0)
            rows, blob = by_shard.get(shard, {}).get(name, lost)
            parts[shard] = part._replace(rows=rows, data=blob)
        tables[name] = replace(tables[name], parts=parts, schema=_today()[name].schema_id)
    return replace(view, tables=tables)
