"""`<collection>/<table>/split=<split>/*.parquet`: a copy of the latest snapshot, for other tools.

Whenever an update is killed, a table's folder has one schema, and each source file's rows once.
"""

import re
from collections.abc import Callable, Mapping

from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.snapshots.store import Store
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.storage.uri import StoragePath

PLAIN_NAME = re.compile(r"shard-(\w+)-([0-9a-f]{8})-([0-9a-f]{6})\.parquet", re.ASCII)
PLAIN_FOLDERS_LOCK = "locks/plain_folders"

IsIntact = Callable[[StoragePath, str], bool]
"""Whether a file has a hash."""


def plain_files(folder: StoragePath) -> list[str]:
    """Return the names of the files that we wrote. Nothing else in the folder is ever touched."""
    try:
        return sorted(entry.name for entry in folder.entries() if PLAIN_NAME.fullmatch(entry.name))
    except (FileNotFoundError, NotADirectoryError):
        return []


def update_plain_folders(
    store: Store, collection: str, checks: Mapping[str, IsIntact]
) -> dict[StoragePath, str]:
    """Update a collection's folders, and remove those that the latest snapshot no longer has.

    Files of the splits in `checks` are also replaced if they were altered. Returns the hash of each
    new copy that is known to be right.
    """
    verified: dict[StoragePath, str] = {}
    with store.storage.path(PLAIN_FOLDERS_LOCK).lock():
        store.storage.forget()
        snapshot, is_on = store.latest(), store.defaults().plain_folders
        for folder in snapshot.folders:
            owner, table = folder.split("/")
            if owner == collection or owner not in snapshot.manifests or not is_on:
                wanted = _wanted_files(snapshot, owner, table) if is_on else {}
                verified |= _update_table(store, folder, wanted, checks)
        store.storage.forget()
    # Locks do not span machines. So if a newer commit came meanwhile, update the folders again.
    if max(store.numbers(), default=0) != snapshot.number:
        verified |= update_plain_folders(store, collection, checks)
    return verified


def _wanted_files(snapshot: Snapshot, collection: str, table: str) -> dict[StoragePath, StoredFile]:
    wanted = {}
    for split in snapshot.splits(collection, table):
        folder = snapshot.plain_folder(collection, table, split)
        stored = snapshot.table(collection, table, split)
        for shard, file in snapshot.files(collection, table, split).items():
            wanted[folder / stored.plain_name(shard)] = file
    return wanted


def _update_table(
    store: Store,
    name: str,
    wanted: Mapping[StoragePath, StoredFile],
    checks: Mapping[str, IsIntact],
) -> dict[StoragePath, str]:
    table, temp = store.root / name, store.storage.path(f"staging/{name.replace('/', '.')}")
    table.recover_folder(temp)
    folders = [table / f"split={split}" for split in SPLITS]
    present = {each / file for each in folders for file in plain_files(store.storage.listed(each))}

    def check_for(path: StoragePath) -> IsIntact | None:
        return checks.get(path.parent.name.removeprefix("split="))

    sources = {}
    for path, file in wanted.items():
        is_intact = check_for(path)
        if path not in present or (is_intact and not is_intact(path, file.hash)):
            sources[path] = store.storage.listed(file.path)
    # If shards were redrawn or the schema changed, old and new files must never be together.
    forms = {path.parent: _form(path) for path in wanted}
    together = any(forms.get(path.parent, _form(path)) != _form(path) for path in present)
    written = table.replace_files(present - wanted.keys(), sources, together=together, temp=temp)
    for folder in (*folders, table, table.parent):
        folder.remove_if_empty()

    verified: dict[StoragePath, str] = {}
    for path in written:
        is_intact, file = check_for(path), wanted[path]
        if is_intact and is_intact(file.path, file.hash):
            verified[path] = file.hash
    return verified


def _form(path: StoragePath) -> list[str]:
    """Return the sharding and the schema that a file's name states."""
    return path.stem.split("-")[-2:]
