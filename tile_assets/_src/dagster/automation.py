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
from tile_assets._src.dagster.liveness import active_runs
from tile_assets._src.dagster.naming import SPLIT_PARTITIONS, Names
from tile_assets._src.dagster.steps import SETTLE_TAG, project_of, range_tags
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.snapshots.cache import cache_name
from tile_assets._src.snapshots.lease import collections_being_built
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


@dataclass
class Tick:
    """The state of the source, the output and the instance, for one evaluation."""

    context: dg.SensorEvaluationContext | dg.ScheduleEvaluationContext
    names: Names
    automation: Automation
    defined: Mapping[str, Tables]
    """The tables that have assets. The output may have gained more since they were defined."""
    pipeline: Pipeline = field(init=False)

    def __post_init__(self) -> None:
        self.instance = self.context.instance
        project = project_of(self.context, self.names)
        models = [each.name for each in project.project.models]
        self.runs = active_runs(self.instance, self.names.steps(self.defined, models))
        # Sensors look every few seconds, which is too often to run users' features.
        is_schedule = isinstance(self.context, dg.ScheduleEvaluationContext)
        self.pipeline = project.open(runs_samples=is_schedule)
        self.latest, options = self.pipeline.store.latest(), self.pipeline.options
        self.pipeline.require_safe_build(self.latest.collections)
        self.collections = [c for c in self.defined if c in (options.collections or self.defined)]
        settled_by = time.time() - self.automation.settle_seconds
        self.scope = Scope(settled_by=settled_by, hash_limit=_HASH_LIMIT)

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
        ours = {
            names.key(collection, name) for name in ("converted_npz", *self.defined[collection])
        }
        return bool(keys & ours) or run.job_name in (
            names.tables_job(collection),
            names.files(collection),
        )

    def is_busy(self, collection: str) -> bool:
        """Whether a command or a run is working on a collection."""
        if collection in self._being_built:
            return True
        # The run that only marks a bad file writes nothing, so it is no reason to wait.
        files_job = self.names.files(collection)
        writing = [r for r in self.runs if not (r.job_name == files_job and SETTLE_TAG in r.tags)]
        return any(self._touches(run, collection) for run in writing)

    @cached_property
    def _being_built(self) -> set[str]:
        return collections_being_built(self.pipeline.store.storage)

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
        records = self.instance.get_run_records(
            dg.RunsFilter(statuses=[*statuses] or None), limit=1
        )
        return [(record.dagster_run.run_id, record.end_time) for record in records]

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

    def request(
        self, job: str, keys: Sequence[str], tags: Mapping[str, str], **more: Any
    ) -> dg.RunRequest:
        """Make a run request. It names the source and output, since another machine may run it."""
        places = {"source": str(self.pipeline.source.root), "out": str(self.pipeline.store.root)}
        return dg.RunRequest(
            run_config={"resources": {self.names.warehouse: {"config": places}}},
            tags={**tags, **range_tags(keys), SETTLE_TAG: str(self.automation.settle_seconds)},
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


def _ranges(wanted: Sequence[str], harmless: Sequence[str]) -> list[Sequence[str]]:
    """Return the fewest ranges that cover the wanted splits, and otherwise only harmless ones."""
    if {"train", "test"} <= set(wanted) and "valid" not in (*wanted, *harmless):
        return [["train"], ["test"]]
    places = [SPLITS.index(split) for split in wanted]
    return [SPLITS[min(places) : max(places) + 1]] if places else []
