"""Running assets in a command's own process, on the record in the shared instance."""

import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from threading import Thread

import dagster as dg
import sqlalchemy

from tile_assets._engines.local import POLL_SECONDS
from tile_assets._errors import TileAssetsError
from tile_assets._orchestration.event_log import kept_connections
from tile_assets._orchestration.instance import PROCESS_TAG, active_runs, this_process


def launch(
    instance: dg.DagsterInstance,
    assets: Sequence[dg.AssetsDefinition],
    resources: Mapping[str, object],
    tags: Mapping[str, str],
    step_config: Mapping[str, object] | None = None,
    *,
    verbose: bool,
) -> bool:
    """Whether the run succeeded. Ctrl-C marks it as cancelled, and is then raised at once."""
    active_runs(instance)
    job = dg.Definitions(assets=assets, resources=resources).resolve_implicit_global_asset_job_def()
    console = {"config": {"log_level": "DEBUG" if verbose else "CRITICAL"}}
    run_id = str(uuid.uuid4())
    succeeded: Future[bool] = Future()

    def execute() -> None:
        try:
            with kept_connections(instance):
                result = job.execute_in_process(
                    {"loggers": {"console": console}, "ops": step_config or {}},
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
        if run := instance.get_run_by_id(run_id):
            instance.report_run_canceled(run, "Interrupted from the keyboard.")
        raise
