"""What sensors and schedules share: their settings, a view of the state, and run requests."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import dagster as dg

from tile_assets._src.build.file_states import source_files
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.status import SplitStatus, split_statuses
from tile_assets._src.dagster.liveness import Liveness, queued_runs, started_runs
from tile_assets._src.dagster.naming import SPLIT_PARTITIONS, Names
from tile_assets._src.dagster.steps import MARK_TAG, SETTLE_TAG, output_mark, range_tags
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.snapshots.cache import cache_name
from tile_assets._src.snapshots.lease import collections_being_built
from tile_assets._src.tables.file import LOST_SPLIT
from tile_assets._src.tables.table import Table, Tables
from tile_assets._src.utils.hashing import digest

_HASH_LIMIT = 300 * 10**6

Job = Any
"""What `define_asset_job` returns, which Dagster gives no public name."""


def _setting(default: object, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class Automation:
    sensors: bool = _setting(True, "Whether to follow the source, and keep the UI up to date.")
    schedules: bool = _setting(True, "Whether to backfill on a schedule.")
    cron: str = _setting("0 2 * * *", "When the schedules run.")
    timezone: str = _setting("UTC", "Their time zone.")
    settle_seconds: float = _setting(10, "How long a file must be unchanged before it is read.")


class Look:
    """The source and the output at one moment. Its pipeline keeps the listings that it makes."""

    def __init__(self, pipeline: Pipeline) -> None:
        pipeline.require_safe_build()
        self.pipeline, self.latest = pipeline, pipeline.store.latest()
        self.being_built = collections_being_built(pipeline.store.storage)

    @cached_property
    def model_files(self) -> list[str]:
        return sorted(each.signature for each in self.latest.storage.list("models").values())


@dataclass
class Tick:
    """The state of the source, the output and the instance, for one evaluation."""

    context: dg.SensorEvaluationContext | dg.ScheduleEvaluationContext
    names: Names
    automation: Automation
    defined: Mapping[str, Tables]
    """The tables that have assets. The output may have gained more since they were defined."""
    look: Look

    def __post_init__(self) -> None:
        self.instance = self.context.instance
        self.pipeline, self.latest = self.look.pipeline, self.look.latest
        options = self.pipeline.options
        self.collections = [c for c in self.defined if c in (options.collections or self.defined)]
        settled_by = time.time() - self.automation.settle_seconds
        self.scope = Scope(settled_by=settled_by, hash_limit=_HASH_LIMIT)

    @cached_property
    def runs(self) -> list[dg.DagsterRun]:
        """The runs that are at work on our assets, and some of those that wait to be."""
        names = self.names
        jobs = [job for c in self.defined for job in (names.tables_job(c), names.files(c))]
        keys = [key for collection in self.defined for key in self._keys(collection)]
        return [*(run for run, _ in self._started), *queued_runs(self.instance, jobs, keys)]

    @cached_property
    def _started(self) -> list[tuple[dg.DagsterRun, Liveness]]:
        models = [each.name for each in self.pipeline.options.models]
        return started_runs(self.instance, self.names.steps(self.defined, models))

    def _keys(self, collection: str) -> set[dg.AssetKey]:
        assets = ("converted_npz", *self.defined[collection])
        return {self.names.key(collection, name) for name in assets}

    def notes(self) -> list[str]:
        """Describe the problems that no run can solve."""
        lost = [
            f"{collection} {split} {LOST_SPLIT}"
            for collection in self.collections
            for split in self.pipeline.lost_splits(self.latest, collection)
        ]
        return lost + [
            f"Run {run.run_id} is silent, and it is unknown whether it is waiting or dead. If its "
            "process is gone, terminate it in the UI."
            for run, liveness in self._started
            if liveness is Liveness.UNKNOWN
        ]

    def tables(self, collection: str) -> dict[str, Table]:
        found = self.pipeline.tables(self.latest, collection)
        return {name: table for name, table in found.items() if name in self.defined[collection]}

    def failing(self, found: Sequence[SplitStatus]) -> set[str]:
        """Return the splits that a bad file would fail again."""
        fails = self.pipeline.settings.on_bad_file == "fail"
        return {each.state.split for each in found if each.plan.bad and fails}

    def _touches(self, run: dg.DagsterRun, collection: str) -> bool:
        names, checks = self.names, run.asset_check_selection or ()
        keys = {*(run.asset_selection or ()), *(check.asset_key for check in checks)}
        return bool(keys & self._keys(collection)) or run.job_name in (
            names.tables_job(collection),
            names.files(collection),
        )

    def is_busy(self, collection: str) -> bool:
        """Whether a command or a run is working on a collection."""
        if collection in self.look.being_built:
            return True
        # The run that only marks a bad file writes nothing, so it is no reason to wait.
        files_job = self.names.files(collection)
        writing = [r for r in self.runs if not (r.job_name == files_job and SETTLE_TAG in r.tags)]
        return any(self._touches(run, collection) for run in writing)

    def fingerprint(self, collection: str, extra: object) -> str:
        """Return a digest that costs one listing, and changes whenever a plan could."""
        pipeline, latest, storage = self.pipeline, self.latest, self.latest.storage
        sources = [
            (key, file.signature if self.scope.is_settled(file) else None)
            for key, file in source_files(pipeline, collection).items()
        ]
        outputs = [
            each.signature for each in storage.listed(latest.root / collection).files().values()
        ]
        for split in SPLITS:
            with suppress(FileNotFoundError):
                cache = storage.listed(storage.path(cache_name(collection, split)))
                outputs.append(cache.status().signature)
        versions = {
            name: each.version for name, each in pipeline.tables(latest, collection).items()
        }
        settings = str(latest.root), str(pipeline.settings)
        return digest(
            sources, sorted(outputs), latest.manifests.get(collection), versions, settings, extra
        )

    def last_run(self, *statuses: dg.DagsterRunStatus) -> list[object]:
        return last_run(self.instance, *statuses)

    def statuses(self, collection: str) -> list[SplitStatus]:
        splits = self.pipeline.options.splits or SPLITS
        return list(split_statuses(self.pipeline, self.latest, [collection], splits, self.scope))

    def shown(
        self, key: dg.AssetKey, keys: Sequence[str], partitions: dg.PartitionsDefinition[str]
    ) -> dict[str, str]:
        """Return each partition's status: MISSING, MATERIALIZED, FAILED or IN_PROGRESS."""
        found = self.instance.get_status_by_partition(key, keys, partitions) or {}
        return {key: status.name if (status := found.get(key)) else "MISSING" for key in keys}

    def splits_shown_as(self, collection: str, *statuses: str) -> set[str]:
        """Return the splits in which some table has one of these statuses."""
        return {
            split
            for table in self.tables(collection)
            for split, status in self.shown(
                self.names.key(collection, table), SPLITS, SPLIT_PARTITIONS
            ).items()
            if status in statuses
        }

    @cached_property
    def _mark(self) -> str:
        return output_mark(self.pipeline.store.storage, str(self.pipeline.store.root))

    def request(
        self, job: str, keys: Sequence[str], tags: Mapping[str, str], **more: Any
    ) -> dg.RunRequest:
        """Make a run request. It names the source and output, since another machine may run it."""
        places = {"source": str(self.pipeline.source.root), "out": str(self.pipeline.store.root)}
        own = {SETTLE_TAG: str(self.automation.settle_seconds), MARK_TAG: self._mark}
        return dg.RunRequest(
            run_config={"resources": {self.names.warehouse: {"config": places}}},
            tags={**tags, **range_tags(keys), **own},
            job_name=job,
            **more,
        )

    def requests(
        self, collection: str, due: Sequence[str], found: Sequence[SplitStatus]
    ) -> Iterator[dg.RunRequest]:
        # A split that may fail gets its own run, so that it does not block the others.
        troubled = {each.state.split for each in found if each.plan.bad or not each.in_source}
        sound = [s for s in self.pipeline.options.splits or SPLITS if s not in troubled]
        together = _ranges([split for split in due if split in sound], sound)
        for splits in (*together, *([split] for split in due if split in troubled)):
            yield self.request(self.names.tables_job(collection), splits, {})


def last_run(instance: dg.DagsterInstance, *statuses: dg.DagsterRunStatus) -> list[object]:
    """Return a value that changes when the newest run with one of these statuses does, or ends."""
    records = instance.get_run_records(dg.RunsFilter(statuses=[*statuses] or None), limit=1)
    return [(record.dagster_run.run_id, record.end_time) for record in records]


def _ranges(wanted: Sequence[str], harmless: Sequence[str]) -> list[Sequence[str]]:
    """Return the fewest ranges that cover the wanted splits, and otherwise only harmless ones."""
    if {"train", "test"} <= set(wanted) and "valid" not in (*wanted, *harmless):
        return [["train"], ["test"]]
    places = [SPLITS.index(split) for split in wanted]
    return [SPLITS[min(places) : max(places) + 1]] if places else []
