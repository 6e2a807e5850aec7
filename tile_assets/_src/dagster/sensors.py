"""The three sensors: one builds what is stale, and two keep the UI up to date."""

import json
from collections.abc import Mapping, Sequence

import dagster as dg

from tile_assets._src.dagster.automation import Automation, Job, Tick
from tile_assets._src.dagster.events import idle_upstreams
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.reconcile import FILES, SOURCE, TABLES, Comparison, reconcile
from tile_assets._src.dagster.resources import launchpad_message
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.tables.table import Tables


def sensors_for(
    names: Names,
    automation: Automation,
    defined: Mapping[str, Tables],
    table_jobs: Sequence[Job],
    file_jobs: Sequence[Job],
) -> list[dg.SensorDefinition]:
    def sensor(
        name: str, description: str, comparison: Comparison, jobs: Sequence[Job]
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
            cursor = json.loads(context.cursor or "{}")
            try:
                tick = Tick(context, names, automation, defined)
                gap = reconcile(tick, cursor, comparison)
                if comparison is TABLES and not gap.events:
                    gap.events += idle_upstreams(tick.instance, names, tick.pipeline, defined)
            except TileAssetsError as error:
                return dg.SensorResult(skip_reason=launchpad_message(error))
            is_idle = not (gap.runs or gap.events or gap.partitions)
            return dg.SensorResult(
                run_requests=gap.runs,
                skip_reason="Nothing new, or a run is already at work on it." if is_idle else None,
                cursor=json.dumps(cursor),
                dynamic_partitions_requests=gap.partitions,
                asset_events=[*gap.events],
            )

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
