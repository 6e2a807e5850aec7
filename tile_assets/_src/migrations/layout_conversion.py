"""Committing the latest snapshot's layout tables in today's format. It reads no npz file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from tile_assets._src.migrations.format_2 import (
    Converted,
    convert_shard,
    converted_manifest,
    has_old_layouts,
    old_shards,
)
from tile_assets._src.snapshots.lease import leased
from tile_assets._src.snapshots.plain_folders import update_plain_folders
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.store import Store

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[tuple[Any, Any]]]


def splits_to_convert(snapshot: Snapshot, collection: str) -> list[str]:
    readable = snapshot.readable(collection)
    return [s for s in readable.splits(collection) if has_old_layouts(readable, collection, s)]


def needs_conversion(latest: Snapshot, collection: str) -> bool:
    """Whether it has old layouts, or its conversion may have been killed before its last step."""
    return bool(splits_to_convert(latest, collection)) or latest.changes == [_change(collection)]


def _change(collection: str) -> str:
    return f"Converted the layouts of {collection} to format 3."


def convert_layouts(store: Store, collection: str, map_shards: Map) -> None:
    """Convert a collection in one commit. Its rows read the same at every step."""
    converted: dict[object, Converted] = {}
    with leased(store, collection) as lease:
        while splits := splits_to_convert(parent := store.latest(), collection):
            shards = [each for split in splits for each in old_shards(parent, collection, split)]
            waiting = [each for each in shards if each.hashes not in converted]
            for shard, result in map_shards(partial(convert_shard, lease.writer), waiting):
                converted[shard.hashes] = result
                lease.renew()
            by_split: dict[str, dict[str, Converted]] = defaultdict(dict)
            for shard in shards:
                by_split[shard.split][shard.name] = converted[shard.hashes]
            manifests, tables = dict(parent.manifests[collection]), set[str]()
            for split in splits:
                manifest = converted_manifest(parent.manifest(collection, split), by_split[split])
                manifests[split] = lease.put(manifest.to_json())
                tables.update(manifest.tables)
            store.save_settings({})  # From now on, releases that know only format 2 refuse it.
            lease.renew(force=True)
            store.commit(
                parent,
                manifests=parent.manifests | {collection: manifests},
                folders=sorted({*parent.folders, *(f"{collection}/{name}" for name in tables)}),
                changes=[_change(collection)],
            )
            store.storage.forget()
    update_plain_folders(store, collection, {})
