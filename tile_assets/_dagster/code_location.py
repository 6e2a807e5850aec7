"""The whole code location, from parts that tests can replace."""

from contextlib import suppress

import dagster as dg

from tile_assets._build.pipeline import Options, Pipeline
from tile_assets._dagster.automation import Automation, job_name
from tile_assets._dagster.export_assets import FOLLOWER, tfrecord_asset
from tile_assets._dagster.file_assets import file_assets
from tile_assets._dagster.model_assets import model_assets, submission_asset
from tile_assets._dagster.resources import resources_for
from tile_assets._dagster.schedules import nightly_schedule
from tile_assets._dagster.sensors import file_state_sensor, source_sensor
from tile_assets._dagster.table_assets import table_assets
from tile_assets._errors import TileAssetsError
from tile_assets._kinds import kind_of
from tile_assets._schema.collections import OFFICIAL, in_order
from tile_assets._tables import tables_of

UI_FLAGS = "_TILE_ASSETS_UI_FLAGS"
"""The variable in which `tile-assets ui` passes on the flags that override a project."""

# A step forks from a server that has done the slow imports, and has never run Polars.
# So it leaves out `definitions`, which imports a user's project.
_PRELOADED = [
    "dagster._core.storage.event_log.sqlite.sqlite_event_log",
    "dagster._core.storage.runs.sqlite.sqlite_run_storage",
    "dagster._core.storage.schedules.sqlite.sqlite_schedule_storage",
    __name__,
]
EXECUTOR = dg.multiprocess_executor.configured(
    lambda config: {"start_method": {"forkserver": {"preload_modules": _PRELOADED}}, **config},
    name="multiprocess",
    config_schema={
        "max_concurrent": dg.Field(int, default_value=3, description="Steps to run at once.")
    },
)


def build_definitions(options: Options, automation: Automation) -> dg.Definitions:
    declared = {
        name: tables_of(kind_of(name), options.features)
        for name in in_order(*OFFICIAL, *options.collections)
    }
    # The output adds its own collections, and the features' columns. If it cannot be opened,
    # each run says why.
    with suppress(TileAssetsError, OSError):
        pipeline = Pipeline.open(options)
        latest = pipeline.store.latest()
        names = in_order(*declared, *latest.collections)
        declared = {name: pipeline.tables(latest, name) for name in names}
    assets, table_jobs, file_jobs, schedules = [], {}, [], []
    for name in declared:
        assets += [file_assets(options, name), table_assets(options, name, declared[name], None)]
        assets += [*model_assets(options, name, None), tfrecord_asset(options, name)]
        table_jobs[name] = dg.define_asset_job(
            job_name(name),
            dg.AssetSelection.groups(name),
            description="Every table of the chosen splits.",
        )
        file_jobs.append(
            dg.define_asset_job(
                f"{name}_files",
                dg.AssetSelection.groups(f"{name}_files"),
                description="Validates and converts the chosen files.",
            )
        )
        schedules.append(nightly_schedule(options, automation, name, table_jobs[name]))
    return dg.Definitions(
        assets=[*assets, submission_asset(options, list(declared), None)],
        jobs=[*table_jobs.values(), *file_jobs],
        sensors=[
            source_sensor(options, automation, table_jobs),
            file_state_sensor(options, automation, list(declared)),
            FOLLOWER,
        ],
        schedules=schedules,
        resources=resources_for(options),
        executor=EXECUTOR,
    )
