"""A project's definitions, and the code location that `tile_assets.definitions` makes of them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dagster as dg

from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.dagster.automation import Automation, Job
from tile_assets._src.dagster.export_assets import export_sensor, tfrecord_asset
from tile_assets._src.dagster.file_assets import file_assets
from tile_assets._src.dagster.model_assets import model_assets, submission_asset
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.resources import resources_for
from tile_assets._src.dagster.schedules import nightly_schedule
from tile_assets._src.dagster.sensors import sensors_for
from tile_assets._src.dagster.table_assets import table_assets
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.options import Options, read_variable, read_variables
from tile_assets._src.schema.collections import OFFICIAL, in_order
from tile_assets._src.tables.registry import tables_of
from tile_assets._src.tables.table import Tables

UI_FLAGS = "_TILE_ASSETS_UI_FLAGS"
"""The variable in which `tile-assets ui` passes on the flags that override a project."""

# A step forks from a server that has done the slow imports, and has never run Polars.
# So it leaves out `definitions`, which imports a user's project.
_FORKSERVER = {"forkserver": {"preload_modules": ["alembic.command", "sqlalchemy", __name__]}}


@dg.executor(
    name="multiprocess",
    config_schema={"max_concurrent": dg.Field(int, 3, description="Steps to run at once.")},
    requirements=dg.multiple_process_executor_requirements(),
)
def _executor(context: dg.InitExecutorContext) -> dg.Executor:
    """Collections run side by side. One collection's steps run in turn, so need no processes."""
    steps = context.job.get_definition().nodes
    chosen, config = dg.in_process_executor, dict[str, Any](retries={"enabled": {}})
    if len({step.name.rpartition("__")[0] for step in steps}) > 1:
        chosen = dg.multiprocess_executor
        config |= {"start_method": _FORKSERVER, **context.executor_config}
    assert chosen.executor_creation_fn
    return chosen.executor_creation_fn(
        dg.InitExecutorContext(context.job, chosen, config, context.instance)
    )


def own_location(options: Options, environment: Mapping[str, str]) -> dg.Definitions:
    """Return the definitions of `tile_assets.definitions`, which has a code location to itself."""
    given = {
        name: environment.get(f"TILE_ASSETS_{name.upper()}") or getattr(Automation, name)
        for name in ("cron", "timezone", "settle_seconds")
    }
    definitions = definitions_for(Names(), options, automation_from(**given))
    return dg.Definitions.merge(definitions, dg.Definitions(executor=_executor))


def automation_from(**given: Any) -> Automation:
    kinds = {"sensors": bool, "schedules": bool}
    automation = Automation(
        **{n: read_variable(n, value, kinds.get(n, str)) for n, value in given.items()}
    )
    if not str(automation.settle_seconds).replace(".", "", 1).isdecimal():
        raise TileAssetsError(
            f"settle_seconds, or TILE_ASSETS_SETTLE_SECONDS, is {automation.settle_seconds!r}. "
            "Give a number of seconds."
        )
    return replace(automation, settle_seconds=float(automation.settle_seconds))


def definitions_for(names: Names, options: Options, automation: Automation) -> dg.Definitions:
    options = read_variables(options, ["collections"])
    declared = _declared(options)
    assets, exports, table_jobs, file_jobs = [], [], {}, []
    for name, tables in declared.items():
        files, built = file_assets(names, name), table_assets(names, name, tables)
        exports.append(tfrecord_asset(names, name, follows=automation.sensors))
        assets += [files, built, *model_assets(names, options, name, tables)]
        table_jobs[name] = _job(names.tables_job(name), built, "Every table of the chosen splits.")
        file_jobs.append(_job(names.files(name), files, "Validates and converts the chosen files."))
    return dg.Definitions(
        assets=[*assets, *exports, submission_asset(names, options, list(declared))],
        jobs=[*table_jobs.values(), *file_jobs],
        sensors=[
            *sensors_for(names, automation, declared, [*table_jobs.values()], file_jobs),
            export_sensor(names, exports),
        ]
        if automation.sensors
        else [],
        schedules=[
            nightly_schedule(names, automation, name, declared[name], job)
            for name, job in table_jobs.items()
            if automation.schedules
        ],
        resources=resources_for(names, options),
    )


def _declared(options: Options) -> dict[str, Tables]:
    """Return the tables that get assets: of the project's collections, or else of all.

    The output adds its own collections, and the features' columns.
    """
    with suppress(TileAssetsError, OSError):  # If it cannot be opened, each run says why.
        stored = read_variables(Options(out=options.out, features=options.own_tables))
        pipeline = Pipeline.open(stored, runs_samples=False)
        latest = pipeline.store.latest()
        names = options.collections or in_order(*OFFICIAL, *latest.collections)
        return {name: pipeline.tables(latest, name) for name in names}
    names = options.collections or OFFICIAL
    return {name: tables_of(kind_of(name), options.own_tables) for name in names}


def _job(name: str, assets: dg.AssetsDefinition, description: str) -> Job:
    return dg.define_asset_job(name, dg.AssetSelection.assets(assets), description=description)
