"""Compare what a Dagster instance shows with the source and the store, and close the gap.

Each sensor calls `reconcile` with what it watches: the source, the files or the tables.
"""

import time
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from tile_assets._src.build.file_states import file_states, source_files
from tile_assets._src.build.status import SplitStatus, bad_files
from tile_assets._src.dagster.automation import Tick
from tile_assets._src.dagster.events import DATA_VERSION_TAG, NO_DATA, History, out_id
from tile_assets._src.dagster.file_assets import FILE_ASSETS, file_event
from tile_assets._src.dagster.liveness import OUT_TAG
from tile_assets._src.dagster.model_events import ModelEvents
from tile_assets._src.dagster.partitions import partition_changes
from tile_assets._src.dagster.table_events import CHECK_RESULTS_TAG, TableEvents
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.utils.hashing import digest

_EVENTS_PER_TICK = 600
_PARTITIONS_PER_TICK = 2000
"""The daemon makes one or two queries for each."""
_BAD_FILE_RUNS = 20
"""Per collection. Each run starts a process, and a wrong folder may have thousands of bad files."""
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 60, 3600
_FAILURE = dg.DagsterRunStatus.FAILURE
_ATTEMPT_TAG = "tile_assets/check_attempt"

Cursor = dict[str, Any]
PartitionRequest = dg.AddDynamicPartitionsRequest | dg.DeleteDynamicPartitionsRequest


@dataclass
class Gap:
    """What an instance lacks."""

    events: list[dg.AssetMaterialization] = field(default_factory=list)
    partitions: list[PartitionRequest] = field(default_factory=list)
    runs: list[dg.RunRequest] = field(default_factory=list)


@dataclass(frozen=True)
class Watch:
    state: Callable[[Tick, Cursor], object]
    """Returns the state, besides the source and the tables, whose change calls for a new look."""
    compare: Callable[[Tick, str, Cursor], Gap]


def reconcile(tick: Tick, cursor: Cursor, watch: Watch) -> Gap:
    """Return what the instance lacks, for the collections that changed since the last tick."""
    total, watched = Gap(), watch.state(tick, cursor)
    room_for_partitions = _PARTITIONS_PER_TICK
    for collection in tick.collections:
        if tick.is_busy(collection):
            continue
        fingerprint = tick.fingerprint(collection, watched)
        if fingerprint == cursor.get(collection):
            continue
        gap = watch.compare(tick, collection, cursor)
        if not (gap.events or gap.partitions):  # Keep looking until the instance has them all.
            cursor[collection] = fingerprint
        total.runs += gap.runs
        total.events += gap.events[: _EVENTS_PER_TICK - len(total.events)]
        for request in gap.partitions:
            if keys := request.partition_keys[:room_for_partitions]:
                total.partitions.append(type(request)(request.partitions_def_name, keys))
                room_for_partitions -= len(keys)
    return total


def _failures_and_retries(tick: Tick, cursor: Cursor) -> object:
    requested = cursor.get("/asked", {})
    overdue = [place for place, (*_, retry_at) in requested.items() if retry_at <= time.time()]
    return tick.last_run(_FAILURE), overdue


def _compare_source(tick: Tick, collection: str, cursor: Cursor) -> Gap:
    """Find the file partitions to add or remove, and the stale or failed splits to build."""
    gap, name = Gap(), tick.names.files(collection)
    files = source_files(tick.pipeline, collection)
    known = tick.instance.get_dynamic_partitions(name)
    added, gone = partition_changes(tick.pipeline, collection, name, files, known)
    if added := [key for key in added if tick.scope.is_settled(files[key])]:
        gap.partitions.append(dg.AddDynamicPartitionsRequest(name, added))
    if gone:
        gap.partitions.append(dg.DeleteDynamicPartitionsRequest(name, gone))

    statuses, failed = tick.statuses(collection), set()
    if statuses:
        failed = tick.splits_shown_as(collection, "FAILED") - tick.failing(statuses)
    requested = cursor.setdefault("/asked", {})
    if tick.pipeline.lacking_features(tick.latest, collection):
        failed = set(SPLITS)  # Such a run is refused, which shows the cause and the way out.
    due = [each.state.split for each in statuses if _is_due(each, failed, requested)]
    gap.runs += tick.requests(collection, due, statuses)
    return gap


