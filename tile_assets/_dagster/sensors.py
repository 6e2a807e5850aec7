"""The sensors that follow the source."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import dagster as dg

from tile_assets._build.inspecting import SplitStatus, split_statuses
from tile_assets._build.listing import Scope
from tile_assets._build.pipeline import Options, Pipeline
from tile_assets._build.single_files import file_states, source_files
from tile_assets._dagster.automation import Automation, Job, job_name, usable
from tile_assets._dagster.instance import active_runs
from tile_assets._dagster.partitions import (
    FAILED,
    forget_collection,
    report_states,
    splits_shown_as,
    sync_partitions,
)
from tile_assets._errors import TileAssetsError
from tile_assets._files import digest
from tile_assets._schema.collections import SPLITS
from tile_assets._store.cache import cache_name

_FILES_A_TICK = 300


def _changes(
    context: dg.SensorEvaluationContext,
    pipeline: Pipeline,
    collections: Sequence[str],
    scope: Scope,
    cursor: Mapping[str, str],
    suffix: str = "",
) -> Iterator[tuple[str, str]]:
    """The collections that no run is working on, and that look different from the last tick."""
    runs = active_runs(context.instance)
    busy = {key.path[0] for run in runs for key in run.asset_selection or ()}
    jobs = {run.job_name for run in runs}
    for name in collections:
        is_idle = name not in busy and not jobs & {job_name(name), f"{name}_files"}
        if name in pipeline.source.folders and is_idle:
            seen = _glance(pipeline, name, scope) + suffix
            if seen != cursor.get(name):
                yield name, seen


def _glance(pipeline: Pipeline, collection: str, scope: Scope) -> str:
    """A digest that costs one listing, and changes whenever a plan could."""
    files = [
        (key, file.signature if scope.is_settled(file) else None)
        for key, file in source_files(pipeline, collection).items()
    ]
    latest, times = pipeline.store.latest(), []
    versions = {name: table.version for name, table in pipeline.tables(latest, collection).items()}
    for split in SPLITS:
        folders = [latest.plain_folder(collection, table, split) for table in versions]
        for path in (latest.disk.path(cache_name(collection, split)), *folders):
            with suppress(FileNotFoundError):
                times.append(os.stat(path).st_mtime_ns)
    return digest(files, times, latest.manifests.get(collection), versions, str(pipeline.settings))


def _is_due(found: SplitStatus, failed: set[str], cursor: dict[str, str]) -> bool:
    """Notes the split's state in the cursor, so that a run that changes nothing is not repeated."""
    state, plan = found.state, found.plan
    signatures = [f.signature for f in state.listing.files.values() if state.scope.is_settled(f)]
    versions = [table.version for table in found.tables.values()]
    name, now = f"{state.collection}/{state.split}", digest(signatures, versions, plan.reasons)
    is_new, cursor[name] = cursor.get(name) != now, now
    # Removing a bad file leaves nothing stale, but a failure to clear from the view.
    return (
        is_new and found.in_source and (plan.is_stale or (state.split in failed and not plan.bad))
    )


def source_sensor(
    options: Options, automation: Automation, jobs: Mapping[str, Job]
) -> dg.SensorDefinition:
    @dg.sensor(
        jobs=list(jobs.values()),
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def source_changes(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Keeps the file partitions in step with the source, and rebuilds stale splits."""
        try:
            opened = usable(options)
        except TileAssetsError as error:
            return dg.SensorResult(skip_reason=str(error))
        cursor, scope = json.loads(context.cursor or "{}"), automation.scope()
        requests: list[dg.RunRequest] = []
        instance, latest = context.instance, opened.store.latest()
        for collection, seen in _changes(context, opened, list(jobs), scope, cursor):
            files = source_files(opened, collection)
            settled = {key: file for key, file in files.items() if scope.is_settled(file)}
            gone = opened.gone(opened.starting_point(latest), [collection], SPLITS)
            spared = {*(f"{split}/" for _, split in gone), *files.keys() - settled.keys()}
            if sync_partitions(instance, collection, settled, spared, _FILES_A_TICK).finished:
                cursor[collection] = seen
            found = list(split_statuses(opened, latest, [collection], scope=scope))
            failed = splits_shown_as(instance, options, collection, FAILED)
            due = [each.state.split for each in found if _is_due(each, failed, cursor)]
            requests += automation.requests(collection, due, found)
        for name in jobs.keys() - set(opened.collections(latest)):
            forget_collection(instance, options, name, _FILES_A_TICK)
        reason = None if requests else "Nothing new, or a run is already at work on it."
        return dg.SensorResult(requests, skip_reason=reason, cursor=json.dumps(cursor))

    return source_changes


def file_state_sensor(
    options: Options, automation: Automation, collections: Sequence[str]
) -> dg.SensorDefinition:
    @dg.sensor(minimum_interval_seconds=10, default_status=dg.DefaultSensorStatus.RUNNING)
    def file_partition_states(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Marks each file's partition as current or bad, a batch a tick, between builds."""
        try:
            opened = usable(options)
        except TileAssetsError as error:
            return dg.SensorResult(skip_reason=str(error))
        cursor, scope = json.loads(context.cursor or "{}"), automation.scope()
        # A run of the file assets, or a new partition, changes what the instance shows.
        latest = [run.run_id for run in context.instance.get_runs(limit=1)]
        counts = [
            len(context.instance.get_dynamic_partitions(f"{name}_files")) for name in collections
        ]
        events: list[dg.AssetMaterialization] = []
        for collection, seen in _changes(
            context, opened, collections, scope, cursor, digest(latest, counts)
        ):
            states = file_states(opened, collection, scope)
            room = _FILES_A_TICK - len(events) // 2
            found, finished = report_states(context.instance, collection, *states, room)
            events += found
            if not finished:
                break
            if not found:  # Only once the instance is seen to hold the events.
                cursor[collection] = seen
        reason = None if events else "No file's state has changed."
        return dg.SensorResult(
            asset_events=[*events], skip_reason=reason, cursor=json.dumps(cursor)
        )

    return file_partition_states
