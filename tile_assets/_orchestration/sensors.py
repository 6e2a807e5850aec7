"""The sensors that follow the source."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import dagster as dg

from tile_assets._errors import TileAssetsError
from tile_assets._orchestration.automation import Automation, Job, usable
from tile_assets._orchestration.instance import active_runs
from tile_assets._orchestration.partitions import (
    FAILED,
    forget_collection,
    report_states,
    splits_shown_as,
    sync_partitions,
)
from tile_assets._orchestration.resources import WarehouseResource
from tile_assets._pipeline.base_plan import Scope
from tile_assets._pipeline.files import file_states, source_files
from tile_assets._pipeline.stages import STAGES, code_version
from tile_assets._pipeline.survey import Survey, survey
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import COLLECTIONS, SPLITS, Collection
from tile_assets._schema.tables import tables_of
from tile_assets._sources.discovery import SourceFile
from tile_assets._sources.fingerprint import digest

_FILES_A_TICK = 300


def _changes(
    context: dg.SensorEvaluationContext,
    warehouse: Warehouse,
    scope: Scope,
    cursor: Mapping[str, str],
    suffix: str = "",
) -> Iterator[tuple[Collection, str]]:
    """The collections that no run is working on, and that look different from the last tick."""
    runs = active_runs(context.instance)
    busy = {key.path[0] for run in runs for key in run.asset_selection or ()}
    busy.update(name for name in COLLECTIONS for run in runs if run.job_name.startswith(name))
    for name in warehouse.source.folders:
        if name not in busy:
            seen = _glance(warehouse, COLLECTIONS[name], scope) + suffix
            if seen != cursor.get(name):
                yield COLLECTIONS[name], seen


def _glance(warehouse: Warehouse, collection: Collection, scope: Scope) -> str:
    """A digest that costs one listing, and changes whenever a plan could."""
    files = [
        (key, file.signature if scope.is_settled(file) else None)
        for key, file in source_files(warehouse, collection).items()
    ]
    output, times = warehouse.output, []
    for split in SPLITS:
        manifest = output.manifest(collection.name, split)
        folders = [
            output.folder(collection.name, table, split) for table in tables_of(collection.kind)
        ]
        for folder in (manifest, *(manifest / stage for stage in STAGES), *folders):
            with suppress(FileNotFoundError):
                times.append(os.stat(folder).st_mtime_ns)
    codes = [code_version(stage, collection.kind) for stage in STAGES.values()]
    return digest(files, times, codes, str(warehouse.settings))


def _is_due(
    found: Survey, settled: Mapping[str, SourceFile], failed: set[str], cursor: dict[str, str]
) -> bool:
    """Notes the split's state in the cursor, so that a run that changes nothing is not repeated."""
    name, prefix = f"{found.collection.name}/{found.split}", f"{found.split}/"
    signatures = [file.signature for key, file in settled.items() if key.startswith(prefix)]
    state = digest(signatures, [(plan.keys, plan.reasons) for plan in found.plans.values()])
    is_new, cursor[name] = cursor.get(name) != state, state
    # Removing a bad file leaves nothing stale, but a failure to clear from the view.
    return is_new and found.in_source and (found.stale or (found.split in failed and not found.bad))


def source_sensor(
    warehouse: WarehouseResource, automation: Automation, jobs: Sequence[Job]
) -> dg.SensorDefinition:
    @dg.sensor(
        jobs=jobs,
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def source_changes(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Keeps the file partitions in step with the source, and rebuilds stale splits."""
        try:
            opened = usable(warehouse)
        except TileAssetsError as error:
            return dg.SensorResult(skip_reason=str(error))
        cursor, scope = json.loads(context.cursor or "{}"), automation.scope()
        requests: list[dg.RunRequest] = []
        for collection, seen in _changes(context, opened, scope, cursor):
            files = source_files(opened, collection)
            settled = {key: file for key, file in files.items() if scope.is_settled(file)}
            gone = [f"{split}/" for _, split in opened.gone([collection.name], SPLITS)]
            spared = {*gone, *files.keys() - settled.keys()}
            synced = sync_partitions(context.instance, collection, settled, spared, _FILES_A_TICK)
            if synced.finished:
                cursor[collection.name] = seen
            surveys = survey(opened, [collection.name], scope=scope)
            failed = splits_shown_as(context.instance, collection, FAILED)
            due = [found.split for found in surveys if _is_due(found, settled, failed, cursor)]
            requests += automation.requests(collection, due, surveys)
        for name in COLLECTIONS.keys() - opened.source.folders.keys():
            if not opened.output.known_splits(name):
                forget_collection(context.instance, COLLECTIONS[name], _FILES_A_TICK)
        reason = None if requests else "Nothing new, or a run is already at work on it."
        return dg.SensorResult(requests, skip_reason=reason, cursor=json.dumps(cursor))

    return source_changes


def file_state_sensor(warehouse: WarehouseResource, automation: Automation) -> dg.SensorDefinition:
    @dg.sensor(minimum_interval_seconds=10, default_status=dg.DefaultSensorStatus.RUNNING)
    def file_partition_states(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Marks each file's partition as current or bad, a batch a tick, between builds."""
        try:
            opened = usable(warehouse)
        except TileAssetsError as error:
            return dg.SensorResult(skip_reason=str(error))
        cursor, scope = json.loads(context.cursor or "{}"), automation.scope()
        # A run of the file assets, or a new partition, changes what the instance shows.
        latest = [run.run_id for run in context.instance.get_runs(limit=1)]
        counts = [
            len(context.instance.get_dynamic_partitions(f"{name}_files")) for name in COLLECTIONS
        ]
        events: list[dg.AssetMaterialization] = []
        for collection, seen in _changes(context, opened, scope, cursor, digest(latest, counts)):
            states = file_states(opened, collection, scope)
            room = _FILES_A_TICK - len(events) // 2
            found, finished = report_states(context.instance, collection, states, room)
            events += found
            if not finished:
                break
            if not found:  # Only once the instance is seen to hold the events.
                cursor[collection.name] = seen
        reason = None if events else "No file's state has changed."
        return dg.SensorResult(
            asset_events=[*events], skip_reason=reason, cursor=json.dumps(cursor)
        )

    return file_partition_states
