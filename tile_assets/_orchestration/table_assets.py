"""A collection's tables, partitioned by split: one step for each stage."""

from collections.abc import Iterator

import dagster as dg

from tile_assets._errors import name_some
from tile_assets._orchestration import metadata
from tile_assets._orchestration.event_log import kept_connections
from tile_assets._orchestration.resources import EngineResource, WarehouseResource
from tile_assets._orchestration.steps import (
    RETRIES,
    SETTLE_TAG,
    SINGLE_RUN,
    SPLIT_PARTITIONS,
    Audience,
    key_of,
    scope_of,
    working,
)
from tile_assets._pipeline.cautions import CAUTIONS, published_files
from tile_assets._pipeline.checks import checks_of
from tile_assets._pipeline.outcome import Outcome, bad_files, bad_files_error, describe
from tile_assets._pipeline.refresh import refresh
from tile_assets._pipeline.stages import BASE_TABLES, Stage, code_version
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import Collection
from tile_assets._schema.tables import Table
from tile_assets._sources.fingerprint import digest

Results = Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]


def table_assets(
    collection: Collection, stage: Stage, audience: Audience | None
) -> dg.AssetsDefinition:
    tables = stage.tables(collection.kind)

    @dg.multi_asset(
        name=f"{collection.name}__{stage.name}",
        specs=[_spec(collection, stage, table, documented=audience is None) for table in tables],
        check_specs=[spec for table in tables for spec in _check_specs(collection, table)],
        can_subset=True,
        backfill_policy=SINGLE_RUN,
        retry_policy=RETRIES,
    )
    def step(
        context: dg.AssetExecutionContext, warehouse: WarehouseResource, engine: EngineResource
    ) -> Results:
        with (
            kept_connections(context.instance),
            working(context, warehouse, engine, audience) as opened,
        ):
            outcomes = refresh(
                opened, collection, stage, context.partition_keys, scope_of(context, warehouse)
            )
            if audience:
                audience.refreshed(collection.name, stage.name, outcomes)
            _explain(context, opened, collection, stage, outcomes)
            _fail_on_bad_files(context, collection, outcomes)
            results = [
                *_materializations(context, opened, collection, outcomes),
                *_verdicts(context, collection, tables, outcomes, audience),
                *_cautions(context, opened, collection, audience),
            ]
            yield from results

    return step


def _spec(collection: Collection, stage: Stage, table: Table, documented: bool) -> dg.AssetSpec:
    """A command's own run goes without the column documents, which only the UI reads."""
    deps = [dg.AssetDep(key_of(collection, name)) for name in stage.reads]
    files = dg.AssetDep(
        key_of(collection, "converted_npz"), partition_mapping=dg.AllPartitionMapping()
    )
    return dg.AssetSpec(
        key_of(collection, table.name),
        description=table.description,
        deps=deps or [files],
        group_name=collection.name,
        partitions_def=SPLIT_PARTITIONS,
        code_version=code_version(stage, collection.kind),
        kinds={"parquet"},
        metadata=metadata.column_metadata(collection, table) if documented else None,
    )


def _check_specs(collection: Collection, table: Table) -> Iterator[dg.AssetCheckSpec]:
    asset = key_of(collection, table.name)
    for check in checks_of(table):
        yield dg.AssetCheckSpec(
            check.name, asset=asset, description=check.description, blocking=True
        )
    for caution in CAUTIONS:
        if caution.table == table.name:
            yield dg.AssetCheckSpec(caution.name, asset=asset, description=caution.description)


def _explain(
    context: dg.AssetExecutionContext,
    warehouse: Warehouse,
    collection: Collection,
    stage: Stage,
    outcomes: dict[str, Outcome],
) -> None:
    if stage is not BASE_TABLES:
        return
    for split, outcome in outcomes.items():
        if outcome.reasons:
            context.log.info(f"{split}: {describe(outcome.reasons, metadata.LISTED)}")
        elif not outcome.records and not outcome.bad:
            warehouse.observer.note(
                f"Skipped {collection.name} {split}: the source has no files for it."
            )


def _fail_on_bad_files(
    context: dg.AssetExecutionContext, collection: Collection, outcomes: dict[str, Outcome]
) -> None:
    """Automation fails on a bad file once. After that it only warns, so other files flow on."""
    news = any(outcome.bad.keys() - outcome.known_bad for outcome in outcomes.values())
    if bad := bad_files(outcomes):
        error = bad_files_error(collection.name, bad)
        if news or SETTLE_TAG not in context.run.tags:
            raise error
        context.log.warning(str(error))


def _materializations(
    context: dg.AssetExecutionContext,
    warehouse: Warehouse,
    collection: Collection,
    outcomes: dict[str, Outcome],
) -> Results:
    version = digest(
        [record.key for outcome in outcomes.values() for record in outcome.records.values()]
    )
    for key in sorted(context.selected_asset_keys):
        table = key.path[-1]
        with warehouse.output.reading(collection.name, [table], outcomes):
            for split, outcome in outcomes.items():
                shown = metadata.partition_metadata(warehouse, collection, split, table, outcome)
                context.add_asset_metadata(shown, asset_key=key, partition_key=split)
        yield dg.MaterializeResult(asset_key=key, data_version=dg.DataVersion(version))


def _verdicts(
    context: dg.AssetExecutionContext,
    collection: Collection,
    tables: list[Table],
    outcomes: dict[str, Outcome],
    audience: Audience | None,
) -> Results:
    """The blocking checks, as they were recorded when each shard of these splits was written."""
    results = []
    for table in tables:
        for check in checks_of(table):
            key = dg.AssetCheckKey(key_of(collection, table.name), check.name)
            if key in context.selected_asset_check_keys:
                ids = [
                    f"{split}/{name}"
                    for split, o in outcomes.items()
                    for name in o.offenders(table.name, check.name)
                ]
                if ids and audience:
                    audience.problem(
                        f"The check {check.name} failed on {collection.name}/{table.name} for "
                        f"{name_some(ids)}. This is a fault in tile-assets, not in the files. "
                        "Try --force, and report it if it persists."
                    )
                results.append(
                    metadata.check_result(key, dict.fromkeys(ids, ""), dg.AssetCheckSeverity.ERROR)
                )
    yield from results


def _cautions(
    context: dg.AssetExecutionContext,
    warehouse: Warehouse,
    collection: Collection,
    audience: Audience | None,
) -> Results:
    """The warning checks look at all the built splits, since some of them compare splits."""
    keys = {
        caution: dg.AssetCheckKey(key_of(collection, caution.table), caution.name)
        for caution in CAUTIONS
    }
    selected = {
        caution: key for caution, key in keys.items() if key in context.selected_asset_check_keys
    }
    files = published_files(warehouse.output, collection.name) if selected else {}
    for caution, key in selected.items():
        findings = caution.find(files)
        if findings and audience:
            audience.caution(collection.name, caution.name, findings)
        yield metadata.check_result(key, findings, dg.AssetCheckSeverity.WARN)