def _is_due(status: SplitStatus, failed: set[str], requested: Cursor) -> bool:
    """Decide whether to build a split now. A run that changed nothing is retried with backoff."""
    state, plan = status.state, status.plan
    place = f"{state.collection}/{state.split}"
    # A failed run may leave nothing stale, and the UI shows the failure until a run succeeds.
    if not (status.in_source and (plan.is_stale or state.split in failed)):
        requested.pop(place, None)
        return False
    signatures = [f.signature for f in state.source.files.values() if state.scope.is_settled(f)]
    work = digest(signatures, [table.version for table in status.tables.values()], plan.reasons)
    last_work, wait, retry_at = requested.get(place, (None, 0, 0))
    if work == last_work and time.time() < retry_at:
        return False
    wait = min(2 * wait, _LAST_RETRY_SECONDS) if work == last_work else _FIRST_RETRY_SECONDS
    requested[place] = work, wait, time.time() + wait
    return True


def _runs_and_partitions(tick: Tick, _: Cursor) -> object:
    names = map(tick.names.files, tick.collections)
    return tick.last_run(), [len(tick.instance.get_dynamic_partitions(name)) for name in names]


def _compare_files(tick: Tick, collection: str, cursor: Cursor) -> Gap:
    """Find the converted files that are not shown, and the bad files not shown as failed."""
    gap, names = Gap(), tick.names
    known = tick.instance.get_dynamic_partitions(names.files(collection))
    converted, bad = file_states(tick.pipeline, collection, tick.scope)
    due = []
    for asset in FILE_ASSETS:
        key = names.key(collection, asset)
        shown = tick.shown(key, known, names.file_partitions(collection))
        # The public API would take one query for each partition.
        tags = tick.instance.event_log_storage.get_latest_tags_by_partition(
            key, dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION_TAG]
        )
        for name in converted.keys() & shown:
            version = tags.get(name, {}).get(DATA_VERSION_TAG)
            if shown[name] != "MATERIALIZED" or version != converted[name].hash:
                due.append((name, FILE_ASSETS.index(asset), asset))
    # An event would leave the banner of the failed run on a file's partition. Only a run clears it.
    # Each file gets one such run. If that does not succeed, the event marks the file.
    failed = {name for name in converted.keys() & shown if shown[name] == "FAILED"}
    is_running = "IN_PROGRESS" in shown.values()
    tried = [name for name in cursor.get(f"{collection}/tried", ()) if is_running or name in failed]
    if len(failed) <= _BAD_FILE_RUNS:
        repaired = sorted(failed.difference(tried))
        due = [each for each in due if each[0] not in repaired]
        for name in () if is_running else repaired[:2]:
            gap.runs.append(tick.request(names.files(collection), [name], {}))
            tried.append(name)
    cursor[f"{collection}/tried"] = tried
    for name, _order, asset in sorted(due)[:_EVENTS_PER_TICK]:
        gap.events.append(file_event(names, tick.latest, collection, asset, name, converted[name]))

    # Only a run can mark a partition as failed.
    bad_names = [name for name in bad if name in shown][:_BAD_FILE_RUNS]
    if bad_names and "IN_PROGRESS" not in map(shown.get, bad_names):
        files = source_files(tick.pipeline, collection)
        unmarked = [name for name in bad_names if shown[name] != "FAILED" and name in files]
        for name in unmarked[:2]:
            run_key = digest(out_id(tick.latest), collection, name, files[name].signature)
            gap.runs.append(tick.request(names.files(collection), [name], {}, run_key=run_key))
    return gap


def _runs_and_models(tick: Tick, _: Cursor) -> object:
    return tick.last_run(), tick.look.model_files


