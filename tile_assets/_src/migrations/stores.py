"""Opening an output of any format, and bringing it up to date before a write."""

from contextlib import suppress
from dataclasses import replace

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.migrations import format_1
from tile_assets._src.migrations.format_2 import AnyFormatSnapshot
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.snapshots.plain_folders import PLAIN_FOLDERS_LOCK, plain_files
from tile_assets._src.snapshots.store import Store
from tile_assets._src.storage.keyed import DRAFTS, Storage
from tile_assets._src.storage.uri import resolve_local


def open_any_format(store: Store) -> Store:
    """Return a store that shows the output in today's format. Nothing in the output is written."""
    store = replace(store, snapshot_type=AnyFormatSnapshot)
    version = store.defaults().format_version  # Refuses a newer format.
    if store.root.is_remote:
        if version == 1:
            raise TileAssetsError(
                f"{store.root} is a copy of an output of format 1, which cannot be migrated in a "
                "bucket. Run `tile-assets build` on the original, and copy that."
            )
        return store
    is_half_migrated = store.storage.path("manifest").exists()
    has_no_records = not store.storage.path("output.json").exists()
    if (version == 1 or is_half_migrated or has_no_records) and not store.numbers():
        return replace(store, storage=format_1.convert(store) or store.storage)
    return store


def needs_migration(store: Store) -> bool:
    return isinstance(store.storage, format_1.Format1Storage)


def migrate(store: Store) -> Store:
    """Give an output of format 1 its first snapshot. It reads the same at every step."""
    if needs_migration(store) or store.defaults().format_version == 1:
        store = _write_snapshot(replace(store, storage=Storage(store.storage.root)))
    if not store.root.is_remote:
        for leftover in ("manifest", "scratch", "staged"):
            store.storage.path(leftover).remove_tree()
    with suppress(OSError):  # A tag that cannot be read stops gc, and no build.
        _record_tag_ids(store)
    return store


def _write_snapshot(store: Store) -> Store:
    with store.storage.path("locks/migration").lock():
        old = None if store.numbers() else format_1.convert(store)
        if old:
            for name in old.converted:
                with suppress(FileNotFoundError):  # A lost table file is rebuilt.
                    store.storage.copy(old.path(name), name)
        store.save_settings({})
    return store


def _record_tag_ids(store: Store) -> None:
    """Record the snapshot's id for each tag that has only a number."""
    recorded = store.storage.list("tag_ids")
    for tag in store.tag_names():
        if f"tag_ids/{tag}" in recorded:
            continue
        content = (store.storage.get(f"tags/{tag}") or b"").strip()
        if content.isdigit():
            with suppress(TileAssetsError):  # Its snapshot is damaged.
                snapshot = store.get(int(content))
                reference = snapshot.reference if snapshot else f"{int(content)}@removed"
                store.storage.put(f"tag_ids/{tag}", reference.encode())


def separate_plain_files(store: Store, collection: str) -> None:
    """Replace each plain file that is a hard link to the store's file with a copy."""
    if store.root.is_remote:
        return
    with store.storage.path(PLAIN_FOLDERS_LOCK).lock():
        folders = [name for name in store.latest().folders if name.startswith(f"{collection}/")]
        for table in folders:
            for split in SPLITS:
                folder = resolve_local(store.root) / table / f"split={split}"
                for path in (folder / name for name in plain_files(folder)):
                    if path.lstat().st_nlink > 1:
                        path.copy_from(path, store.storage.path(DRAFTS))
