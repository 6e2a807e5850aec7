"""The three sensors: one builds what is stale, and two keep the UI up to date."""

import json
from collections.abc import Mapping, Sequence
from functools import partial

import dagster as dg

from tile_assets._src.dagster.automation import Automation, Job, Tick, last_run
from tile_assets._src.dagster.events import idle_upstreams
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.reconcile import FILES, SOURCE, TABLES, Watch, reconcile
from tile_assets._src.dagster.resources import launchpad_message
from tile_assets._src.dagster.shared_listing import SharedListing
from tile_assets._src.dagster.steps import project_of
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.tables.table import Tables


def sensors_for(
    names: Names,
    automation: Automation,
    defined: Mapping[str, Tables],
    table_jobs: Sequence[Job],
    file_jobs: Sequence[Job],
) -> list[dg.SensorDefinition]:
    shared, notes = SharedListing(), list[str]()

    def compare(tick: Tick, watch: Watch, cursor_text: str | None) -> dg.SensorResult:
        before = cursor_text or "{}"
        gap = reconcile(tick, cursor := json.loads(before), watch)
        if watch is TABLES and not gap.events:
            gap.events += idle_upstreams(tick.instance, names, tick.pipeline, tick.latest, defined)
        is_idle, notes[:] = not (gap.runs or gap.events or gap.partitions), tick.notes()
        if not is_idle or tick.runs or json.dumps(cursor) != before:
            shared.note_change()
        idle = f"Nothing {'else is ' * bool(notes)}new, or a run is already at work on it."
        return dg.SensorResult(
            run_requests=gap.runs,
            skip_reason=" ".join([*notes, idle]) if is_idle else None,
            cursor=json.dumps(cursor),
            dynamic_partitions_requests=gap.partitions,
            asset_events=[*gap.events],
        )

    def sensor(
        name: str, description: str, watch: Watch, jobs: Sequence[Job]
    ) -> dg.SensorDefinition:
        @dg.sensor(
            name=names.of(name),
            description=description,
            jobs=jobs,
            minimum_interval_seconds=10,
            default_status=dg.DefaultSensorStatus.RUNNING,
            required_resource_keys={names.warehouse},
        )
        def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
            # Sensors look every few seconds, which is too often to run users' features.
            open_pipeline = partial(project_of(context, names).open, runs_samples=False)
            try:
                with shared.lock:
                    look = shared.look_for(name, last_run(context.instance), open_pipeline)
                    if not look:
                        waiting = f"Nothing has changed lately, so it looks every {shared.wait} s."
                        return dg.SensorResult(skip_reason=" ".join([*notes, waiting]))
                    return compare(
                        Tick(context, names, automation, defined, look), watch, context.cursor
                    )
            except TileAssetsError as error:
                return dg.SensorResult(skip_reason=launchpad_message(error))

        return evaluate

    return [
        sensor(
            "source_changes",
            "Adds and removes file partitions as the source changes, and builds stale and failed "
            "splits.",
            SOURCE,
            table_jobs,
        ),
        sensor(
            "file_partition_states",
            "Marks each converted file's partition as materialized, and each bad file's as failed.",
            FILES,
            file_jobs,
        ),
        sensor(
            "table_states",
            "Shows the tables and models that commands or other instances built, and checks the "
            "tables.",
            TABLES,
            table_jobs,
        ),
    ]
