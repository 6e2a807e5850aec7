"""The sensors and the nightly schedules."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import dagster as dg

from tile_assets._errors import TileAssetsError, plural
from tile_assets._orchestration.instance import active_runs
from tile_assets._orchestration.partitions import (
    FAILED,
    report_states,
    splits_shown_as,
    sync_partitions,
)
from tile_assets._orchestration.resources import WarehouseResource
from tile_assets._orchestration.steps import SETTLE_TAG, range_tags, split_ranges
from tile_assets._pipeline.base_plan import Scope
from tile_assets._pipeline.files import file_states, source_files
from tile_assets._pipeline.stages import STAGES, code_version
from tile_assets._pipeline.survey import Survey, survey
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import COLLECTIONS, SPLITS, Collection
from tile_assets._schema.tables import tables_of
from tile_assets._sources.fingerprint import digest

_HASH_LIMIT = 300 * 10**6
_FILES_A_TICK = 300


@dataclass(frozen=True)
class Automation:
    cron: str = "0 2 * * *"
    timezone: str = "UTC"
    settle_seconds: float = 10
    """How long a file must have been still before automation reads it."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        settle = environment.get("TILE_ASSETS_SETTLE_SECONDS") or str(cls.settle_seconds)
        if not settle.replace(".", "", 1).isdecimal():
            raise TileAssetsError(
                f"TILE_ASSETS_SETTLE_SECONDS is {settle!r}. Give a number of seconds."
            )
        cron = environment.get("TILE_ASSETS_CRON") or cls.cron
        return cls(cron, environment.get("TILE_ASSETS_TIMEZONE") or cls.timezone, float(settle))

    def scope(self) -> Scope:
        return Scope(settled_by=time.time() - self.settle_seconds, hash_limit=_HASH_LIMIT)

    def requests(
        self, collection: Collection, due: Sequence[str], surveys: Sequence[Survey]
    ) -> Iterator[dg.RunRequest]:
        gone = [found.split for found in surveys if not found.in_source]
        for splits in split_ranges(due, [split for split in SPLITS if split not in gone]):
            tags = range_tags(splits) | {SETTLE_TAG: str(self.settle_seconds)}
            yield dg.RunRequest(job_name=job_name(collection), tags=tags)


def job_name(collection: Collection) -> str:
    return f"{collection.name}_tables"


def _usable(resource: WarehouseResource) -> Warehouse:
    warehouse = resource.open()
    warehouse.require_source([], [])
    return warehouse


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
        (key, file.signature if file.changed_at <= (scope.settled_by or 0) else None)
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


def source_sensor(
    warehouse: WarehouseResource, automation: Automation, jobs: Sequence[object]
) -> dg.SensorDefinition:
    @dg.sensor(
        jobs=jobs,  # type: ignore[arg-type]
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def source_changes(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Keeps the file partitions in step with the source, and rebuilds stale splits."""
        try:
            opened = _usable(warehouse)
        except TileAssetsError as error:
            return dg.SensorResult(skip_reason=str(error))
        cursor, scope = json.loads(context.cursor or "{}"), automation.scope()
        requests: list[dg.RunRequest] = []
        for collection, seen in _changes(context, opened, scope, cursor):
            files = source_files(opened, collection)
            settled = {
                key: file
                for key, file in files.items()
                if file.changed_at <= (scope.settled_by or 0)
            }
            gone = [f"{split}/" for _, split in opened.gone([collection.name], SPLITS)]
            spared = {*gone, *files.keys() - settled.keys()}
            if sync_partitions(
                context.instance, collection, settled, spared, _FILES_A_TICK
            ).finished:
                cursor[collection.name] = seen

            surveys, due = survey(opened, [collection.name], scope=scope), []
            failed = splits_shown_as(context.instance, collection, FAILED)
            for found in surveys:
                # Removing a bad file leaves nothing stale, but a failure to clear from the view.
                wanted = found.stale or (found.split in failed and not found.bad)
                # A run that fails without changing anything must not be asked for again.
                name, prefix = f"{collection.name}/{found.split}", f"{found.split}/"
                signatures = [
                    file.signature for key, file in settled.items() if key.startswith(prefix)
                ]
                need = digest(
                    signatures, [(plan.keys, plan.reasons) for plan in found.plans.values()]
                )
                if found.in_source and wanted and cursor.get(name) != need:
                    due.append(found.split)
                cursor[name] = need
            requests += automation.requests(collection, due, surveys)
        reason = None if requests else "Nothing new, or a run is already at work on it."
        return dg.SensorResult(requests, skip_reason=reason, cursor=json.dumps(cursor))

    return source_changes


def file_state_sensor(warehouse: WarehouseResource, automation: Automation) -> dg.SensorDefinition:
    @dg.sensor(minimum_interval_seconds=10, default_status=dg.DefaultSensorStatus.RUNNING)
    def file_partition_states(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Marks each file's partition as current or bad, a batch a tick, between builds."""
        try:
            opened = _usable(warehouse)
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


def nightly_schedule(
    warehouse: WarehouseResource, automation: Automation, collection: Collection, job: object
) -> dg.ScheduleDefinition:
    def backfill(context: dg.ScheduleEvaluationContext) -> list[dg.RunRequest] | dg.SkipReason:
        try:
            opened = _usable(warehouse)
        except TileAssetsError as error:
            return dg.SkipReason(str(error))
        surveys = survey(opened, [collection.name], scope=automation.scope())
        present = [found for found in surveys if found.in_source]
        if not present:
            return dg.SkipReason(f"{opened.source.root} has no files for {collection.name}.")
        behind = splits_shown_as(context.instance, collection, None, FAILED)
        due = [found.split for found in present if found.stale or found.split in behind]
        if due:
            return list(automation.requests(collection, due, surveys))
        bad = sum(len(found.bad) for found in present)
        aside = f", apart from {plural(bad, 'bad file')}" if bad else ""
        return dg.SkipReason(f"Every partition of {collection.name} is current{aside}.")

    try:
        return dg.schedule(
            automation.cron,
            name=f"{collection.name}_nightly",
            description="Backfills every split that is missing or stale.",
            job=job,  # type: ignore[arg-type]
            execution_timezone=automation.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )(backfill)
    except dg.DagsterInvalidDefinitionError as error:
        raise TileAssetsError(f"{error} Check TILE_ASSETS_CRON and TILE_ASSETS_TIMEZONE.") from None
