"""Running assets in the caller's own process, on the record in the shared instance."""

import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from threading import Thread
from typing import TYPE_CHECKING

import dagster as dg
import sqlalchemy

from tile_assets._build.console import Console
from tile_assets._build.options import Options
from tile_assets._build.pipeline import Pipeline
from tile_assets._dagster.instance import open_instance
from tile_assets._dagster.liveness import OUT_TAG, PROCESS_TAG, active_runs
from tile_assets._dagster.model_assets import model_assets, submission_asset
from tile_assets._dagster.naming import Names
from tile_assets._dagster.resources import resources_for
from tile_assets._dagster.steps import SNAPSHOT_TAG
from tile_assets._dagster.table_assets import table_assets
from tile_assets._engines.local import POLL_SECONDS
from tile_assets._errors import TileAssetsError
from tile_assets._kinds import kind_of
from tile_assets._machine import this_process
from tile_assets._query.opening import stored_tables
from tile_assets._schema.collections import SPLITS
from tile_assets._store.snapshot import Snapshot
from tile_assets._store.store import Store
from tile_assets._tables import tables_of

if TYPE_CHECKING:
    from tile_assets._baseline.recipe import Recipe


def run_tables(
    pipeline: Pipeline,
    found: Mapping[str, Sequence[str]],
    console: Console,
    *,
    force: bool,
    verbose: bool,
) -> bool:
    options, assets = replace(pipeline.options, out=pipeline.store.root), []
    for name, splits in found.items():
        if splits:
            tables = tables_of(kind_of(name), options.features)
            assets.append(table_assets(Names(), name, tables, splits))
        for split in (options.splits or SPLITS) if pipeline.source.splits(name) else ():
            if split not in splits:
                console.note(f"Skipped {name} {split}: the source has no files for it.")
    if not assets:
        return True
    resources = resources_for(Names(), options, console, force=force)
    with open_instance(pipeline.store, console.note) as instance:
        tags = {OUT_TAG: str(pipeline.store.root)}
        return _launch(instance, assets, resources, tags, {}, console, verbose)


def run_models(
    snapshot: Snapshot,
    names: Sequence[str],
    verbose: bool,
    *,
    recipe: "Recipe | None" = None,
    submit_to: str | None = None,
) -> None:
    console, options = Console(), Options(out=snapshot.root)
    config = {f"{name}__ranker": {"config": vars(recipe)} for name in names if recipe}
    assets = [model_assets(Names(), name, stored_tables(snapshot, name)) for name in names]
    if submit_to:
        assets.append(submission_asset(Names(), names))
        config["submission"] = {"config": {"to": submit_to}}
    tags = {SNAPSHOT_TAG: str(snapshot.number)}
    with open_instance(Store(snapshot.disk), console.note) as instance:
        succeeded = _launch(
            instance,
            assets,
            resources_for(Names(), options, console),
            tags,
            config,
            console,
            verbose,
        )
    console.require_success(succeeded)


def _launch(
    instance: dg.DagsterInstance,
    assets: Sequence[dg.AssetsDefinition],
    resources: Mapping[str, object],
    tags: Mapping[str, str],
    step_config: Mapping[str, object],
    console: Console,
    verbose: bool,
) -> bool:
    """Whether the run succeeded. Ctrl-C marks it as cancelled, and is then raised at once."""
    active_runs(instance)
    job = dg.Definitions(assets=assets, resources=resources).resolve_implicit_global_asset_job_def()
    logger = {"config": {"log_level": "DEBUG" if verbose else "CRITICAL"}}
    run_id = str(uuid.uuid4())
    succeeded: Future[bool] = Future()

    def execute() -> None:
        try:
            result = job.execute_in_process(
                {"loggers": {"console": logger}, "ops": step_config},
                instance=instance,
                raise_on_error=False,
                tags={**tags, PROCESS_TAG: this_process()},
                run_id=run_id,
            )
            succeeded.set_result(result.success)
        except BaseException as error:
            succeeded.set_exception(error)

    # On the main thread Dagster would hold back Ctrl-C until the shards in hand were finished.
    Thread(target=execute, daemon=True).start()
    try:
        while not succeeded.done():
            wait([succeeded], POLL_SECONDS)
        return succeeded.result()
    except sqlalchemy.exc.DBAPIError as error:
        raise TileAssetsError(
            f"Dagster could not record the run in {instance.root_directory}: {error.orig}. "
            "Finished shards are kept, so free some space or mend the database, and run again."
        ) from error
    except KeyboardInterrupt:
        console.cancelled = True  # In a notebook, the process and the thread live on.
        if run := instance.get_run_by_id(run_id):
            instance.report_run_canceled(run, "Interrupted from the keyboard.")
        raise
