"""Write any records as shards."""

import hashlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tile_assets._errors import TileAssetsError
from tile_assets._tfrecord.destination import Destination, Written
from tile_assets._tfrecord.framing import frame
from tile_assets._tfrecord.records import Encoder
from tile_assets._tfrecord.shards import Sharding, Staged, stage


def write_split(
    records: Any,
    folder: Path,
    split: str,
    sharding: Sharding,
    float64: str,
    names: Mapping[str, Sequence[str]],
    replace: bool,
) -> Written:
    if float64 not in ("round", "keep"):
        raise TileAssetsError(f"float64 is {float64!r}. Use 'round' or 'keep'.")
    encoder, destination = Encoder(float64 == "keep", names), Destination(folder, split)
    with destination.claimed(is_export=False, replace=replace) as previous:
        if (spark := sys.modules.get("pyspark.sql")) and isinstance(records, spark.DataFrame):
            from tile_assets._tfrecord.dataframes import stage_dataframe

            staged = stage_dataframe(records, encoder, destination.staging, sharding)
        elif isinstance(records, Iterable) or hasattr(records, "__getitem__"):
            staged = stage_records(records, encoder, destination.staging, sharding)
        else:
            raise TileAssetsError(
                f"Cannot write a {type(records).__name__}. Give dicts, or a Spark DataFrame."
            )
        return destination.publish(staged, encoder.features(), sharding.compression, None, previous)


def stage_records(
    records: Iterable[Mapping[str, object]],
    encoder: Encoder,
    staging: Path,
    sharding: Sharding,
    of: str = "",
) -> list[Staged]:
    """Holds one record at a time. In errors, `of` follows a record's number."""
    examples = (
        encoder.encode(record, f"record {index}{of}") for index, record in enumerate(records)
    )
    rest = sharding.examples_per_file - 1
    return [
        _stage_shard(itertools.chain([first], itertools.islice(examples, rest)), staging, sharding)
        for first in examples
    ]


def _stage_shard(examples: Iterator[bytes], staging: Path, sharding: Sharding) -> Staged:
    digest, count = hashlib.sha256(f"{sharding.compression}".encode()), 0

    def chunks() -> Iterator[bytes]:
        nonlocal count
        for data in examples:
            count += 1
            digest.update(data)
            yield from frame(data)

    path = stage(chunks(), staging, sharding.compression)
    return Staged(path, count, digest.hexdigest())
