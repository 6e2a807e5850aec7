"""A collection's two assets that are partitioned by file."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dagster as dg

from tile_assets._build.pipeline import Options
from tile_assets._build.run import bad_files_error, build_collection
from tile_assets._build.single_files import files_named, validate
from tile_assets._dagster.event_log import kept_connections
from tile_assets._dagster.resources import EngineResource, ProjectResource
from tile_assets._dagster.steps import RETRIES, SINGLE_RUN, key_of, scope_of, working
from tile_assets._errors import TileAssetsError
from tile_assets._kinds import kind_of
from tile_assets._query.opening import file_facts
from tile_assets._report.charts import markdown_image
from tile_assets._schema.collections import SPLITS
from tile_assets._schema.graph import FileFacts
from tile_assets._sources.discovery import SourceFile
from tile_assets._tables.file import file as file_table

FILE_ASSETS = ("raw_npz", "converted_npz")
DATA_VERSION_TAG = "dagster/data_version"


def file_partitions(collection: str) -> dg.DynamicPartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=f"{collection}_files")


def file_event(
    collection: str,
    asset: str,
    key: str,
    file: FileFacts,
    extra: dict[str, Any] | None = None,
) -> dg.AssetMaterialization:
    """An event for each file, because one result would give a whole range one data version."""
    counts = {"bytes": file.size, "nodes": file.nodes, "edges": file.edges, "configs": file.configs}
    return dg.AssetMaterialization(
        key_of(collection, asset),
        partition=key,
        metadata={"content_hash": file.hash, **counts, **(extra or {})},
        tags={
            DATA_VERSION_TAG: str(file.hash),
            "dagster/data_version_is_user_provided": "true",
            "dagster/code_version": file_table.version,
        },
    )


def file_assets(options: Options, collection: str) -> dg.AssetsDefinition:
    raw, converted = (key_of(collection, name) for name in FILE_ASSETS)

    @dg.multi_asset(
        name=f"{collection}__files",
        specs=[
            _spec(collection, raw, [], "Validates and fingerprints one npz file."),
            _spec(
                collection,
                converted,
                [raw],
                "Brings one file's rows in the base tables up to date.",
            ),
        ],
        can_subset=True,
        backfill_policy=SINGLE_RUN,
        retry_policy=RETRIES,
    )
    def step(
        context: dg.AssetExecutionContext, warehouse: ProjectResource, engine: EngineResource
    ) -> Iterator[dg.AssetMaterialization]:
        with (
            kept_connections(context.instance),
            working(context, options, warehouse, engine, None) as opened,
        ):
            files = files_named(opened, collection, context.partition_keys)
            if converted in context.selected_asset_keys:
                splits = [split for split in SPLITS if any(key.startswith(split) for key in files)]
                scope = replace(
                    scope_of(context, warehouse), tables=frozenset(["file"]), only=frozenset(files)
                )
                outcome = build_collection(opened, collection, splits, scope)
                outcome.require_checks(collection)
                records = {
                    f"{split}/{name}": facts
                    for split in splits
                    for name, facts in file_facts(outcome.snapshot, collection, split).items()
                } | outcome.bad
                records = {key: records[key] for key in files}
            else:
                records = validate(opened, collection, files)
            bad = {key: file for key, file in records.items() if file.error}
            for key in (key for key in files if key not in bad):
                if raw in context.selected_asset_keys:
                    alone = _structure(files[key]) if len(files) == 1 else None
                    yield file_event(collection, "raw_npz", key, records[key], alone)
                if converted in context.selected_asset_keys:
                    yield file_event(collection, "converted_npz", key, records[key])
            if bad and opened.settings.on_bad_file == "fail":
                raise bad_files_error(collection, bad)
            for key, file in bad.items():
                context.log.warning(f"Skipped {key}.npz: {file.error}.")

    return step


def _spec(
    collection: str, key: dg.AssetKey, deps: list[dg.AssetKey], description: str
) -> dg.AssetSpec:
    arrays = [
        dg.TableColumn(
            name, f"{array.dtype} {array.shape}".replace("None", "any"), array.description
        )
        for name, array in kind_of(collection).arrays.items()
    ]
    metadata: dict[str, Any] = {"dagster/column_schema": dg.TableSchema(arrays)}
    if deps:
        lineage = {array.name: [dg.TableColumnDep(deps[0], array.name)] for array in arrays}
        metadata["dagster/column_lineage"] = dg.TableColumnLineage(lineage)
    return dg.AssetSpec(
        key,
        deps=deps,
        description=description,
        group_name=f"{collection}_files",
        partitions_def=file_partitions(collection),
        code_version=file_table.version,
        kinds={"numpy"},
        skippable=True,
        metadata=metadata,
    )


def _structure(file: SourceFile) -> dict[str, Any]:
    # NetworkX and Graphviz are slow to import, and no other step needs them.
    from tile_assets._report.pictures import draw, to_svg
    from tile_assets._report.structure import Structure

    structure = Structure.of_file(file)
    shown = {
        "computations": len(structure.computations),
        "structure": dg.MetadataValue.md(f"```\n{structure.text()}\n```"),
    }
    with suppress(TileAssetsError):  # Without Graphviz, the text has to do.
        shown["picture"] = dg.MetadataValue.md(markdown_image(to_svg(draw(structure))))
    return shown
