"""Comparing a derived table with the tables that it is made from."""

from collections.abc import Mapping, Sequence
from typing import Any

from tile_assets._pipeline.derive import DeriveTask
from tile_assets._pipeline.plan import FORCED, NEW_CODE, NOT_BUILT, Plan
from tile_assets._pipeline.stages import BASE_TABLES, COLUMN_STATS, Stage, code_version
from tile_assets._schema.collections import Collection, Kind
from tile_assets._schema.settings import Settings
from tile_assets._sources.fingerprint import digest
from tile_assets._store.ledger import Ledger
from tile_assets._store.manifest import ShardRecord
from tile_assets._store.output import BASE_STAGE, Output, stage_of
from tile_assets._store.sharding import Sharding

_SINGLE = Sharding(())
_ONLY_SHARD = _SINGLE.shard_of("")


def standing_plans(
    output: Output, collection: Collection, split: str, stages: Sequence[Stage], settings: Settings
) -> dict[str, Plan[Any]]:
    """Whether the stages, from the base on, are sound as they stand, whatever the source has."""
    kind, record = collection.kind, output.split_record(collection.name, split)
    sharding = record.sharding if record else _SINGLE
    ledger = Ledger(output, collection.name, split, BASE_TABLES.tables(kind), sharding.id)
    base: Plan[Any] = Plan(ledger, {shard: record.key for shard, record in ledger.records.items()})
    code = code_version(BASE_TABLES, kind)
    for shard in base.keys:
        if base.needs_writing(shard, code) or ledger.records[shard].code != code:
            base.because(NEW_CODE)
    if not (record and record.complete):
        base.because(NOT_BUILT)
    base.note_leftovers()
    return follow_on(base, kind, stages[1:], settings)


def follow_on(
    base: Plan[Any], kind: Kind, stages: Sequence[Stage], settings: Settings, force: bool = False
) -> dict[str, Plan[Any]]:
    """The plans that follow from a plan for the base tables."""
    plans = {BASE_STAGE: base}
    for stage in stages:
        plans[stage.name] = plan_derived(stage, kind, plans, settings, force)
    return plans


def plan_derived(
    stage: Stage, kind: Kind, upstream: Mapping[str, Plan[Any]], settings: Settings, force: bool
) -> Plan[DeriveTask]:
    """`upstream` holds the plans of the stages before it. Tasks need those to have no work left."""
    base, code = upstream[BASE_STAGE].ledger, code_version(stage, kind)
    sharding = _SINGLE.id if stage is COLUMN_STATS else base.sharding
    ledger = Ledger(base.output, base.collection, base.split, stage.tables(kind), sharding)
    plan: Plan[DeriveTask] = Plan(ledger)
    chosen = {name: getattr(settings, name) for name in stage.settings}
    parents = [upstream[name] for name in dict.fromkeys(map(stage_of, stage.reads))]
    ready = not any(upstream[parent.name].reasons for parent in stage.upstream)

    if stage is not COLUMN_STATS:
        inputs = {shard: [parent.keys[shard] for parent in parents] for shard in parents[0].keys}
    elif base.split == "train" and parents[0].keys:
        inputs = {_ONLY_SHARD: list(parents[0].keys.values())}
    else:
        inputs = {}
    for shard, keys in inputs.items():
        key = plan.keys[shard] = None if None in keys else digest(stage.name, code, chosen, keys)
        if force:
            plan.because(FORCED)
        elif not plan.needs_writing(shard, code):
            continue
        elif (old := ledger.records.get(shard)) and old.key != key and old.code == code:
            changed = [name for name in chosen if old.settings.get(name) != chosen[name]]
            for name in changed:
                plan.because(f"{name} changed from {old.settings.get(name)} to {chosen[name]}")
            if not changed:
                plan.because("the tables it is made from changed")
        plan.stale.add(shard)
        if ready and key:
            record = ShardRecord(key, code, chosen, made_from=upstream[BASE_STAGE].keys.get(shard))
            plan.tasks.append(_task(stage, kind, upstream, ledger, shard, record, settings))
    plan.note_leftovers()
    return plan


def _task(
    stage: Stage,
    kind: Kind,
    upstream: Mapping[str, Plan[Any]],
    ledger: Ledger,
    shard: str,
    record: ShardRecord,
    settings: Settings,
) -> DeriveTask:
    common = shard, kind, ledger.split, stage.name, record, settings, ledger.scratch
    if stage is COLUMN_STATS:
        training = upstream["training"]
        return DeriveTask(
            *common, moments=[training.ledger.records[s].moments for s in training.keys]
        )
    parts = {}
    for table in stage.reads:
        parent = upstream[stage_of(table)].ledger
        parts[table] = parent.live[table] / parent.records[shard].parts[table].name
    return DeriveTask(*common, parts, upstream[BASE_STAGE].ledger.records[shard].files)
