"""Telling the runs that are at work from those whose process is gone.

Dagster's default launcher cannot: after a kill its runs stay started, and hold the queue for good.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import dagster as dg
import sqlalchemy

from tile_assets._machine import has_died

PROCESS_TAG = "tile_assets/process"
"""Marks a run in a command's or a program's own process."""
OUT_TAG = "tile_assets/out"

_BEAT_SECONDS = 10
_SILENCE_SECONDS = {
    dg.DagsterRunStatus.QUEUED: float("inf"),
    dg.DagsterRunStatus.STARTING: 100,
    dg.DagsterRunStatus.STARTED: 60,
    dg.DagsterRunStatus.CANCELING: 60,
}


@contextmanager
def heartbeat(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Keeps the time of the run's last update fresh, which setting no tags does."""
    done = threading.Event()

    def beat() -> None:
        while True:
            with suppress(sqlalchemy.exc.DBAPIError):  # The next one may get through.
                instance.add_run_tags(run_id, {})
            if done.wait(_BEAT_SECONDS):
                return

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def active_runs(
    instance: dg.DagsterInstance, is_ours: Callable[[dg.DagsterRun], bool] = lambda run: False
) -> list[dg.DagsterRun]:
    """Fails the dead ones. Only a run that has no steps but ours is judged by its silence."""
    runs = []
    for record in instance.get_run_records(dg.RunsFilter(statuses=list(_SILENCE_SECONDS))):
        run = record.dagster_run
        # A re-execution inherits the tag, but not the process.
        process = "" if run.parent_run_id else run.tags.get(PROCESS_TAG, "")
        is_silent = time.time() - record.update_timestamp.timestamp() > _SILENCE_SECONDS[run.status]
        if has_died(process) or (
            is_silent
            and (
                process
                or (is_ours(run) and not instance.run_launcher.supports_check_run_worker_health)
            )
        ):
            instance.report_run_failed(run, "The process of this run is gone. No table was lost.")
        else:
            runs.append(run)
    return runs
