"""A collection's tables, partitioned by split. One step makes all those that are selected."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dagster as dg

from tile_assets._src.build.outcome import Outcome, bad_files_error
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.planner import describe
from tile_assets._src.build.run import build_collection
from tile_assets._src.build.scope import Scope
from tile_assets._src.build.status import bad_files, split_statuses
from tile_assets._src.build.stored_checks import check_stored
from tile_assets._src.dagster import metadata
from tile_assets._src.dagster.events import History, materialized
from tile_assets._src.dagster.naming import SPLIT_PARTITIONS, Names
from tile_assets._src.dagster.resources import launchpad_message
from tile_assets._src.dagster.steps import SINGLE_RUN, open_step, scope_of
from tile_assets._src.dagster.table_events import TableEvents
from tile_assets._src.errors import Option, TileAssetsError, format_list
from tile_assets._src.read.output import stored_tables
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.tables.checks import checks_of
from tile_assets._src.tables.table import Table, Tables, with_inputs

Context = dg.AssetExecutionContext


def table_assets(names: Names, collection: str, tables: Tables) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=names.of(f"{collection}__tables"),
        specs=[_spec(names, collection, table) for table in tables.values()],
        check_specs=_check_specs(names, collection, tables),
        can_subset=True,
        backfill_policy=SINGLE_RUN,
        required_resource_keys={names.warehouse, names.engine},
    )
    def step(context: Context) -> Iterator[Any]:
        is_partitioned = context.has_partition_key or context.has_partition_key_range
        chosen = context.partition_keys if is_partitioned else SPLITS
        with open_step(context, names, collection) as pipeline:
            run = _build if context.selected_asset_keys else _check
            yield from run(context, names, pipeline, collection, chosen)

    return step


def _spec(names: Names, collection: str, table: Table) -> dg.AssetSpec:
    deps = [dg.AssetDep(names.key(collection, name)) for name in table.inputs]
    files = dg.AssetDep(
        names.key(collection, "converted_npz"), partition_mapping=dg.AllPartitionMapping()
    )
    return dg.AssetSpec(
        names.key(collection, table.name),
        description=table.description,
        deps=deps or [files],
        group_name=names.of(collection),
        partitions_def=SPLIT_PARTITIONS,
        code_version=table.version,
        kinds={"parquet"},
        metadata=metadata.column_metadata(names, collection, table),
    )


def _check_specs(names: Names, collection: str, tables: Tables) -> list[dg.AssetCheckSpec]:
    checks = [
        (table.name, *check)
        for table in tables.values()
        for check in (
            *((each.__name__, each.__doc__, True) for each in checks_of(table)),
            *((each.name, each.description, False) for each in table.warnings),
        )
    ]
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        return [
            dg.AssetCheckSpec(
                name,
                asset=names.key(collection, table),
                description=description,
                blocking=blocking,
                partitions_def=SPLIT_PARTITIONS,
            )
            for table, name, description, blocking in checks
        ]


def _build(
    context: Context, names: Names, pipeline: Pipeline, collection: str, splits: Sequence[str]
) -> Iterator[Any]:
    selected = frozenset(key.path[-1] for key in context.selected_asset_keys)
    scope = replace(scope_of(context, names), tables=selected)
    if collection in pipeline.source.folders:
        for note in pipeline.source.notes():
            context.log.warning(note)
    try:
        outcome = build_collection(pipeline, collection, splits, scope)
    except TileAssetsError:
        with suppress(TileAssetsError):
            yield from _still_current(context, names, pipeline, collection, splits, scope)
        raise
    _explain(context, pipeline, collection, outcome)
    yield from built_events(context, names, pipeline, collection, outcome, splits)
    outcome.require_success(collection)


def _still_current(
    context: Context,
    names: Names,
    pipeline: Pipeline,
    collection: str,
    splits: Sequence[str],
    scope: Scope,
) -> Iterator[Any]:
    """After a failure, yield events for the selected tables that needed no work.

    Dagster shows every other one as failed.
    """
    snapshot = pipeline.store.latest().readable(collection)
    found = list(split_statuses(pipeline, snapshot, [collection], splits, scope))
    lost, bad = pipeline.lost_splits(snapshot, collection), bad_files(found)
    events = TableEvents(names, History(context.instance), snapshot, collection, lost, bad)
    lacks_features = bool(pipeline.lacking_features(snapshot, collection))
    for name, table in pipeline.tables(snapshot, collection).items():
        if name not in (scope.tables or ()) or (lacks_features and table.has_labels):
            continue
        current = [
            each.state.split
            for each in found
            if each.in_source
            and not any(each.plan.reasons.get(n) for n in with_inputs(each.tables, [name]))
        ]
        yield from (events.materialization(table, split) for split in current)
        yield from _check_results(context, events, table, current)


def _check_results(
    context: Context, events: TableEvents, table: Table, splits: Sequence[str]
) -> Iterator[dg.AssetCheckEvaluation]:
    """Yield the results of a table's selected checks."""
    results = [result for split in splits for result in events.check_results(table, split)]
    results += events.failures_in_any_split(table, splits) if splits else ()
    yield from (
        each for each in results if each.asset_check_key in context.selected_asset_check_keys
    )


