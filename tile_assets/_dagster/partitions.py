"""Keeping an instance's partitions, and the state that it shows for each, true."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass

import dagster as dg
from dagster._core.events import AssetMaterializationPlannedData
from dagster._core.storage.partition_status_cache import AssetPartitionStatus

from tile_assets._build.pipeline import Options
from tile_assets._build.single_files import Facts
from tile_assets._dagster.file_assets import (
    DATA_VERSION_TAG,
    FILE_ASSETS,
    file_event,
    file_partitions,
)
from tile_assets._dagster.steps import SPLIT_PARTITIONS, key_of
from tile_assets._kinds import kind_of
from tile_assets._schema.collections import SPLITS
from tile_assets._tables import tables_of

FAILED = AssetPartitionStatus.FAILED
_BAD_FILES_JOB = "bad_source_files"
_BAD_FILES_RUN = str(uuid.uuid5(uuid.NAMESPACE_OID, _BAD_FILES_JOB))


def can_be_partition(key: str) -> bool:
    """Dagster reserves `...` for ranges, and refuses control characters."""
    return "..." not in key and key.isprintable()


@dataclass(frozen=True)
class Synced:
    total: int
    added: int
    removed: int
    finished: bool


def sync_partitions(
    instance: dg.DagsterInstance,
    collection: str,
    keys: Iterable[str],
    spared: Iterable[str] = (),
    limit: int | None = None,
) -> Synced:
    """Add and remove partitions to match `keys`, but remove none that starts with one of `spared`.

    Removal takes a query a partition, so `limit` bounds it.
    """
    name, prefixes = str(file_partitions(collection).name), tuple(spared)
    wanted = dict.fromkeys(filter(can_be_partition, keys))
    known = set(instance.get_dynamic_partitions(name))
    added = [key for key in wanted if key not in known]
    gone = sorted(key for key in known if key not in wanted and not key.startswith(prefixes))
    for start in range(0, len(added), 10_000):  # SQLite limits the values in one statement.
        instance.add_dynamic_partitions(name, added[start : start + 10_000])
    for key in gone[:limit]:
        instance.delete_dynamic_partition(name, key)
    return Synced(len(wanted), len(added), len(gone[:limit]), gone == gone[:limit])


def forget_collection(
    instance: dg.DagsterInstance, options: Options, collection: str, limit: int
) -> None:
    """Stop showing a collection whose files and tables are gone, such as a replaced sample."""
    synced = sync_partitions(instance, collection, [], limit=limit)
    if synced.removed and synced.finished:
        names = (*FILE_ASSETS, *tables_of(kind_of(collection), options.features))
        instance.wipe_assets([key_of(collection, name) for name in names])


def splits_shown_as(
    instance: dg.DagsterInstance,
    options: Options,
    collection: str,
    *statuses: AssetPartitionStatus | None,
) -> set[str]:
    """The splits in which some table has one of these statuses. None means missing."""
    keys = [key_of(collection, table) for table in tables_of(kind_of(collection), options.features)]
    shown = [instance.get_status_by_partition(key, SPLITS, SPLIT_PARTITIONS) or {} for key in keys]
    return {split for split in SPLITS for table in shown if table.get(split) in statuses}


def report_states(
    instance: dg.DagsterInstance,
    collection: str,
    current_files: Facts,
    bad_files: Facts,
    limit: int,
) -> tuple[list[dg.AssetMaterialization], bool]:
    """Mark bad files, and return events for current ones, where the instance shows otherwise.

    At most `limit` partitions of each asset are dealt with. The flag says whether that was all.
    """
    partitions = file_partitions(collection)
    known = instance.get_dynamic_partitions(str(partitions.name))
    events, finished = [], True
    for asset in FILE_ASSETS:
        key = key_of(collection, asset)
        shown = instance.get_status_by_partition(key, known, partitions) or {}
        tags = instance.event_log_storage.get_latest_tags_by_partition(
            key, dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION_TAG]
        )
        bad = [name for name in known if name in bad_files and shown.get(name) != FAILED]
        current = [
            name
            for name in known
            if name in current_files
            and (
                shown.get(name) != AssetPartitionStatus.MATERIALIZED
                or tags.get(name, {}).get(DATA_VERSION_TAG) != current_files[name].hash
            )
        ]
        _mark_bad(instance, key, {name: bad_files[name] for name in bad[:limit]})
        room = max(limit - len(bad), 0)
        events += [
            file_event(collection, asset, name, current_files[name]) for name in current[:room]
        ]
        finished &= len(bad) + len(current) <= limit
    return events, finished


def _mark_bad(instance: dg.DagsterInstance, key: dg.AssetKey, bad: Facts) -> None:
    """Dagster shows a partition as failed when a failed run planned it, and has no other way.

    One standing run serves for all bad files, and its log gives each one's cause.
    """
    if bad and not instance.has_run(_BAD_FILES_RUN):
        status = dg.DagsterRunStatus.FAILURE
        instance.add_run(dg.DagsterRun(_BAD_FILES_JOB, _BAD_FILES_RUN, status=status))
    for name, file in bad.items():
        event = dg.DagsterEvent(
            dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED.value,
            _BAD_FILES_JOB,
            event_specific_data=AssetMaterializationPlannedData(key, partition=name),
            message=f"{name}.npz: {file.error}.",
        )
        instance.report_dagster_event(event, _BAD_FILES_RUN)
        if key.path[-1] == FILE_ASSETS[0]:  # The log page hides planned events.
            instance.report_engine_event(
                event.message or "", job_name=_BAD_FILES_JOB, run_id=_BAD_FILES_RUN
            )
