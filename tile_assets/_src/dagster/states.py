"""Telling an instance what the output holds, where no run on that instance has."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dagster as dg

from tile_assets._src.build.file_states import file_states, source_files
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.status import SplitStatus, bad_files
from tile_assets._src.dagster.automation import Tick
from tile_assets._src.dagster.events import DATA_VERSION_TAG, NO_DATA, History, out_id, version_tags
from tile_assets._src.dagster.file_assets import FILE_ASSETS, file_event
from tile_assets._src.dagster.liveness import OUT_TAG
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.table_events import CHECK_RESULTS_TAG, TableEvents
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.storage.files import digest

_FILES_A_TICK = 300
_BAD_FILE_RUNS = 20
"""For a collection. Each starts a process, and a wrong folder may have thousands."""
_ATTEMPT_TAG = "tile_assets/check_attempt"


def file_partition_states(tick: Tick, cursor: dict[str, Any]) -> dg.SensorResult:
    """Marks each converted file's partition, between builds. A bad file's gets a run that fails."""
    names, events, runs = tick.names, list[Any](), []
    known = {c: tick.instance.get_dynamic_partitions(names.files(c)) for c in tick.collections}
    # A run of the file assets, or a new partition, changes what the instance shows.
    for collection, seen in tick.changes(cursor, tick.last_run(), [*map(len, known.values())]):
        current, bad = file_states(tick.pipeline, collection, tick.scope)
        due = []
        for asset in FILE_ASSETS:
            key = names.key(collection, asset)
            shown = tick.shown(key, known[collection], names.file_partitions(collection))
            # The public way takes a query for each partition.
            tags = tick.instance.event_log_storage.get_latest_tags_by_partition(
                key, dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION_TAG]
            )
            due += [
                (name, asset)
                for name, status in shown.items()
                if name in current
                and (
                    status != "MATERIALIZED"
                    or tags.get(name, {}).get(DATA_VERSION_TAG) != current[name].hash
                )
            ]
        if not due:  # Only once the instance is seen to hold the events.
            cursor[collection] = seen
        due.sort(key=lambda each: each[0])
        events += [
            file_event(names, tick.latest, collection, asset, name, current[name])
            for name, asset in due[: 2 * _FILES_A_TICK - len(events)]
        ]
        chosen = [name for name in bad if name in shown][:_BAD_FILE_RUNS]
        if "IN_PROGRESS" not in map(shown.get, chosen):
            files = source_files(tick.pipeline, collection) if chosen else {}
            for name in [n for n in chosen if shown[n] != "FAILED" and n in files][:2]:
                once = digest(out_id(tick.latest), collection, name, files[name].signature)
                runs.append(tick.request(names.files(collection), [name], {}, run_key=once))
    return dg.SensorResult(runs, asset_events=events)


def table_states(tick: Tick, cursor: dict[str, Any]) -> dg.SensorResult:
    """Shows the tables that commands or other instances have built, and then checks them."""
    events, runs = list[Any](), []
    for collection, seen in tick.changes(cursor, tick.last_run()):
        found, snapshot = tick.statuses(collection), tick.latest.readable(collection)
        history = History(tick.instance)
        tables = TableEvents(tick.names, history, snapshot, collection, bad_files(found))
        if news := list(_materializations(tick, tables, found)):
            events += news
        else:  # A verdict points at a materialization, so it follows one tick behind.
            cursor[collection] = seen
            runs += _check_run(tick, tables, cursor.setdefault(f"{collection}/verdicts", {}))
    if not events:
        events += idle_upstreams(tick.instance, tick.names, tick.pipeline, tick.defined)
    return dg.SensorResult(runs, asset_events=events)


def _materializations(
    tick: Tick, events: TableEvents, found: Sequence[SplitStatus]
) -> Iterator[dg.AssetMaterialization]:
    snapshot, collection = events.snapshot, events.collection
    failed = tick.splits_shown_as(collection, "FAILED")
    # No run is ever due for a split that the source lacks, so its failure is cleared here.
    absent, failing = failed - {each.state.split for each in found}, failed & tick.failing(found)
    for name, table in tick.tables(collection).items():
        key = events.key(name)
        for split in SPLITS if found or absent or events.history.latest(key) else ():
            tags, version = events.history.tags(key, split), events.data_version(name, split)
            has_no_rows = split in absent or (
                table.whole_split and split in snapshot.splits(collection, "training")
            )
            # What another output has shown there is not ours to clear.
            is_ours = tags.get(OUT_TAG) == out_id(snapshot) or (has_no_rows and OUT_TAG not in tags)
            is_news = tags.get(DATA_VERSION_TAG) != version or split in absent
            if is_news and (version != NO_DATA or is_ours) and split not in failing:
                yield events.materialization(table, split)


def _check_run(tick: Tick, events: TableEvents, sent: dict[str, str]) -> list[dg.RunRequest]:
    """A run, since Dagster takes only one verdict for a partition outside runs, ever."""
    job, collection = tick.names.tables_job(events.collection), events.collection
    ours = dg.RunsFilter(job_name=job, tags={_ATTEMPT_TAG: ["1", "2"]})
    last = [record.dagster_run for record in tick.instance.get_run_records(ours, limit=1)]
    if is_retry := any(run.is_failure and run.tags[_ATTEMPT_TAG] == "1" for run in last):
        sent.clear()
    keys, places = set(), []
    for name, table in tick.tables(collection).items():
        for split in events.snapshot.splits(collection):
            if record := events.history.latest(events.key(name), split):
                # What came for this materialization: with it, or from a run that we asked for.
                then = sent.get(f"{name}/{split}", "").partition(f"{record.storage_id}:")[2]
                then = then or events.history.tags(events.key(name), split).get(
                    CHECK_RESULTS_TAG, ""
                )
                if (now := events.check_results_id(table, split)) != then:
                    sent[f"{name}/{split}"] = f"{record.storage_id}:{now}"
                    keys |= {each.asset_check_key for each in events.check_results(table, split)}
                    places.append(SPLITS.index(split))
    if not keys:
        return []
    splits, tags = SPLITS[min(places) : max(places) + 1], {_ATTEMPT_TAG: str(1 + is_retry)}
    return [tick.request(job, splits, tags, asset_selection=[], asset_check_keys=sorted(keys))]


def idle_upstreams(
    instance: dg.DagsterInstance, names: Names, pipeline: Pipeline, collections: Iterable[str]
) -> Iterator[dg.AssetMaterialization]:
    """Dagster warns that a run may fail if an asset before it has no event at all.

    Where nothing needs that asset to run, an event of no partition says so.
    """
    latest, notes = pipeline.store.latest(), {}
    present = pipeline.collections(latest)
    for name in collections:
        notes[names.key(name, "converted_npz")] = "No file yet. A split converts its own files."
        for table in () if name in present else pipeline.tables(latest, name).values():
            if table.joined or table.has_labels or table.name == "config":
                notes[names.key(name, table.name)] = f"The source has no files for {name}."
    for record in instance.get_asset_records(list(notes)):
        if record.asset_entry.last_materialization:
            del notes[record.asset_entry.asset_key]
    for key, note in notes.items():
        metadata: dict[str, Any] = {"note": note, "dagster/row_count": 0}
        yield dg.AssetMaterialization(key, note, metadata, tags=version_tags(latest, NO_DATA))
