"""The optional `tfrecord` group, which follows the tables once its sensor is switched on."""

import os
from typing import Any

import dagster as dg
from pydantic import Field

from tile_assets._build.pipeline import Options
from tile_assets._dagster.resources import EngineResource, ProjectResource
from tile_assets._dagster.steps import (
    RETRIES,
    SINGLE_RUN,
    SNAPSHOT_TAG,
    SPLIT_PARTITIONS,
    key_of,
    working,
)
from tile_assets._files import absolute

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


def tfrecord_asset(options: Options, collection: str) -> dg.AssetsDefinition:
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
        name=f"{collection}__tfrecords",
        specs=[spec],
        backfill_policy=SINGLE_RUN,
        retry_policy=RETRIES,
    )
    def tfrecords(
        context: dg.AssetExecutionContext,
        config: ExportConfig,
        warehouse: ProjectResource,
        engine: EngineResource,
    ) -> dg.MaterializeResult[None]:
        from tile_assets._tfrecord.exporting import export_split

        with working(context, options, warehouse, engine, None) as opened:
            snapshot = opened.store.snapshot(context.run.tags.get(SNAPSHOT_TAG))
            to = absolute(
                config.to or os.environ.get("TILE_ASSETS_EXPORT") or snapshot.root / "_tfrecord"
            )
            for split in context.partition_keys:
                metadata: dict[str, Any] = {"note": f"{collection} has no {split} split built."}
                if split in snapshot.splits(collection, "training"):
                    chosen = config.model_dump(exclude={"to"})
                    written = export_split(
                        snapshot, collection, split, to, engine=opened.engine, **chosen
                    )
                    metadata = {
                        "dagster/partition_row_count": written.records,
                        "snapshot": snapshot.number,
                        "shards": written.shards,
                        "bytes": written.bytes,
                        "shards_rebuilt": written.shards_written,
                        "path": dg.MetadataValue.path(to / collection),
                    }
                context.add_asset_metadata(metadata, partition_key=split)
        return dg.MaterializeResult()

    return tfrecords
