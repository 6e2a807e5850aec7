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

from tile_assets._files import locked
from tile_assets._schema.collections import SPLITS
from tile_assets._store.disk import duplicate
from tile_assets._store.store import Store
from tile_assets._store.stored_file import StoredFile

PLAIN_NAME = re.compile(r"shard-(\w+)-([0-9a-f]{8})-([0-9a-f]{6})\.parquet", re.ASCII)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)

IsIntact = Callable[[Path, str], bool]


def plain_files(folder: Path) -> list[str]:
    """The files that we wrote. Anything else in the folder is not ours to touch."""
    try:
        return sorted(filter(PLAIN_NAME.fullmatch, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def update_plain_folders(store: Store, collection: str, splits: Mapping[str, IsIntact]) -> None:
    """For these splits, and for all that the snapshot no longer has."""
    with locked(store.disk.path("locks/plain_folders")):
        snapshot, staging = store.latest(), store.disk.path("staging")
        for folder in snapshot.folders:
            owner, table = folder.split("/")
            if owner == collection or owner not in snapshot.manifests:
                wanted = {
                    snapshot.plain_folder(owner, table, split)
                    / snapshot.table(owner, table, split).plain_name(shard): file
                    for split in snapshot.splits(owner, table)
                    for shard, file in snapshot.files(owner, table, split).items()
                }
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
                _update(store.root / folder, wanted, splits, staging)
        shutil.rmtree(staging, ignore_errors=True)


def _update(
    table: Path, wanted: dict[Path, StoredFile], splits: Mapping[str, IsIntact], staging: Path
) -> None:
    folders = {table / f"split={split}": split for split in SPLITS}
    present = {folder / name for folder in folders for name in plain_files(folder)}
    forms = {path.parent: _form(path) for path in wanted}
    if any(forms.get(path.parent, _form(path)) != _form(path) for path in present):
        # Shards were redrawn, or the schema changed, so old and new files must never be together.
        theirs = {path: path for path in _files_below(table) if path not in present}
        ours = {path: file.path for path, file in wanted.items() if file.path.exists()}
        for path, source in (theirs | ours).items():
            target = staging / "table" / path.relative_to(table)
            target.parent.mkdir(parents=True, exist_ok=True)
            duplicate(source, target)
        _exchange(staging / "table", table)
        return
    for path in present - wanted.keys():
        path.unlink()
    for path, file in wanted.items():
        if (is_intact := splits.get(folders[path.parent])) and not is_intact(path, file.hash):
            with suppress(FileNotFoundError):  # The next build of its split repairs it.
                duplicate(file.path, staging / "file")
                path.parent.mkdir(parents=True, exist_ok=True)
                (staging / "file").replace(path)
                (staging / "file").unlink(missing_ok=True)
    for folder in (*folders, table, table.parent):
        with suppress(OSError):
            folder.rmdir()


def _form(path: Path) -> list[str]:
    return path.stem.split("-")[-2:]


def _files_below(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def _exchange(staged: Path, live: Path) -> None:
    """Put a folder in the place of another."""
    if not _swapped(staged, live):
        # NFS cannot swap. The folder is then absent for an instant, but never mixed.
        aside = staged.with_name("aside")
        live.replace(aside)
        staged.replace(live)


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