def _compare_tables(tick: Tick, collection: str, cursor: Cursor) -> Gap:
    """Find the tables, check results and models that were made outside this instance."""
    statuses, snapshot = tick.statuses(collection), tick.latest.readable(collection)
    history = History(tick.instance)
    lost = tick.pipeline.lost_splits(snapshot, collection)
    tables = TableEvents(tick.names, history, snapshot, collection, lost, bad_files(statuses))
    if events := list(_unreported_tables(tick, tables, statuses)):
        return Gap(events)
    # A check result points at a stored materialization, so it follows one tick later.
    options, defined = tick.pipeline.options, tick.tables(collection)
    models = ModelEvents(tick.names, tick.instance, options, snapshot, collection, defined)
    current = {each.state.split for each in statuses if not each.plan.is_stale}
    sent = cursor.setdefault(f"{collection}/check_results", {})
    return Gap(events=list(models.unreported()), runs=_check_run(tick, tables, current, sent))


def _unreported_tables(
    tick: Tick, events: TableEvents, statuses: Sequence[SplitStatus]
) -> Iterator[dg.AssetMaterialization]:
    snapshot, collection = events.snapshot, events.collection
    failed = tick.splits_shown_as(collection, "FAILED")
    is_refused = tick.pipeline.lacking_features(snapshot, collection)
    still_failing = failed if is_refused else failed & tick.failing(statuses)
    # No run is ever due for a split that the source lacks, so its failure is cleared here.
    absent = failed - {each.state.split for each in statuses}
    for name, table in tick.tables(collection).items():
        key = events.key(name)
        if not (statuses or absent or events.history.latest(key)):
            continue
        for split in SPLITS:
            tags, version = events.history.tags(key, split), events.data_version(name, split)
            is_new = tags.get(DATA_VERSION_TAG) != version or split in absent
            has_no_rows = split in absent or (
                table.whole_split and split in snapshot.splits(collection, "training")
            )
            # An event of another output that shares the instance is never cleared.
            is_ours = tags.get(OUT_TAG) == out_id(snapshot) or (has_no_rows and OUT_TAG not in tags)
            if is_new and (version != NO_DATA or is_ours) and split not in still_failing:
                yield events.materialization(table, split)


def _check_run(
    tick: Tick, events: TableEvents, current: Set[str], sent: dict[str, str]
) -> list[dg.RunRequest]:
    """Request a run of the checks whose results may have changed.

    It must be a run, because outside runs Dagster accepts only one result for each partition.
    """
    job, collection = tick.names.tables_job(events.collection), events.collection
    ours = dg.RunsFilter(job_name=job, tags={_ATTEMPT_TAG: ["1", "2"]})
    last = [record.dagster_run for record in tick.instance.get_run_records(ours, limit=1)]
    is_retry = any(run.is_failure and run.tags[_ATTEMPT_TAG] == "1" for run in last)
    if is_retry:
        sent.clear()
    checks, positions = set(), []
    for name, table in tick.tables(collection).items():
        failed = {split for _, split in events.failed_blocking_checks(table)}
        for split in events.snapshot.splits(collection):
            record = events.history.latest(events.key(name), split)
            if not record:
                continue
            # The results came with this materialization, or from a run that was requested for it.
            attached = events.history.tags(events.key(name), split).get(CHECK_RESULTS_TAG, "")
            requested = sent.get(f"{name}/{split}", "").partition(f"{record.storage_id}:")[2]
            results = events.check_results_id(table, split)
            # A command's repair gives the same data version, so only the files show it.
            if split in failed & current:
                results = tick.fingerprint(collection, results)
            if results != (requested or attached):
                sent[f"{name}/{split}"] = f"{record.storage_id}:{results}"
                checks |= {each.asset_check_key for each in events.check_results(table, split)}
                positions.append(SPLITS.index(split))
    if not checks:
        return []
    splits, tags = SPLITS[min(positions) : max(positions) + 1], {_ATTEMPT_TAG: str(1 + is_retry)}
    return [tick.request(job, splits, tags, asset_selection=[], asset_check_keys=sorted(checks))]


SOURCE = Watch(_failures_and_retries, _compare_source)
FILES = Watch(_runs_and_partitions, _compare_files)
TABLES = Watch(_runs_and_models, _compare_tables)