def built_events(
    context: Context,
    names: Names,
    pipeline: Pipeline,
    collection: str,
    outcome: Outcome,
    splits: Sequence[str],
) -> Iterator[Any]:
    """Yield events for whatever the run changed, and for these splits of the selected tables."""
    failures = {check: dict.fromkeys(files, "") for check, files in outcome.failures.items()}
    history, snapshot = History(context.instance), outcome.snapshot.readable(collection)
    lost = pipeline.lost_splits(snapshot, collection)
    events = TableEvents(names, history, snapshot, collection, lost, outcome.bad, failures)
    # A materialization would show a split as sound that has just failed.
    failed = {key.partition("/")[0] for key in outcome.bad if outcome.stopped} & set(splits)
    for name, table in outcome.tables.items():
        key = events.key(name)
        due = [
            split
            for split in SPLITS
            if (
                (split in splits and key in context.selected_asset_keys)
                or (split, name) in outcome.changed
            )
            and not (failures or split in failed)
        ]
        checks = [each for each in context.selected_asset_check_keys if each.asset_key == key]
        is_checked = len(checks) == len(checks_of(table)) + len(table.warnings)
        if due:
            each = [
                events.materialization(table, s, outcome, checked=is_checked and s in splits)
                for s in due
            ]
            yield from each if failed else materialized(context, each)
        results = _check_results(context, events, table, splits if checks else ())
        yield from (result for result in results if not (failures and result.passed))
    if not (failures or failed):
        yield from _passed(context)


def _passed(context: Context) -> Iterator[dg.Output[None]]:
    """Yield the checks' outputs.

    Later steps wait for them, and Dagster logs any that is missing.
    """
    assets = {context.output_for_asset_key(key) for key in context.selected_asset_keys}
    for name in sorted(context.op_execution_context.selected_output_names - assets):
        yield dg.Output(None, name)


def _check(
    context: Context, names: Names, pipeline: Pipeline, collection: str, splits: Sequence[str]
) -> Iterator[Any]:
    """Run only the checks. They read the stored tables, and build nothing."""
    snapshot, checks = pipeline.store.latest(), context.selected_asset_check_keys
    built = [split for split in snapshot.splits(collection) if split in splits]
    wanted = {key.asset_key.path[-1] for key in checks}
    failures = check_stored(pipeline, snapshot, collection, built, wanted)
    bad = bad_files(split_statuses(pipeline, snapshot, [collection], built))
    history, lost = History(context.instance), pipeline.lost_splits(snapshot, collection)
    events = TableEvents(names, history, snapshot, collection, lost, bad, failures)
    for name, table in stored_tables(snapshot, collection).items():
        ready = []
        for split in built if name in wanted else ():
            is_expected = table.whole_split in (None, split)
            if is_expected and snapshot.manifest(collection, split).is_behind(name):
                context.log.info(f"{name} is not built for {split}, or is behind its inputs.")
            else:
                ready.append(split)
        yield from _check_results(context, events, table, ready)
    if not built:
        context.log.info(f"Nothing of {collection} is built, so there is nothing to check.")
    chosen = sorted(f"{key.asset_key.path[-1]}/{key.name}" for key in checks)
    if failed := [check for check in chosen if check in failures]:
        raise TileAssetsError(
            f"{collection} fails {format_list(failed)}. Each check names its files. "
            "To write them again, materialize the table with ",
            Option("force", True),
            ".",
        )
    yield from _passed(context)


def _explain(context: Context, pipeline: Pipeline, collection: str, outcome: Outcome) -> None:
    present = (*pipeline.source.splits(collection), *outcome.snapshot.splits(collection))
    for split, reasons in outcome.reasons.items():
        if why := reasons.get("file"):
            context.log.info(f"{split}: {describe(why, metadata.LISTED)}")
        elif present and split not in present:
            pipeline.reporter.note(f"Skipped {collection} {split}: the source has no files for it.")
    if not present:
        context.log.info(f"Skipped {collection}: the source has no files for it.")
    if outcome.bad and not outcome.stopped:
        context.log.warning(launchpad_message(bad_files_error(collection, outcome.bad)))
