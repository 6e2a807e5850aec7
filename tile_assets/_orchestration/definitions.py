"""The whole code location, from parts that tests can replace."""

import dagster as dg

from tile_assets._orchestration.automation import Automation, job_name
from tile_assets._orchestration.export_assets import FOLLOWER, tfrecord_asset
from tile_assets._orchestration.file_assets import file_assets
from tile_assets._orchestration.model_assets import model_assets, submission_asset
from tile_assets._orchestration.resources import EngineResource, WarehouseResource
from tile_assets._orchestration.schedules import nightly_schedule
from tile_assets._orchestration.sensors import file_state_sensor, source_sensor
from tile_assets._orchestration.table_assets import table_assets
from tile_assets._pipeline.stages import STAGES
from tile_assets._schema.collections import COLLECTIONS

# A step forks from a server that has done the slow imports, and has never run Polars.
_PRELOADED = [
    "dagster._core.storage.event_log.sqlite.sqlite_event_log",
    "dagster._core.storage.runs.sqlite.sqlite_run_storage",
    "dagster._core.storage.schedules.sqlite.sqlite_schedule_storage",
    "tile_assets.definitions",
]
EXECUTOR = dg.multiprocess_executor.configured(
    lambda config: {"start_method": {"forkserver": {"preload_modules": _PRELOADED}}, **config},
    name="multiprocess",
    config_schema={
        "max_concurrent": dg.Field(int, default_value=3, description="Steps to run at once.")
    },
)


def build_definitions(
    warehouse: WarehouseResource | None = None,
    engine: EngineResource | None = None,
    automation: Automation | None = None,
) -> dg.Definitions:
    warehouse, automation = warehouse or WarehouseResource(), automation or Automation()
    assets, table_jobs, file_jobs, schedules = [], [], [], []
    for name, collection in COLLECTIONS.items():
        assets.append(file_assets(collection))
        assets += [table_assets(collection, stage, None) for stage in STAGES.values()]
        assets += [*model_assets(collection, None), tfrecord_asset(collection)]
        tables = dg.define_asset_job(
            job_name(collection),
            dg.AssetSelection.groups(name),
            description="Every table of the chosen splits.",
        )
        table_jobs.append(tables)
        file_jobs.append(
            dg.define_asset_job(
                f"{name}_files",
                dg.AssetSelection.groups(f"{name}_files"),
                description="Validates and converts the chosen files.",
            )
        )
        schedules.append(nightly_schedule(warehouse, automation, collection, tables))
    return dg.Definitions(
        assets=[*assets, submission_asset(list(COLLECTIONS.values()), None)],
        jobs=[*table_jobs, *file_jobs],
        sensors=[
            source_sensor(warehouse, automation, table_jobs),
            file_state_sensor(warehouse, automation),
            FOLLOWER,
        ],
        schedules=schedules,
        resources={
            "warehouse": warehouse,
            "engine": engine or EngineResource(),
        },
        executor=EXECUTOR,
    )
