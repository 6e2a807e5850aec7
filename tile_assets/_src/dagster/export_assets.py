"""The optional `tfrecord` group, which follows the tables once its sensor is switched on."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import dagster as dg
from pydantic import Field

from tile_assets._src.dagster.events import NO_DATA, History, materialized, version_tags
from tile_assets._src.dagster.naming import SPLIT_PARTITIONS, Names
from tile_assets._src.dagster.steps import SINGLE_RUN, open_step
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.tfrecord.defaults import EXAMPLES_PER_FILE
from tile_assets._src.utils.hashing import digest


def export_sensor(names: Names, exports: Sequence[dg.AssetsDefinition]) -> dg.SensorDefinition:
    return dg.AutomationConditionSensorDefinition(
        names.of("tfrecords_follow_tables"),
        target=dg.AssetSelection.assets(*exports),
        description="Exports a split again whenever its training table is materialized.",
    )


class ExportConfig(dg.Config):
    to: str | None = Field(
        default=None,
        description="The folder. Null means TILE_ASSETS_EXPORT, or `_tfrecord` in the output.",
    )
    records: str = Field(default="rows", description="`rows` or `graphs`.")
    examples_per_file: int = Field(default=EXAMPLES_PER_FILE, description="Records in each shard.")
    compression: str | None = Field(default=None, description="`gzip`, or null for none.")
    replace: bool = Field(default=False, description="Replace files that an export did not write.")


def tfrecord_asset(names: Names, collection: str, *, follows: bool) -> dg.AssetsDefinition:
    key, training = names.key(collection, "tfrecords"), names.key(collection, "training")
    spec = dg.AssetSpec(
        key,
        description="The training table as TFRecord shards. Only those that changed are rewritten.",
        deps=[training],
        group_name=names.of("tfrecord"),
        partitions_def=SPLIT_PARTITIONS,
        automation_condition=dg.AutomationCondition.eager() if follows else None,
        kinds={"tensorflow"},
        code_version="1",
        skippable=True,
    )

    @dg.multi_asset(
        name=names.of(f"{collection}__tfrecords"),
        specs=[spec],
        backfill_policy=SINGLE_RUN,
        required_resource_keys={names.warehouse, names.engine},
    )
    def tfrecords(context: dg.AssetExecutionContext, config: ExportConfig) -> Iterator[Any]:
        from tile_assets._src.tfrecord.exporter import export_split

        with open_step(context, names, collection) as pipeline:
            snapshot = pipeline.store.latest()
            to = resolve_uri(
                config.to or os.environ.get("TILE_ASSETS_EXPORT") or snapshot.root / "_tfrecord"
            )
            built = {
                split: snapshot.table(collection, "training", split)
                for split in snapshot.splits(collection, "training")
            }
            chosen, events = config.model_dump(exclude={"to"}), []
            inputs = [(training, History(context.instance).latest(training))]
            for split in context.partition_keys:
                version = NO_DATA
                metadata: dict[str, Any] = {"note": f"{collection} has no {split} split built."}
                if split in built:
                    written = export_split(
                        snapshot,
                        collection,
                        split,
                        to,
                        engine=pipeline.engine,
                        note=pipeline.reporter.note,
                        **chosen,
                    )
                    version = digest(built[split].content, config.records)
                    metadata = {
                        "dagster/partition_row_count": written.records,
                        "snapshot": snapshot.number,
                        "shards": written.shards,
                        "bytes": written.bytes,
                        "shards_rebuilt": written.shards_written,
                        "path": dg.MetadataValue.path(str(to / collection)),
                    }
                tags = version_tags(snapshot, version, spec.code_version, inputs)
                events.append(dg.AssetMaterialization(key, None, metadata, split, tags))
            yield from materialized(context, events)

    return tfrecords
