"""The runs that may be working on our assets, and failing those whose process is known to be gone.

Dagster's default launcher cannot tell: after a kill its runs stay started, and hold the queue.
"""

import json
import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from enum import Enum, auto

import dagster as dg
import psutil

from tile_assets._src.utils.machine import this_host

OUT_TAG = "tile_assets/out"
_BEAT_TAG = ".dagster/tile_assets_heartbeat."
"""Followed by the run's id, since a re-executed run inherits tags. The UI hides these tags."""
_LAUNCHER_TAG = ".dagster/grpc_info"
_ENDED = "ended"
_BEAT_SECONDS, _SILENCE_SECONDS = 10, 60
_Status, _Event = dg.DagsterRunStatus, dg.DagsterEventType
_WORKER_STARTS = {_Event.STEP_WORKER_STARTING, _Event.STEP_WORKER_STARTED}
_STEP_STARTS = {_Event.STEP_START, _Event.STEP_RESTARTED}
_STEP_ENDS = {_Event.STEP_SUCCESS, _Event.STEP_FAILURE, _Event.STEP_UP_FOR_RETRY}


@contextmanager
def heartbeat(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Keep this process's tag of the run up to date with this machine and the time."""
    tag, done = f"{_BEAT_TAG}{run_id}.{uuid.uuid4().hex[:8]}", threading.Event()

    def record(state: object) -> None:
        # Each database has errors of its own. None may stop the later beats, or fail the run.
        with suppress(Exception):
            instance.add_run_tags(run_id, {tag: f"{this_host()} {state}"})

    def beat() -> None:
        record(time.time())
        while not done.wait(_BEAT_SECONDS):
            record(time.time())

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        record(_ENDED)


def queued_runs(
    instance: dg.DagsterInstance, jobs: Iterable[str], keys: Iterable[dg.AssetKey]
) -> list[dg.DagsterRun]:
    """Return a queued run of each of these jobs and assets that has one. No other run is read."""
    queued = [_Status.QUEUED]
    filters = [dg.RunsFilter(job_name=job, statuses=queued) for job in jobs]
    records = instance.get_asset_records(list(keys))
    planned = {record.asset_entry.last_run_id for record in records}
    filters += [dg.RunsFilter(run_ids=[each], statuses=queued) for each in planned if each]
    return [run for each in filters for run in instance.get_runs(each, limit=1)]


class Liveness(Enum):
    ALIVE = auto()
    DEAD = auto()
    UNKNOWN = auto()
    """It is silent, and its process cannot be seen from here."""


def started_runs(
    instance: dg.DagsterInstance, steps: Set[str]
) -> list[tuple[dg.DagsterRun, Liveness]]:
    """Return the started runs that have some of our `steps`, unless they are known to be dead.

    A dead run is failed if it has no other steps.
    """
    statuses = [_Status.STARTING, _Status.STARTED, _Status.CANCELING]
    found: list[tuple[dg.DagsterRun, Liveness]] = []
    for run in instance.get_runs(dg.RunsFilter(statuses=statuses)):
        planned = _planned_steps(instance, run)
        if planned and not planned & steps:
            continue
        if (liveness := _liveness(instance, run, steps)) is not Liveness.DEAD:
            found.append((run, liveness))
        elif planned and planned <= steps:
            _fail(instance, run)
    return found


def _fail(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    # By default, Dagster never frees a killed step's slot in a pool, and the next run would wait.
    if instance.event_log_storage.supports_global_concurrency_limits:
        instance.event_log_storage.free_concurrency_slots_for_run(run.run_id)
    instance.report_run_failed(run, "The process of this run is gone. No table was lost.")


def _planned_steps(instance: dg.DagsterInstance, run: dg.DagsterRun) -> set[str]:
    if run.step_keys_to_execute or not run.execution_plan_snapshot_id:
        return set(run.step_keys_to_execute or ())
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    return set(plan.step_keys_to_execute)


def _heartbeats(run: dg.DagsterRun) -> tuple[set[str], list[float]]:
    """Return the machines of a run's processes, and the last beat of each that has not ended."""
    own = _BEAT_TAG + run.run_id
    beats = [value.rsplit(" ", 1) for tag, value in run.tags.items() if tag.startswith(own)]
    return {host for host, _ in beats}, [float(state) for _, state in beats if state != _ENDED]


def _is_silent(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    events = instance.get_records_for_run(run.run_id, limit=1, ascending=False).records
    signs = [*_heartbeats(run)[1], *(event.timestamp for event in events)]
    return bool(signs) and time.time() - max(signs) > _SILENCE_SECONDS


def _liveness(instance: dg.DagsterInstance, run: dg.DagsterRun, steps: Set[str]) -> Liveness:
    """Silence alone proves nothing, since a step may be waiting in a queue or for a pool."""
    is_watched_by_dagster = instance.run_launcher.supports_check_run_worker_health
    if is_watched_by_dagster or not _is_silent(instance, run):
        return Liveness.ALIVE
    hosts, stopped = _heartbeats(run)
    is_here = this_host() in hosts if hosts else _is_launched_here(run)
    if is_here and (process := _process_of(instance, run)):
        return Liveness.ALIVE if _is_running(*process) else Liveness.DEAD
    return Liveness.DEAD if stopped and _would_beat(instance, run, steps) else Liveness.UNKNOWN


def _would_beat(instance: dg.DagsterInstance, run: dg.DagsterRun, steps: Set[str]) -> bool:
    """Whether the run would have a heartbeat now, if it were alive.

    If each step has its own process, it has one only during one of our `steps`. A heartbeat that
    stopped earlier may be of a step that died alone.
    """
    types = _WORKER_STARTS | _STEP_STARTS | _STEP_ENDS
    records = instance.get_records_for_run(run.run_id, of_type=types).records
    events = [record.event_log_entry for record in records]
    if not any(event.dagster_event_type in _WORKER_STARTS for event in events):
        return True
    last_events = {event.step_key: event.dagster_event_type for event in events}
    return any(last_events.get(step) in _STEP_STARTS for step in steps)


def _is_launched_here(run: dg.DagsterRun) -> bool:
    """Only a socket file shows that. Every container has a `localhost`."""
    launcher = json.loads(run.tags.get(_LAUNCHER_TAG, "{}"))
    return os.path.exists(launcher.get("socket") or "")


def _process_of(instance: dg.DagsterInstance, run: dg.DagsterRun) -> tuple[int, float] | None:
    """Return the id of a run's process, and the time at which the run started."""
    starts = instance.get_records_for_run(run.run_id, of_type=_Event.RUN_START, limit=1)
    for record in starts.records:
        entry = record.event_log_entry
        if entry.dagster_event and entry.dagster_event.pid:
            return entry.dagster_event.pid, entry.timestamp
    return None


def _is_running(pid: int, started_by: float) -> bool:
    """A process that began later has only been given the same number."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= started_by + 2
    return False
