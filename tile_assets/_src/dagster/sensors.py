"""The three sensors: one builds what is stale, and two keep the UI's view true."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dagster as dg

from tile_assets._src.build.file_states import source_files
from tile_assets._src.build.status import SplitStatus
from tile_assets._src.dagster.automation import Automation, Job, Tick
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.partitions import partition_changes
from tile_assets._src.dagster.resources import launchpad_message
from tile_assets._src.dagster.states import file_partition_states, table_states
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.files import digest
from tile_assets._src.tables.table import Tables

_PARTITIONS_A_TICK = 2000
"""The daemon makes a query or two for each."""
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 60, 3600

Cursor = dict[str, Any]


def sensors_for(
    names: Names,
    automation: Automation,
    defined: Mapping[str, Tables],
    table_jobs: Sequence[Job],
    file_jobs: Sequence[Job],
) -> list[dg.SensorDefinition]:
    def sensor(
        look: Callable[[Tick, Cursor], dg.SensorResult], jobs: Sequence[Job]
    ) -> dg.SensorDefinition:
        @dg.sensor(
            name=names.of(look.__name__),
            description=look.__doc__,
            jobs=jobs,
            minimum_interval_seconds=10,
            default_status=dg.DefaultSensorStatus.RUNNING,
            required_resource_keys={names.warehouse},
        )
        def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
            cursor = json.loads(context.cursor or "{}")
            try:
                result = look(Tick(context, names, automation, defined), cursor)
            except TileAssetsError as error:
                return dg.SensorResult(skip_reason=launchpad_message(error))
            is_idle = not (
                result.run_requests or result.asset_events or result.dynamic_partitions_requests
            )
            return dg.SensorResult(
                result.run_requests,
                "Nothing new, or a run is already at work on it." if is_idle else None,
                json.dumps(cursor),
                result.dynamic_partitions_requests,
                result.asset_events,
            )

        return evaluate

    return [
        sensor(source_changes, table_jobs),
        sensor(file_partition_states, file_jobs),
        sensor(table_states, table_jobs),
    ]


def source_changes(tick: Tick, cursor: Cursor) -> dg.SensorResult:
    """Keeps the file partitions in step with the source, and builds stale and failed splits."""
    runs, changes, room = list[dg.RunRequest](), list[Any](), _PARTITIONS_A_TICK
    asked = cursor.setdefault("/asked", {})
    overdue = [place for place, (*_, retry_at) in asked.items() if retry_at <= time.time()]
    for collection, seen in tick.changes(
        cursor, tick.last_run(dg.DagsterRunStatus.FAILURE), overdue
    ):
        files, name = source_files(tick.pipeline, collection), tick.names.files(collection)
        known = tick.instance.get_dynamic_partitions(name)
        added, gone = partition_changes(tick.pipeline, collection, name, files, known)
        added = [key for key in added if tick.scope.is_settled(files[key])]
        if not (added or gone):  # Only once the instance is seen to have them.
            cursor[collection] = seen
        for request, keys in (
            (dg.AddDynamicPartitionsRequest, added),
            (dg.DeleteDynamicPartitionsRequest, gone),
        ):
            if keys := keys[:room]:
                changes.append(request(name, keys))
                room -= len(keys)
        found = tick.statuses(collection)
        failed = (
            tick.splits_shown_as(collection, "FAILED") - tick.failing(found) if found else set()
        )
        due = [each.state.split for each in found if _is_due(each, failed, asked)]
        runs += tick.requests(collection, due, found)
    return dg.SensorResult(runs, dynamic_partitions_requests=changes)


def _is_due(found: SplitStatus, failed: set[str], asked: Cursor) -> bool:
    """A run that has left its split as it was is tried again, each time after twice as long."""
    state, plan = found.state, found.plan
    place = f"{state.collection}/{state.split}"
    # A failure may leave nothing stale, and must still be cleared from the view.
    if not (found.in_source and (plan.is_stale or state.split in failed)):
        asked.pop(place, None)
        return False
    signatures = [f.signature for f in state.listing.files.values() if state.scope.is_settled(f)]
    now = digest(signatures, [table.version for table in found.tables.values()], plan.reasons)
    then, wait, retry_at = asked.get(place, (None, 0, 0))
    if then == now and time.time() < retry_at:
        return False
    wait = min(2 * wait, _LAST_RETRY_SECONDS) if then == now else _FIRST_RETRY_SECONDS
    asked[place] = now, wait, time.time() + wait
    return True
