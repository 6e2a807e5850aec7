"""`<collection>/<table>/split=<split>/*.parquet`: the latest snapshot, for other tools.

Whenever this is killed, a table's folder has one schema, and each source file's rows once.
"""

import ctypes
import errno
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.snapshots.disk import DRAFTS
from tile_assets._src.snapshots.store import Store
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.client import prefetch
from tile_assets._src.storage.files import (
    StoragePath,
    atomic_write,
    copy_file,
    files_below,
    fsync,
    locked,
    make_folder,
)

PLAIN_NAME = re.compile(r"shard-(\w+)-([0-9a-f]{8})-([0-9a-f]{6})\.parquet", re.ASCII)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)

IsIntact = Callable[[StoragePath, str], bool]


def plain_files(folder: StoragePath) -> list[str]:
    """The files that we wrote. Anything else in the folder is not ours to touch."""
    try:
        return sorted(filter(PLAIN_NAME.fullmatch, (path.name for path in folder.iterdir())))
    except (FileNotFoundError, NotADirectoryError):
        return []


def update_plain_folders(
    store: Store, collection: str, splits: Mapping[str, IsIntact]
) -> dict[StoragePath, str]:
    """For these splits, and for all that the snapshot no longer has.

    Returns the hash of each copy that is known to be right.
    """
    with locked(store.disk.path("locks/plain_folders")):
        snapshot, is_on, staging = (
            store.latest(),
            store.defaults().plain_folders,
            store.disk.path("staging"),
        )
        tables: dict[Any, dict[Any, StoredFile]] = {}
        for folder in snapshot.folders:
            owner, table = folder.split("/")
            if owner == collection or owner not in snapshot.manifests or not is_on:
                tables[store.root / folder] = {
                    snapshot.plain_folder(owner, table, split)
                    / snapshot.table(owner, table, split).plain_name(shard): file
                    for split in snapshot.splits(owner, table)
                    for shard, file in snapshot.files(owner, table, split).items()
                    if is_on
                }
        if isinstance(staging, Path):
            _restore_half_swapped(staging)
            written: dict[StoragePath, str] = {}
            for table_folder, wanted in tables.items():
                shutil.rmtree(staging, ignore_errors=True)
                make_folder(staging)
                written |= _update(table_folder, wanted, splits, staging)
            shutil.rmtree(staging, ignore_errors=True)
            return written
        copied, has_removed = _update_in_bucket(store, tables, splits)
    # No lock reaches other machines, so whoever was overtaken puts right what it has undone.
    if (copied or has_removed) and store.numbers()[-1] != snapshot.number:
        copied |= update_plain_folders(store, collection, splits)
    return copied


def _update_in_bucket(
    store: Store,
    tables: Mapping[BucketPath, Mapping[BucketPath, StoredFile]],
    splits: Mapping[str, IsIntact],
) -> tuple[dict[StoragePath, str], bool]:
    """It cannot swap folders. Old files go first, so a folder may lack rows but never mixes."""
    store.disk.forget()
    wanted = {path: file for each in tables.values() for path, file in each.items()}
    folders = [table / f"split={split}" for table in tables for split in SPLITS]
    present = {
        folder / name for folder in folders for name in plain_files(store.disk.listed(folder))
    }
    stale = {
        path: file
        for path, file in wanted.items()
        if path not in present
        or (
            (is_intact := splits.get(path.parent.name.partition("=")[2]))
            and not is_intact(path, file.hash)
        )
    }

    sources: dict[BucketPath, Any] = {
        path: store.disk.listed(file.path) for path, file in stale.items()
    }

    def copy(path: BucketPath) -> dict[StoragePath, str]:
        with suppress(FileNotFoundError):  # The next build of its split repairs it.
            sources[path].copy_to(path)
            return {path: stale[path].hash}
        return {}

    list(prefetch(BucketPath.unlink, present - wanted.keys()))
    copied = {path: found for each in prefetch(copy, stale) for path, found in each.items()}
    if copied:
        store.disk.forget()
    return copied, bool(present - wanted.keys())


def _update(
    table: Path, wanted: dict[Path, StoredFile], splits: Mapping[str, IsIntact], staging: Path
) -> dict[StoragePath, str]:
    folders = {table / f"split={split}": split for split in SPLITS}
    present = {folder / name for folder in folders for name in plain_files(folder)}
    forms = {path.parent: _form(path) for path in wanted}
    written: dict[StoragePath, str] = {}

    def copy(path: Path, target: Path) -> bool:
        file = wanted[path]
        # A file that is damaged or missing is repaired by the next build of its split.
        with suppress(FileNotFoundError):
            make_folder(target.parent)
            copy_file(cast(Path, file.path), target)
            fsync(target)
            is_intact = splits.get(folders[path.parent])
            if is_intact and is_intact(file.path, file.hash):
                written[path] = file.hash
            return True
        return False

    if any(forms.get(path.parent, _form(path)) != _form(path) for path in present):
        # Shards were redrawn, or the schema changed, so old and new files must never be together.
        for path in set(files_below(table)) - present:  # The user's own files.
            target = staging / "table" / path.relative_to(table)
            make_folder(target.parent)
            _carry_over(path, target)
        for path in wanted:
            copy(path, staging / "table" / path.relative_to(table))
        _exchange(staging / "table", table)
        return written
    for path in present - wanted.keys():
        path.unlink()
    for path, file in wanted.items():
        is_intact = splits.get(folders[path.parent])
        if is_intact and not is_intact(path, file.hash) and copy(path, staging / "file"):
            make_folder(path.parent)
            (staging / "file").replace(path)
    for folder in (*folders, table, table.parent):
        with suppress(OSError):
            folder.rmdir()
    return written


def separate_plain_files(store: Store) -> None:
    """Replace each plain file that is a hard link to the store's file with a copy."""
    with locked(store.disk.path("locks/plain_folders")):
        for table in store.latest().folders:
            for split in SPLITS:
                folder = cast(Path, store.root) / table / f"split={split}"
                for path in (folder / name for name in plain_files(folder)):
                    if path.lstat().st_nlink > 1:
                        with atomic_write(path, store.disk.path(DRAFTS)) as draft:
                            copy_file(path, draft)


def _form(path: Path) -> list[str]:
    return path.stem.split("-")[-2:]


def _carry_over(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _exchange(staged: Path, live: Path) -> None:
    """Put a folder in the place of another."""
    if not _swapped(staged, live):
        # NFS cannot swap. The folder is then absent for an instant, but never mixed.
        aside = staged.with_name("aside") / live.parent.name / live.name
        make_folder(aside.parent)
        live.replace(aside)
        staged.replace(live)


def _restore_half_swapped(staging: Path) -> None:
    """Put back a folder that a killed build had set aside, since it may hold the user's files."""
    for aside in staging.glob("aside/*/*"):
        live = staging.parent.parent / aside.relative_to(staging / "aside")
        if not live.exists():
            make_folder(live.parent)
            aside.replace(live)


def _swapped(first: Path, second: Path) -> bool:
    libc, paths = ctypes.CDLL(None, use_errno=True), (os.fsencode(first), os.fsencode(second))
    if sys.platform == "darwin":
        failed = libc.renamex_np(*paths, _RENAME_EXCHANGE)
    elif hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code), str(second))
    return not failed
