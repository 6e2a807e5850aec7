"""Removing the snapshots and files that nobody needs, beside any number of builds."""

import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.snapshots.lease import live_leases, noted_parts
from tile_assets._src.snapshots.provenance import model_series
from tile_assets._src.snapshots.snapshot import Snapshot, snapshot_name
from tile_assets._src.snapshots.store import Store
from tile_assets._src.storage.backend import FileStatus
from tile_assets._src.storage.keyed import DRAFTS, Storage

RETENTION = 7 * 24 * 3600
_HOUR = 3600


def collect(
    store: Store, older_than: float, *, dry_run: bool = False, spare_leftovers: bool = False
) -> dict[str, Any]:
    """Remove old snapshots. The latest, the tagged and those replaced within `older_than` stay.

    With `spare_leftovers`, recent files of unfinished builds stay too, for the next to reuse.
    """
    storage = store.storage
    try:
        now = time.time() if dry_run or not storage.root.exists() else storage.now()
        # The order matters. A build takes its lease before it writes, and commits before it lets
        # go. So a file that is listed first is under a lease, or in a snapshot, listed later.
        files = storage.list("files") | storage.list("finished")
        files = (
            storage.list("leases") | files
        )  # A lease is deleted before its files, so that its build notices.
        newest = max([0, *store.numbers()])
        leases = live_leases(storage, now)
        snapshots = list(filter(None, map(store.get, store.numbers())))
        needed_from, tagged = min([newest, *leases.values()]), store.tags().values()
        expired = [
            snapshot
            for snapshot in _replaced_before(storage, snapshots, older_than, now)
            if snapshot.number < needed_from and snapshot.number not in tagged
        ]
        numbers = [snapshot.number for snapshot in expired]
        kept = [snapshot for snapshot in snapshots if snapshot.number not in numbers]
        needed = _needed_by(kept)
        needed |= {name.rpartition("/")[0] for name in needed}  # A folder may be a link.
        for name, status in files.items():
            lease = Path(name).parent.name if name.startswith("files/") else name[-16:]
            if lease in leases or (spare_leftovers and now - status.modified < older_than):
                needed.add(name)
        for name in [name for name in files if name.startswith("finished/")]:
            if any(part.data.name in needed for part in noted_parts(storage, name)):
                needed.add(name)
        garbage = {name: status for name, status in files.items() if name not in needed}
        garbage |= {name: s for name, s in storage.list(DRAFTS).items() if now - s.changed > _HOUR}
        garbage |= _expired_models(storage, kept, now - older_than)
    except OSError as error:
        raise TileAssetsError(
            f"What is still in use in {store.root} cannot be determined, so nothing was removed: "
            f"{error}. Fix that, and run `tile-assets gc`."
        ) from error

    if not dry_run:
        if not _remove_snapshots(store, expired):
            return collect(store, older_than, spare_leftovers=spare_leftovers)
        # A bucket deletes in parallel, so leases go first.
        storage.delete(*(name for name in garbage if name.startswith("leases/")))
        storage.delete(*(name for name in garbage if not name.startswith("leases/")))
    size = sum(status.size for status in garbage.values())
    return {"snapshots": numbers, "files": len(garbage), "bytes": size}


def collect_if_due(store: Store) -> None:
    """Collect garbage after a build. It reads every snapshot, so it waits for an hour's worth."""
    tagged, due = store.tags().values(), time.time() - RETENTION - _HOUR
    for number, following in pairwise(store.numbers()):
        if number not in tagged:
            if (successor := store.get(following)) and successor.time < due:
                collect(store, RETENTION, spare_leftovers=True)
            return


def _replaced_before(
    storage: Storage, snapshots: list[Snapshot], older_than: float, now: float
) -> list[Snapshot]:
    """Return the snapshots that were replaced over `older_than` ago, by every available clock.

    Those are the writer's against ours, and the storage's against its own `now`. A snapshot that
    is dated before an earlier one came from a slow clock, so it proves nothing.
    """
    if not older_than:
        return snapshots[:-1]
    stored, count, latest_time = storage.list("snapshots"), 0, 0.0
    for position, snapshot in enumerate(snapshots):
        status = stored.get(snapshot_name(snapshot.number))
        stored_at = status.modified if status else now
        age = min(time.time() - snapshot.time, now - stored_at)
        if snapshot.time >= latest_time and age >= older_than:
            count = position
        if age >= 0:  # A date in the future came from a fast clock.
            latest_time = max(latest_time, min(snapshot.time, stored_at))
    return snapshots[:count]


def _remove_snapshots(store: Store, expired: list[Snapshot]) -> bool:
    """Remove snapshots. If one was tagged meanwhile, put them back and return False."""
    for snapshot in expired:
        store.storage.delete(snapshot_name(snapshot.number))
    try:
        store.tags()
    except (TileAssetsError, OSError):
        for snapshot in expired:
            store.storage.put(snapshot_name(snapshot.number), snapshot.to_json())
        return False
    return True


def _expired_models(
    storage: Storage, kept: list[Snapshot], replaced_by: float
) -> dict[str, FileStatus]:
    """Return the replaced models and predictions whose tables are in no snapshot that is kept."""
    files = storage.list("models")
    expired: dict[str, FileStatus] = {}
    for series in model_series(storage).values():
        for (record, made), (following, _) in pairwise(series):
            is_recent = following not in files or files[following].modified > replaced_by
            if not is_recent and all(made.behind(snapshot) for snapshot in kept):
                expired |= {name: files[name] for name in (record, made.path) if name in files}
    return expired


def _needed_by(snapshots: list[Snapshot]) -> set[str]:
    names: set[str] = set()
    for snapshot in snapshots:
        for collection, splits in snapshot.manifests.items():
            for split, blob in splits.items():
                if blob.name not in names:
                    if split not in snapshot.readable(collection).splits(collection):
                        raise TileAssetsError(
                            f"Snapshot {snapshot.number} has a damaged manifest, so it is "
                            "unknown which files it needs. Run `tile-assets build`, remove any tag "
                            "of that snapshot, and run `tile-assets gc --older-than 0s`."
                        )
                    blobs = [blob, *snapshot.manifest(collection, split).blobs]
                    names.update(each.name for each in blobs)
    return names
