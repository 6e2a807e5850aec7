"""The runs that may be working on our assets, and failing those whose process is known to be gone.

Dagster's default launcher cannot tell: after a kill its runs stay started, and hold the queue.
"""

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from enum import Enum, auto

import dagster as dg
import psutil

from tile_assets._src.utils.machine import this_host

OUT_TAG = "tile_assets/out"
_BEAT_TAG = ".dagster/tile_assets_heartbeat."
"""Followed by the ids of the run and the process. A re-executed run inherits its parent's tags.

The UI hides tags that start with a dot.
"""
_LAUNCHER_TAG = ".dagster/grpc_info"
_ENDED = "ended"
_BEAT_SECONDS, _SILENCE_SECONDS = 10, 60
_Status, _Event = dg.DagsterRunStatus, dg.DagsterEventType
_STEP_ENDS = {_Event.STEP_SUCCESS, _Event.STEP_FAILURE, _Event.STEP_UP_FOR_RETRY}


@contextmanager
def heartbeat(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Keep this process's tag of the run up to date with this machine and the time."""
    tag, done = f"{_BEAT_TAG}{run_id}.{os.getpid()}", threading.Event()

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
        if (liveness := _liveness(instance, run)) is not Liveness.DEAD:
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


def _heartbeats(run: dg.DagsterRun) -> tuple[set[str], dict[int, float]]:
    """Return the machines of a run's processes, and the last beat of each that has not ended."""
    prefix, hosts, last_beats = f"{_BEAT_TAG}{run.run_id}.", set(), {}
    for tag, value in run.tags.items():
        if tag.startswith(prefix):
            host, state = value.rsplit(" ", 1)
            hosts.add(host)
            if state != _ENDED:
                last_beats[int(tag.removeprefix(prefix))] = float(state)
    return hosts, last_beats


def _last_event_time(
    instance: dg.DagsterInstance, run: dg.DagsterRun, types: set[dg.DagsterEventType] | None = None
) -> float:
    found = instance.get_records_for_run(run.run_id, of_type=types, limit=1, ascending=False)
    return found.records[0].timestamp if found.records else 0


def _liveness(instance: dg.DagsterInstance, run: dg.DagsterRun) -> Liveness:
    """Silence alone proves nothing, since a step may be waiting in a queue or for a pool."""
    if instance.run_launcher.supports_check_run_worker_health:
        return Liveness.ALIVE
    hosts, last_beats = _heartbeats(run)
    last_beat = max(last_beats.values(), default=0)
    last_sign = max(last_beat, _last_event_time(instance, run))
    if not last_sign or time.time() - last_sign <= _SILENCE_SECONDS:
        return Liveness.ALIVE
    if process := _process_of(instance, run):
        pid, started_by = process
        is_here = this_host() in hosts if hosts else _is_launched_here(run)
        if is_here:
            return Liveness.ALIVE if _is_running(pid, started_by) else Liveness.DEAD
        if pid in last_beats:  # The run's own process has stopped beating.
            return Liveness.DEAD
    # A step's process may have died alone, or its end may not have been recorded. In both cases,
    # a live run reports the end of that step.
    is_unreported = last_beat > _last_event_time(instance, run, _STEP_ENDS)
    return Liveness.DEAD if is_unreported else Liveness.UNKNOWN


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
