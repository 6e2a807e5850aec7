"""Detect runs whose process is gone.

Dagster's default launcher cannot: after a kill its runs stay started, and hold the queue for good.
"""

import threading
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress

import dagster as dg
import sqlalchemy

OUT_TAG = "tile_assets/out"
_BEAT_TAG = ".dagster/tile_assets_heartbeat"
"""The UI hides tags that start so. A run's own update time is in its database's time zone."""

_BEAT_SECONDS = 10
_SILENCE_SECONDS = {
    dg.DagsterRunStatus.QUEUED: float("inf"),
    dg.DagsterRunStatus.STARTING: 100,
    dg.DagsterRunStatus.STARTED: 60,
    dg.DagsterRunStatus.CANCELING: 60,
}


@contextmanager
def heartbeat(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        while True:
            with suppress(sqlalchemy.exc.DBAPIError):  # The next heartbeat may succeed.
                instance.add_run_tags(run_id, {_BEAT_TAG: str(time.time())})
            if done.wait(_BEAT_SECONDS):
                return

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def active_runs(instance: dg.DagsterInstance, steps: Set[str]) -> list[dg.DagsterRun]:
    """Return the runs that show signs of life.

    A silent run is failed if it has only our `steps`.
    """
    runs = []
    for record in instance.get_run_records(dg.RunsFilter(statuses=list(_SILENCE_SECONDS))):
        run = record.dagster_run
        if not _is_silent(instance, run):
            runs.append(run)
        elif _has_only(instance, run, steps):
            instance.report_run_failed(run, "The process of this run is gone. No table was lost.")
    return runs


def _is_silent(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    events = instance.get_records_for_run(run.run_id, limit=1, ascending=False).records
    signs = [*(event.timestamp for event in events), float(run.tags.get(_BEAT_TAG, 0))]
    return any(signs) and time.time() - max(signs) > _SILENCE_SECONDS[run.status]


def _has_only(instance: dg.DagsterInstance, run: dg.DagsterRun, steps: Set[str]) -> bool:
    if not run.execution_plan_snapshot_id or instance.run_launcher.supports_check_run_worker_health:
        return False
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    return set(plan.step_keys_to_execute) <= steps
