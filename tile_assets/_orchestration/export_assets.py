"""The optional `tfrecord` group, which follows the tables once its sensor is switched on."""

import os
from typing import Any

import dagster as dg
from pydantic import Field

from tile_assets._orchestration.resources import EngineResource, WarehouseResource
from tile_assets._orchestration.steps import RETRIES, SINGLE_RUN, SPLIT_PARTITIONS, key_of, working
from tile_assets._schema.collections import Collection
from tile_assets._sources.discovery import absolute

GROUP = "tfrecord"
FOLLOWER = dg.AutomationConditionSensorDefinition(
    "tfrecords_follow_tables",
    target=dg.AssetSelection.groups(GROUP),
    description="Exports a split again whenever its training table is materialized.",
)


class ExportConfig(dg.Config):
    to: str | None = Field(
        default=None,
        description="The folder. Null means TILE_ASSETS_EXPORT, or `_tfrecord` in the output.",
    )
    records: str = Field(default="rows", description="`rows` or `graphs`.")
    examples_per_file: int = Field(default=100_000, description="Records in each shard.")
    compression: str | None = Field(default=None, description="`gzip`, or null for none.")
    replace: bool = Field(default=False, description="Replace files that an export did not write.")


def tfrecord_asset(collection: Collection) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        key_of(collection, "tfrecords"),
        description="The training table as TFRecord shards. Only those that changed are rewritten.",
        deps=[key_of(collection, "training")],
        group_name=GROUP,
        partitions_def=SPLIT_PARTITIONS,
        automation_condition=dg.AutomationCondition.eager(),
        kinds={"tensorflow"},
    )

    @dg.multi_asset(
        name=f"{collection.name}__tfrecords",
        specs=[spec],
        backfill_policy=SINGLE_RUN,
        retry_policy=RETRIES,
    )
    def tfrecords(
        context: dg.AssetExecutionContext,
        config: ExportConfig,
        warehouse: WarehouseResource,
        engine: EngineResource,
    ) -> dg.MaterializeResult[None]:
        from tile_assets._tfrecord.export import export_split

        with working(context, warehouse, engine, None) as opened:
            output = opened.output
            to = absolute(
                config.to or os.environ.get("TILE_ASSETS_EXPORT") or output.root / "_tfrecord"
            )
            for split in context.partition_keys:
                metadata: dict[str, Any] = {
                    "note": f"{collection.name} has no {split} split built."
                }
                if split in output.built_splits(collection.name, "training"):
                    options = config.model_dump(exclude={"to"})
                    written = export_split(
                        output, collection.name, split, to, engine=opened.engine, **options
                    )
                    metadata = {
                        "dagster/partition_row_count": written.records,
                        "shards": written.shards,
                        "bytes": written.bytes,
                        "shards_rebuilt": written.shards_written,
                        "path": dg.MetadataValue.path(to / collection.name),
                    }
                context.add_asset_metadata(metadata, partition_key=split)
        return dg.MaterializeResult()

    return tfrecords
