"""Write any records as shards."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.tfrecord.dataframes import stage_dataframe
from tile_assets._src.tfrecord.destination import Destination, Written
from tile_assets._src.tfrecord.records import Encoder
from tile_assets._src.tfrecord.staging import ShardOptions, stage_records


def write_split(
    records: Any,
    folder: StoragePath,
    split: str,
    sharding: ShardOptions,
    float64: str,
    names: Mapping[str, Sequence[str]],
    replace: bool,
) -> Written:
    if float64 not in ("round", "keep"):
        raise TileAssetsError(f"float64 is {float64!r}. Use 'round' or 'keep'.")
    if not (isinstance(names, Mapping) and all(isinstance(n, Iterable) for n in names.values())):
        raise TileAssetsError(f"names is {names!r}. Give a dict from features to lists of names.")
    names = {feature: tuple(each) for feature, each in names.items()}
    encoder, destination = Encoder(float64 == "keep", names), Destination(folder, split)
    with destination.claimed(is_export=False, replace=replace) as claim:
        if (spark := sys.modules.get("pyspark.sql")) and isinstance(records, spark.DataFrame):
            staged = stage_dataframe(records, encoder, destination.staging, sharding)
        elif isinstance(records, Iterable) or hasattr(records, "__getitem__"):
            staged = stage_records(records, encoder, destination.staging, sharding)
        else:
            raise TileAssetsError(
                f"Cannot write a {type(records).__name__}. Give dicts, or a Spark DataFrame."
            )
        intact = destination.intact(claim.previous, verify=True)
        return destination.publish(
            staged, encoder.features(), sharding.compression, None, claim, intact
        )
