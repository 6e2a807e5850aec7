"""One source and one output, and the refresh that brings the second in line with the first."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from tile_assets._engines.local import Engine, LocalEngine
from tile_assets._errors import TileAssetsError
from tile_assets._pipeline.base_plan import BasePlan, Scope, plan_base
from tile_assets._pipeline.convert import ConvertTask, convert
from tile_assets._pipeline.derive import DeriveTask, derive
from tile_assets._pipeline.derived_plan import plan_derived, standing_plans
from tile_assets._pipeline.outcome import Observer, Outcome, Silent, bad_files, bad_files_error
from tile_assets._pipeline.plan import Plan
from tile_assets._pipeline.stages import BASE_TABLES, STAGES, Stage, code_version
from tile_assets._schema.collections import COLLECTIONS, SPLITS, TILE, Collection
from tile_assets._schema.settings import Settings
from tile_assets._schema.tables import tables_of
from tile_assets._sources.discovery import Source, absolute
from tile_assets._store.ledger import Ledger, commit, remove_split, schema_changed
from tile_assets._store.manifest import SplitRecord
from tile_assets._store.output import BASE_STAGE, Output

Task = TypeVar("Task", ConvertTask, DeriveTask)
Result = TypeVar("Result")
Location = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Warehouse:
    output: Output
    source: Source
    settings: Settings
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """The settings that were given now, rather than remembered."""
    engine: Engine = field(default_factory=LocalEngine)
    observer: Observer = field(default_factory=Silent)

    @classmethod
    def open(
        cls,
        source: Location = None,
        out: Location = None,
        *,
        source_collection: str | None = None,
        **settings: Any,
    ) -> Self:
        """What is None comes from the environment, then the output's memory, then the default."""
        output = Output.at(out)
        memory = output.recall()
        root = absolute(
            source or os.environ.get("TILE_ASSETS_SOURCE") or memory.source or "data/sample"
        )
        remembered = memory.source_collection if str(root) == memory.source else None
        found = Source(root, remembered or source_collection or TILE.name)
        chosen = {name: value for name, value in settings.items() if value is not None}
        return cls(output, found, replace(memory.settings, **chosen), chosen)

    @property
    def replaces_everything(self) -> bool:
        """Whether the tables and the source hold rows that must never mix."""
        changed = self.output.recall().synthetic_id != self.source.synthetic_id
        return changed and bool(self.output.built_collections())

    def gone(self, collections: Sequence[str], splits: Sequence[str]) -> list[tuple[str, str]]:
        """The built splits that the source no longer has."""
        return [
            (collection, split)
            for collection in collections
            for split in set(self.output.known_splits(collection))
            - set(self.source.splits(collection))
            if split in splits and not self.replaces_everything
        ]

    def require_source(self, collections: Sequence[str], splits: Sequence[str]) -> None:
        self.source.require_files()
        if self.replaces_everything and not self.output.is_synthetic:
            raise TileAssetsError(
                f"{self.source.root} is a synthetic sample, but {self.output.root} holds tables "
                "of other data, and the two never mix. Use another --out, or pass --prune to "
                "remove those tables."
            )
        if gone := sorted(self.gone(collections, splits)):
            raise TileAssetsError(
                f"{', '.join(map(' '.join, gone))} was built, but {self.source.root} now has no "
                "files for it, so nothing was changed. Restore the folder, choose the rest with "
                "--collection and --split, or pass --prune to remove those tables."
            )

    def prune(self, collections: Sequence[str], splits: Sequence[str]) -> None:
        self.source.require_files()
        self._replace_everything()
        for collection, split in sorted(self.gone(collections, splits)):
            everything = {(stage, split): False for stage in STAGES}
            with (
                self.output.in_use(),
                self.output.locking(collection, everything, self.observer.note),
            ):
                self._remove(collection, split)
            self.observer.note(f"Removed {collection} {split}, which the source no longer has.")

    def remember(self) -> None:
        self.output.remember(
            self.chosen, source=str(self.source.root), source_collection=self.source.unnamed
        )

    def refresh(
        self,
        collection: Collection,
        stage: Stage,
        splits: Sequence[str],
        scope: Scope | None = None,
    ) -> dict[str, Outcome]:
        """Rebuild what is stale in one stage. Bad files are reported in the outcomes."""
        scope, name = scope or Scope(), collection.name
        wanted = set(splits)
        if any(schema_changed(self.output, name, table) for table in stage.tables(collection.kind)):
            # Readers open a table across its splits, so all of them must change together.
            for table in stage.table_names:
                wanted.update(self.output.built_splits(name, table))
        refresh = self._refresh_base if stage is BASE_TABLES else self._refresh_derived
        outcomes = refresh(collection, stage, [split for split in SPLITS if split in wanted], scope)
        return {split: Outcome() for split in splits} | outcomes

    def _refresh_base(
        self, collection: Collection, stage: Stage, splits: list[str], scope: Scope
    ) -> dict[str, Outcome]:
        name, code = collection.name, code_version(stage, collection.kind)
        self.require_source([name], splits)
        present = [split for split in self.source.splits(name) if split in splits]
        writing = {(BASE_STAGE, split): False for split in present}
        with self._claimed(), self.output.locking(name, writing, self.observer.note):
            self.engine.prepare(list(self.source.folders.values()), [self.output.state])
            plans = {split: self._plan_base(collection, split, scope) for split in present}
            known_bad = {split: frozenset(plan.rejected) for split, plan in plans.items()}
            for split, plan in plans.items():
                if not any(plan.ledger.live_parts.values()):
                    # Recorded first, so that a first build that is interrupted can resume.
                    self.output.save_split_record(name, split, SplitRecord(plan.sharding))
                    plan.before = None

            held: set[str] = set()
            with self._working(list(plans.values())):
                for ledger, task, result in self._map(stage, list(plans.values()), convert):
                    plan = plans[ledger.split]
                    for file in task.read:
                        plan.rejected.pop(file.file_id, None)
                    plan.rejected |= result.rejected
                    if result.record:
                        ledger.publish(task.shard, result.record)
                    elif result.held:
                        held.add(ledger.split)
                    else:
                        del plan.keys[task.shard]
                # A staged folder that lacks a shard must not go live.
                blocked = {split for split in held if plans[split].ledger.staged}
                if any(plans[split].ledger.reshaped for split in blocked):
                    blocked = set(plans)
                commit(
                    {
                        plan.ledger: plan.keys
                        for split, plan in plans.items()
                        if split not in blocked
                    }
                )

            outcomes = {}
            for split, plan in plans.items():
                before = plan.before or SplitRecord(plan.sharding)
                record = replace(before, rejected=dict(sorted(plan.rejected.items())), code=code)
                if split not in blocked:
                    complete = before.complete or scope.only is None
                    record = replace(record, sharding=plan.sharding, complete=complete)
                if record != plan.before:
                    self.output.save_split_record(name, split, record)
                bad = record.rejected if self.settings.on_bad_file == "fail" else {}
                outcomes[split] = replace(
                    _outcome(plan, plan),
                    bad=bad,
                    known_bad=known_bad[split],
                    held=split in held | blocked,
                )
            return outcomes

    def _plan_base(self, collection: Collection, split: str, scope: Scope) -> BasePlan:
        files = self.source.files(collection.name, split)
        if not files:  # It was there a moment ago, before the wait for the lock.
            raise TileAssetsError(
                f"{self.source.root} has lost its files for {collection.name} {split}, "
                "so nothing was changed. Restore the folder and build again."
            )
        return plan_base(self.output, collection, split, files, self.settings, self.engine, scope)

    def _refresh_derived(
        self, collection: Collection, stage: Stage, splits: list[str], scope: Scope
    ) -> dict[str, Outcome]:
        """Earlier tables are taken as they stand, unless they are missing, damaged or outdated."""
        name, note = collection.name, self.observer.note
        absent: set[str] = set()
        if str(self.source.root) != self.output.recall().source:
            absent = self._catch_up(collection, BASE_TABLES, splits, scope)
        while True:
            splits = [split for split in splits if split not in absent]
            locks = {
                (s.name, split): s is not stage
                for s in (*stage.upstream, stage)
                for split in splits
            }
            with self.output.in_use(note=note), self.output.locking(name, locks, note):
                upstream = {
                    split: standing_plans(
                        self.output, collection, split, stage.upstream, self.settings
                    )
                    for split in splits
                }
                for earlier in stage.upstream:
                    if behind := [
                        split for split in splits if upstream[split][earlier.name].reasons
                    ]:
                        break
                else:
                    return self._derive(collection, stage, upstream, scope)
            emptied = self._catch_up(collection, earlier, behind, scope)
            if earlier is BASE_TABLES:
                absent = emptied

    def _catch_up(
        self, collection: Collection, stage: Stage, splits: list[str], scope: Scope
    ) -> set[str]:
        """Refresh an earlier stage, and return the splits that turn out to have nothing."""
        outcomes = self.refresh(collection, stage, splits, Scope(settled_by=scope.settled_by))
        if bad := bad_files(outcomes):
            raise bad_files_error(collection.name, bad)
        if any(outcome.held for outcome in outcomes.values()):
            raise TileAssetsError(
                f"The base tables of {collection.name} need rebuilding from files that are still "
                "being copied. Build again once the copy is done."
            )
        return {split for split in splits if not outcomes[split].records}

    def _derive(
        self,
        collection: Collection,
        stage: Stage,
        upstream: Mapping[str, dict[str, Plan[Any]]],
        scope: Scope,
    ) -> dict[str, Outcome]:
        self.output.remember(self.chosen)
        self.engine.prepare([], [self.output.state])
        plans = [
            plan_derived(stage, collection.kind, earlier, self.settings, scope.force)
            for earlier in upstream.values()
        ]
        with self._working(plans):
            for ledger, task, record in self._map(stage, plans, derive):
                ledger.publish(task.shard, record)
            commit({plan.ledger: plan.keys for plan in plans})
        return {
            plan.ledger.split: _outcome(plan, upstream[plan.ledger.split][BASE_STAGE])
            for plan in plans
        }

    @contextmanager
    def _working(self, plans: Sequence[Plan[Any]]) -> Iterator[None]:
        try:
            for plan in plans:
                plan.ledger.begin()
                for shard, donor in plan.adopted.items():
                    plan.ledger.adopt(shard, donor)
            yield
        finally:
            for plan in plans:
                plan.ledger.clear_scratch()

    def _map(
        self, stage: Stage, plans: Sequence[Plan[Task]], function: Callable[[Task], Result]
    ) -> Iterator[tuple[Ledger, Task, Result]]:
        """All the splits go in one map, so that no core waits at the end of each."""
        ledgers: dict[Path, Ledger] = {plan.ledger.scratch: plan.ledger for plan in plans}
        tasks = [task for plan in plans for task in plan.tasks]
        if tasks:
            label = f"{plans[0].ledger.collection} {stage.name}"
            self.observer.progress(label, 0, len(tasks))
            results = self.engine.map(function, tasks, lambda task: task.memory)
            for done, (task, result) in enumerate(results, 1):
                yield ledgers[task.scratch], task, result
                self.observer.progress(label, done, len(tasks))

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        """Hold the output as one that belongs with this source."""
        while True:
            with self.output.in_use(note=self.observer.note):
                if self.output.recall().synthetic_id == self.source.synthetic_id:
                    self.remember()
                    yield
                    return
            self.require_source([], [])
            self._replace_everything()

    def _replace_everything(self) -> None:
        if self.output.recall().synthetic_id == self.source.synthetic_id:
            return
        with self.output.in_use(alone=True, note=self.observer.note):
            if self.output.recall().synthetic_id == self.source.synthetic_id:
                return  # Another build got here first.
            if self.output.built_collections():
                what = "a synthetic sample" if self.output.is_synthetic else "other data"
                self.observer.note(f"Replacing the tables that were built from {what}.")
            for collection in COLLECTIONS:
                for split in SPLITS:
                    self._remove(collection, split)
            shutil.rmtree(self.output.models, ignore_errors=True)
            self.output.remember(synthetic_id=self.source.synthetic_id)

    def _remove(self, collection: str, split: str) -> None:
        remove_split(self.output, collection, split, list(tables_of(COLLECTIONS[collection].kind)))


def _outcome(plan: Plan[Any], base: Plan[Any]) -> Outcome:
    files = sum(len(record.files) for record in base.ledger.records.values())
    return Outcome(plan.ledger.records, files, len(plan.stale), dict(plan.reasons))
