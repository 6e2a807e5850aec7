"""A collection's tables, partitioned by split. One step makes all those that are selected."""

from collections.abc import Iterator
from dataclasses import replace

import dagster as dg

from tile_assets._build.console import Console
from tile_assets._build.pipeline import Options, Pipeline
from tile_assets._build.planner import describe
from tile_assets._build.run import Outcome, bad_files_error, build_collection
from tile_assets._dagster import metadata
from tile_assets._dagster.event_log import kept_connections
from tile_assets._dagster.resources import EngineResource, ProjectResource
from tile_assets._dagster.steps import (
    RETRIES,
    SINGLE_RUN,
    SPLIT_PARTITIONS,
    key_of,
    scope_of,
    working,
)
from tile_assets._files import digest
from tile_assets._query.opening import warnings_of
from tile_assets._tables.checks import checks_of
from tile_assets._tables.table import Table, Tables

Results = Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]


def table_assets(
    options: Options, collection: str, tables: Tables, console: Console | None
) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=f"{collection}__tables",
        specs=[_spec(collection, table, documented=console is None) for table in tables.values()],
        check_specs=[spec for table in tables.values() for spec in _check_specs(collection, table)],
        can_subset=True,
        backfill_policy=SINGLE_RUN,
        retry_policy=RETRIES,
    )
    def step(
        context: dg.AssetExecutionContext, warehouse: ProjectResource, engine: EngineResource
    ) -> Results:
        with (
            kept_connections(context.instance),
            working(context, options, warehouse, engine, console) as pipeline,
        ):
            selected = frozenset(key.path[-1] for key in context.selected_asset_keys)
            scope = replace(scope_of(context, warehouse), tables=selected)
            if not console:
                for note in pipeline.source.notes():
                    context.log.warning(note)
            outcome = build_collection(pipeline, collection, context.partition_keys, scope)
            if console:
                console.outcomes.append((collection, outcome))
            _explain(context, pipeline, collection, outcome)
            if outcome.failures:
                yield from (each for each in _verdicts(context, outcome) if not each.passed)
                outcome.require_checks(collection)
            if outcome.stopped:
                raise bad_files_error(collection, outcome.bad)
            yield from _materializations(context, collection, outcome, selected)
            yield from _verdicts(context, outcome)
            yield from _warnings(context, collection, outcome)

    return step


def _spec(collection: str, table: Table, documented: bool) -> dg.AssetSpec:
    """A caller's own run goes without the column documents, which only the UI reads."""
    deps = [dg.AssetDep(key_of(collection, name)) for name in table.inputs]
    files = dg.AssetDep(
        key_of(collection, "converted_npz"), partition_mapping=dg.AllPartitionMapping()
    )
    return dg.AssetSpec(
        key_of(collection, table.name),
        description=table.description,
        deps=deps or [files],
        group_name=collection,
        partitions_def=SPLIT_PARTITIONS,
        code_version=table.version,
        kinds={"parquet"},
        metadata=metadata.column_metadata(collection, table) if documented else None,
    )


def _check_specs(collection: str, table: Table) -> Iterator[dg.AssetCheckSpec]:
    asset = key_of(collection, table.name)
    for check in checks_of(table):
        yield dg.AssetCheckSpec(
            check.__name__, asset=asset, description=check.__doc__, blocking=True
        )
    for warning in table.warnings:
        yield dg.AssetCheckSpec(warning.name, asset=asset, description=warning.description)


def _explain(
    context: dg.AssetExecutionContext, pipeline: Pipeline, collection: str, outcome: Outcome
) -> None:
    for split, reasons in outcome.reasons.items():
        if why := reasons.get("file"):
            context.log.info(f"{split}: {describe(why, metadata.LISTED)}")
        elif split not in (
            *pipeline.source.splits(collection),
            *outcome.snapshot.splits(collection),
        ):
            pipeline.reporter.note(f"Skipped {collection} {split}: the source has no files for it.")
    if outcome.bad and not outcome.stopped:
        context.log.warning(str(bad_files_error(collection, outcome.bad)))


def _materializations(
    context: dg.AssetExecutionContext, collection: str, outcome: Outcome, selected: frozenset[str]
) -> Results:
    for name, table in outcome.tables.items():
        if name in selected:
            key, contents = key_of(collection, name), []
            for split in context.partition_keys:
                shown = metadata.partition_metadata(outcome, collection, split, table)
                context.add_asset_metadata(shown, asset_key=key, partition_key=split)
                stored = outcome.snapshot.manifest(collection, split).tables.get(name)
                contents.append(stored and stored.content)
            yield dg.MaterializeResult(asset_key=key, data_version=dg.DataVersion(digest(contents)))


def _verdicts(context: dg.AssetExecutionContext, outcome: Outcome) -> Iterator[dg.AssetCheckResult]:
    """A shard is checked as it is written, and none that fails is ever committed."""
    for key in sorted(context.selected_asset_check_keys):
        table = outcome.tables.get(key.asset_key.path[-1])
        if table and key.name in [check.__name__ for check in checks_of(table)]:
            offenders = dict.fromkeys(outcome.failures.get(f"{table.name}/{key.name}", ()), "")
            yield metadata.check_result(key, offenders, dg.AssetCheckSeverity.ERROR)


def _warnings(context: dg.AssetExecutionContext, collection: str, outcome: Outcome) -> Results:
    findings = warnings_of(outcome.snapshot, collection)
    for name, table in outcome.tables.items():
        for check in table.warnings:
            key = dg.AssetCheckKey(key_of(collection, name), check.name)
            if key in context.selected_asset_check_keys:
                yield metadata.check_result(key, findings[check], dg.AssetCheckSeverity.WARN)
