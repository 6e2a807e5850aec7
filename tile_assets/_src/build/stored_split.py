"""What a snapshot holds for one split, and which of its files are damaged."""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.cache import Cache
from tile_assets._src.snapshots.manifest import Blob, Manifest, Part
from tile_assets._src.snapshots.plain_folders import plain_files
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.stored_file import fetch_all


@dataclass(frozen=True)
class StoredSplit:
    manifest: Manifest
    files_by_shard: Mapping[str, Mapping[str, FileMetadata]]
    """The source files of each shard. A shard whose record is lost is left out."""
    damaged: Set[Blob]
    damaged_plain: Mapping[str, Set[str]]
    """By table, the plain files that are missing, altered or left over."""

    @cached_property
    def files(self) -> dict[str, FileMetadata]:
        return {
            name: each for files in self.files_by_shard.values() for name, each in files.items()
        }

    @cached_property
    def shard_of(self) -> dict[str, str]:
        return {name: shard for shard, files in self.files_by_shard.items() for name in files}

    def is_intact(self, part: Part) -> bool:
        return self.damaged.isdisjoint(part.blobs)


def inspect_split(
    snapshot: Snapshot,
    collection: str,
    split: str,
    tables: Iterable[str],
    cache: Cache,
    *,
    plain_folders: bool,
) -> StoredSplit:
    """Check the files of these tables. Those with a signature that `cache` knows are not read."""
    manifest = snapshot.manifest(collection, split)
    stored = {name: manifest.tables[name] for name in tables if name in manifest.tables}
    files_by_shard = _read_file_records(snapshot, manifest)
    blobs = [
        blob for each in stored.values() for part in each.parts.values() for blob in part.blobs
    ]
    damaged = {
        blob for blob in blobs if not cache.is_intact(snapshot.storage.path(blob.name), blob.hash)
    }
    damaged_plain = {}
    for name, table in stored.items() if plain_folders else ():
        if f"{collection}/{name}" not in snapshot.folders:
            continue
        folder = snapshot.plain_folder(collection, name, split)
        present = set(plain_files(snapshot.storage.listed(folder)))
        hashes = {table.plain_name(shard): part.data.hash for shard, part in table.parts.items()}
        intact = {
            each for each in present & hashes.keys() if cache.is_intact(folder / each, hashes[each])
        }
        damaged_plain[name] = (present | hashes.keys()) - intact
    return StoredSplit(manifest, files_by_shard, damaged, damaged_plain)


def _read_file_records(
    snapshot: Snapshot, manifest: Manifest
) -> dict[str, dict[str, FileMetadata]]:
    parts = manifest.tables["file"].parts if "file" in manifest.tables else {}
    summaries = {shard: part.summary for shard, part in parts.items() if part.summary}
    fetch_all(snapshot.file(blob, "A table's summary") for blob in summaries.values())
    records = {}
    for shard, blob in summaries.items():
        with suppress(TileAssetsError):
            if files := snapshot.summary(blob):
                records[shard] = {name: FileMetadata(*values) for name, values in files.items()}
    return records
