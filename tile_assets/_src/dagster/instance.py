"""The Dagster instance that commands and the UI share."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import dagster as dg
import psutil

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.snapshots.store import Store
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.storage.object_cache import own_folder
from tile_assets._src.storage.uri import resolve_local
from tile_assets._src.utils.hashing import digest
from tile_assets._src.utils.machine import available_cores

_SETTINGS = """\
# Written once by tile-assets. Edit it freely.
telemetry:
  enabled: false
nux:
  enabled: false
concurrency:
  runs:
    max_concurrent_runs: {runs}
run_monitoring:
  enabled: true
retention:
  sensor:
    purge_after_days:
      skipped: 1
"""
_NETWORK = re.compile(
    r"nfs|cifs|smb|afs|lustre|gpfs|beegfs|ceph|gluster|panfs|9p|sshfs|gcsfuse|s3fs|drive|rclone"
)


def instance_home(store: Store) -> Path:
    """Return DAGSTER_HOME, or else a folder for the output, with settings if it has none."""
    given = os.environ.get("DAGSTER_HOME")
    home = resolve_local(given) if given else _default_home(store)
    home.parent.make_folder()
    home.mkdir(exist_ok=True)
    settings = home / "dagster.yaml"
    if not given and not settings.exists():
        # Each run keeps every core busy. A few at once let small ones overtake a large one.
        runs = min(max(2, available_cores() // 2), 6)
        with settings.atomic_write() as draft:
            draft.write_text(_SETTINGS.format(runs=runs))
    return _alias(home) if re.search(r"\?|%[0-9a-fA-F]{2}", str(home)) else home


def _default_home(store: Store) -> LocalPath:
    """Choose the instance's folder.

    SQLite needs a local disk, and only a file's owner can write it.
    """
    elsewhere = f"dagster-{digest(str(store.root))}"
    if store.root.is_remote:
        return own_folder() / elsewhere
    home = resolve_local(store.storage.path("dagster"))
    if _has_another_users_files(home):
        home = home.with_name(f"dagster-{os.getuid()}")
    if not home.exists() and _is_on_network(home):
        return own_folder() / elsewhere
    return home


def _has_another_users_files(home: Path) -> bool:
    paths = [home, *home.glob("*/*.db*")]
    with suppress(FileNotFoundError):
        return any(path.stat().st_uid != os.getuid() for path in paths)
    return False


def _is_on_network(path: Path) -> bool:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    # If two mounts share a point, as with autofs, the later one is in force.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return bool(nearest and _NETWORK.search(nearest.fstype))


def _alias(home: Path) -> Path:
    """Return a symlink to `home`.

    Dagster puts the path in URLs, where `?` and `%20` are special.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tile-assets"
    cache.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (cache / digest(str(home))).symlink_to(home)
    return cache / digest(str(home))


def open_instance(store: Store, note: Callable[[str], None]) -> dg.DagsterInstance:
    is_read_only = not store.root.is_remote and not store.storage.is_writable()
    if is_read_only and not os.environ.get("DAGSTER_HOME"):
        return dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}})
    # Two processes that create one SQLite database at once can each fail.
    home = instance_home(store)
    with LocalPath(home, ".opening").lock():
        try:
            instance = dg.DagsterInstance.from_config(str(home))
        except OSError:
            raise
        except Exception as error:  # Each storage has errors of its own.
            cause = getattr(error, "orig", error)
            raise TileAssetsError(
                f"The Dagster instance in {home} cannot be opened: {cause}. "
                "Check its dagster.yaml, its database and the room on its disk. "
                "Deleting the folder loses the run history, and no table."
            ) from error
    if (home / "history").is_dir() and _is_on_network(home):
        note(
            f"Warning: Dagster's history is in SQLite files in {home}, on a network file system, "
            "where they can be corrupted. The tables are safe. Set DAGSTER_HOME to a folder on a "
            "local disk, or keep the instance in PostgreSQL."
        )
    return instance
