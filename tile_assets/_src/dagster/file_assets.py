"""A collection's two assets that are partitioned by file."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dagster as dg

from tile_assets._src.build.file_states import file_states, files_named, validate
from tile_assets._src.build.outcome import bad_files_error
from tile_assets._src.build.pipeline import Pipeline
from tile_assets._src.build.run import build_collection
from tile_assets._src.dagster.events import version_tags
from tile_assets._src.dagster.naming import Names
from tile_assets._src.dagster.steps import SETTLE_TAG, SINGLE_RUN, open_step, scope_of
from tile_assets._src.dagster.table_assets import built_events
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.kinds import kind_of
from tile_assets._src.read.output import file_metadata
from tile_assets._src.report.charts import markdown_image
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.schema.graph import FileMetadata
from tile_assets._src.snapshots.snapshot import Snapshot
from tile_assets._src.sources.discovery import SourceFile
from tile_assets._src.tables.file import file as file_table

FILE_ASSETS = ("raw_npz", "converted_npz")
_MANY_FILES = 100
_SPLITS_ARE_QUICKER = (
    "Dagster takes up to 0.1 s to plan each file partition of a run. For many files, materialize "
    "their split of `file`, which does the same work and starts at once."
)


def file_event(
    names: Names,
    snapshot: Snapshot,
    collection: str,
    asset: str,
    key: str,
    file: FileMetadata,
    extra: dict[str, Any] | None = None,
) -> dg.AssetMaterialization:
    counts = {"bytes": file.size, "nodes": file.nodes, "edges": file.edges, "configs": file.configs}
    inputs = [] if asset == "raw_npz" else [(names.key(collection, "raw_npz"), None)]
    return dg.AssetMaterialization(
        names.key(collection, asset),
        partition=key,
        metadata={"content_hash": file.hash, **counts, **(extra or {})},
        tags=version_tags(snapshot, str(file.hash), file_table.version, inputs),
    )


def file_assets(names: Names, collection: str) -> dg.AssetsDefinition:
    raw, converted = (names.key(collection, name) for name in FILE_ASSETS)
    converts = f"Brings one file's rows in the base tables up to date. {_SPLITS_ARE_QUICKER}"

    @dg.multi_asset(
        name=names.of(f"{collection}__files"),
        specs=[
            _spec(names, collection, raw, [], "Validates and fingerprints one npz file."),
            _spec(names, collection, converted, [raw], converts),
        ],
        can_subset=True,
        backfill_policy=SINGLE_RUN,
        required_resource_keys={names.warehouse, names.engine},
    )
    def step(context: dg.AssetExecutionContext) -> Iterator[Any]:
        # Automation asks for a run only to show that a file is bad, or no longer is. That needs no
        # engine, since it converts nothing.
        is_automated = SETTLE_TAG in context.run.tags
        with open_step(context, names, None if is_automated else collection) as pipeline:
            files = files_named(pipeline, collection, context.partition_keys)
            selected = [
                key.path[-1] for key in (raw, converted) if key in context.selected_asset_keys
            ]
            if len(files) > _MANY_FILES:
                context.log.info(f"This run has {len(files):,} files. {_SPLITS_ARE_QUICKER}")
            if is_automated or "converted_npz" not in selected:
                records = validate(pipeline, collection, files)
                scope = scope_of(context, names)
                if is_automated and records.keys() - file_states(pipeline, collection, scope)[0]:
                    selected = ["raw_npz"]  # Some of them are not converted.
            else:
                records = yield from _convert(context, names, pipeline, collection, list(files))
            bad, snapshot = (
                {k: file for k, file in records.items() if file.error},
                pipeline.store.latest(),
            )
            for key in (key for key in files if key not in bad):
                for asset in selected:
                    alone = (
                        _structure(files[key]) if (len(files), asset) == (1, "raw_npz") else None
                    )
                    yield file_event(names, snapshot, collection, asset, key, records[key], alone)
            if bad and pipeline.settings.on_bad_file == "fail":
                raise bad_files_error(collection, bad)
            for key, file in bad.items():
                if is_automated:
                    raise TileAssetsError(
                        f"{key}.npz is skipped: {file.error}. Replace or remove it."
                    )
                context.log.warning(f"Skipped {key}.npz: {file.error}.")

    return step


def _convert(
    context: dg.AssetExecutionContext,
    names: Names,
    pipeline: Pipeline,
    collection: str,
    keys: list[str],
) -> Generator[Any, None, dict[str, FileMetadata]]:
    splits = [split for split in SPLITS if any(key.startswith(split) for key in keys)]
    scope = replace(scope_of(context, names), tables=frozenset(["file"]), only=frozenset(keys))
    outcome = build_collection(pipeline, collection, splits, scope)
    outcome.require_checks(collection)
    yield from built_events(context, names, pipeline, collection, outcome, ())
    records = {
        f"{split}/{name}": file
        for split in splits
        for name, file in file_metadata(outcome.snapshot, collection, split).items()
    } | outcome.bad
    return {key: records[key] for key in keys}


def _spec(
    names: Names, collection: str, key: dg.AssetKey, deps: list[dg.AssetKey], description: str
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
        group_name=names.files(collection),
        partitions_def=names.file_partitions(collection),
        code_version=file_table.version,
        kinds={"numpy"},
        skippable=True,
        metadata=metadata,
    )


def _structure(file: SourceFile) -> dict[str, Any]:
    # NetworkX and Graphviz are slow to import, and no other step needs them.
    from tile_assets._src.report.pictures import draw, to_svg
    from tile_assets._src.report.structure import Structure

    structure = Structure.of_file(file)
    shown = {
        "computations": len(structure.computations),
        "structure": dg.MetadataValue.md(f"```\n{structure.text()}\n```"),
    }
    with suppress(TileAssetsError):  # Without Graphviz, only the text is shown.
        svg = to_svg(draw(structure).with_heading(structure.name))
        shown["picture"] = dg.MetadataValue.md(markdown_image(svg))
    return shown
