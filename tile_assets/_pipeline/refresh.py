"""Bringing one stage up to date: lock, plan, map over the stale shards, and publish."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tile_assets._errors import TileAssetsError
from tile_assets._pipeline.base_plan import BasePlan, Scope, plan_base
from tile_assets._pipeline.convert import ConvertTask, convert
from tile_assets._pipeline.derive import DeriveTask, derive
from tile_assets._pipeline.derived_plan import plan_derived, standing_plans
from tile_assets._pipeline.outcome import Outcome, bad_files, bad_files_error
from tile_assets._pipeline.plan import Plan
from tile_assets._pipeline.stages import BASE_TABLES, Stage, code_version
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import SPLITS, Collection
from tile_assets._store.ledger import Ledger, commit, schema_changed
from tile_assets._store.manifest import SplitRecord
from tile_assets._store.output import BASE_STAGE

Task = TypeVar("Task", ConvertTask, DeriveTask)
Result = TypeVar("Result")


def refresh(
    warehouse: Warehouse,
    collection: Collection,
    stage: Stage,
    splits: Sequence[str],
    scope: Scope | None = None,
) -> dict[str, Outcome]:
    """Rebuild what is stale in one stage. Bad files are reported in the outcomes."""
    scope, name = scope or Scope(), collection.name
    wanted = set(splits)
    if any(
        schema_changed(warehouse.output, name, table) for table in stage.tables(collection.kind)
    ):
        # Readers open a table across its splits, so all of them must change together.
        for table in stage.table_names:
            wanted.update(warehouse.output.built_splits(name, table))
    step = _refresh_base if stage is BASE_TABLES else _refresh_derived
    outcomes = step(
        warehouse, collection, stage, [split for split in SPLITS if split in wanted], scope
    )
    return {split: Outcome() for split in splits} | outcomes


def _refresh_base(
    warehouse: Warehouse, collection: Collection, stage: Stage, splits: list[str], scope: Scope
) -> dict[str, Outcome]:
    name, code = collection.name, code_version(stage, collection.kind)
    warehouse.require_source([name], splits)
    present = [split for split in warehouse.source.splits(name) if split in splits]
    writing = {(BASE_STAGE, split): False for split in present}
    with warehouse.claimed(), warehouse.output.locking(name, writing, warehouse.observer.note):
        warehouse.engine.prepare(list(warehouse.source.folders.values()), [warehouse.output.state])
        plans = {split: _plan_base(warehouse, collection, split, scope) for split in present}
        known_bad = {split: frozenset(plan.rejected) for split, plan in plans.items()}
        for split, plan in plans.items():
            if not any(plan.ledger.live_parts.values()):
                # Recorded first, so that a first build that is interrupted can resume.
                warehouse.output.save_split_record(name, split, SplitRecord(plan.sharding))
                plan.before = None

        held, blocked = _convert(warehouse, plans)
        outcomes = {}
        for split, plan in plans.items():
            before = plan.before or SplitRecord(plan.sharding)
            record = replace(before, rejected=dict(sorted(plan.rejected.items())), code=code)
            if split not in blocked:
                complete = before.complete or scope.only is None
                record = replace(record, sharding=plan.sharding, complete=complete)
            if record != plan.before:
                warehouse.output.save_split_record(name, split, record)
            bad = record.rejected if warehouse.settings.on_bad_file == "fail" else {}
            outcomes[split] = replace(
                _outcome(plan, plan),
                bad=bad,
                known_bad=known_bad[split],
                held=split in held | blocked,
            )
        return outcomes


def _convert(warehouse: Warehouse, plans: Mapping[str, BasePlan]) -> tuple[set[str], set[str]]:
    """Returns the splits that have a shard held back, and those that could not be committed."""
    held: set[str] = set()
    with _working(list(plans.values())):
        for ledger, task, result in _map(warehouse, BASE_TABLES, list(plans.values()), convert):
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
        commit({plan.ledger: plan.keys for split, plan in plans.items() if split not in blocked})
    return held, blocked


def _plan_base(warehouse: Warehouse, collection: Collection, split: str, scope: Scope) -> BasePlan:
    files = warehouse.source.files(collection.name, split)
    if not files:  # It was there a moment ago, before the wait for the lock.
        raise TileAssetsError(
            f"{warehouse.source.root} has lost its files for {collection.name} {split}, "
            "so nothing was changed. Restore the folder and build again."
        )
    return plan_base(
        warehouse.output, collection, split, files, warehouse.settings, warehouse.engine, scope
    )


def _refresh_derived(
    warehouse: Warehouse, collection: Collection, stage: Stage, splits: list[str], scope: Scope
) -> dict[str, Outcome]:
    """Earlier tables are taken as they stand, unless they are missing, damaged or outdated."""
    name, note = collection.name, warehouse.observer.note
    absent: set[str] = set()
    if str(warehouse.source.root) != warehouse.output.recall().source:
        absent = _catch_up(warehouse, collection, BASE_TABLES, splits, scope)
    while True:
        splits = [split for split in splits if split not in absent]
        locks = {
            (s.name, split): s is not stage for s in (*stage.upstream, stage) for split in splits
        }
        with warehouse.output.in_use(note=note), warehouse.output.locking(name, locks, note):
            upstream = {
                split: standing_plans(
                    warehouse.output, collection, split, stage.upstream, warehouse.settings
                )
                for split in splits
            }
            for earlier in stage.upstream:
                if behind := [split for split in splits if upstream[split][earlier.name].reasons]:
                    break
            else:
                return _derive(warehouse, collection, stage, upstream, scope)
        emptied = _catch_up(warehouse, collection, earlier, behind, scope)
        if earlier is BASE_TABLES:
            absent = emptied


def _catch_up(
    warehouse: Warehouse, collection: Collection, stage: Stage, splits: list[str], scope: Scope
) -> set[str]:
    """Refresh an earlier stage, and return the splits that turn out to have nothing."""
    outcomes = refresh(warehouse, collection, stage, splits, Scope(settled_by=scope.settled_by))
    if bad := bad_files(outcomes):
        raise bad_files_error(collection.name, bad)
    if any(outcome.held for outcome in outcomes.values()):
        raise TileAssetsError(
            f"The base tables of {collection.name} need rebuilding from files that are still "
            "being copied. Build again once the copy is done."
        )
    return {split for split in splits if not outcomes[split].records}


def _derive(
    warehouse: Warehouse,
    collection: Collection,
    stage: Stage,
    upstream: Mapping[str, dict[str, Plan[Any]]],
    scope: Scope,
) -> dict[str, Outcome]:
    warehouse.output.remember(warehouse.chosen)
    warehouse.engine.prepare([], [warehouse.output.state])
    plans = [
        plan_derived(stage, collection.kind, earlier, warehouse.settings, scope.force)
        for earlier in upstream.values()
    ]
    with _working(plans):
        for ledger, task, record in _map(warehouse, stage, plans, derive):
            ledger.publish(task.shard, record)
        commit({plan.ledger: plan.keys for plan in plans})
    return {
        plan.ledger.split: _outcome(plan, upstream[plan.ledger.split][BASE_STAGE]) for plan in plans
    }


@contextmanager
def _working(plans: Sequence[Plan[Any]]) -> Iterator[None]:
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
    warehouse: Warehouse,
    stage: Stage,
    plans: Sequence[Plan[Task]],
    function: Callable[[Task], Result],
) -> Iterator[tuple[Ledger, Task, Result]]:
    """All the splits go in one map, so that no core waits at the end of each."""
    ledgers: dict[Path, Ledger] = {plan.ledger.scratch: plan.ledger for plan in plans}
    tasks = [task for plan in plans for task in plan.tasks]
    if tasks:
        label = f"{plans[0].ledger.collection} {stage.name}"
        warehouse.observer.progress(label, 0, len(tasks))
        results = warehouse.engine.map(function, tasks, lambda task: task.memory)
        for done, (task, result) in enumerate(results, 1):
            yield ledgers[task.scratch], task, result
            warehouse.observer.progress(label, done, len(tasks))


def _outcome(plan: Plan[Any], base: Plan[Any]) -> Outcome:
    files = sum(len(record.files) for record in base.ledger.records.values())
    return Outcome(plan.ledger.records, files, len(plan.stale), dict(plan.reasons))
