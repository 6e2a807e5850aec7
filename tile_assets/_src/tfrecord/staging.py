"""Write shards into the staging folder."""

import hashlib
import itertools
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from isal import isal_zlib

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.tfrecord.framing import frame
from tile_assets._src.tfrecord.records import Encoder
from tile_assets._src.utils.arguments import check_int

_GZIP_HEADER = isal_zlib.MAX_WBITS | 16


@dataclass(frozen=True)
class ShardOptions:
    examples_per_file: int
    compression: str | None

    def __post_init__(self) -> None:
        check_int("examples_per_file", self.examples_per_file, 1)
        if self.compression not in (None, "gzip"):
            raise TileAssetsError(f"compression is {self.compression!r}. Use 'gzip' or None.")


@dataclass(frozen=True)
class Staged:
    """A shard that is ready to be published."""

    path: StoragePath
    records: int
    digest: str


def stage(chunks: Iterable[Any], staging: StoragePath, compression: str | None) -> StoragePath:
    """Write one shard. Every attempt gets its own file, so a task may run twice."""
    path = staging / f"{uuid.uuid4().hex}.part"
    with path.open("xb", buffering=1 << 16) as file:
        if compression:
            # Unlike `gzip`, this puts no time or name in the header, so output is repeatable.
            deflater = isal_zlib.compressobj(level=2, wbits=_GZIP_HEADER)
            file.writelines(map(deflater.compress, chunks))
            file.write(deflater.flush())
        else:
            file.writelines(chunks)
    return path


def stage_records(
    records: Iterable[Mapping[str, object]],
    encoder: Encoder,
    staging: StoragePath,
    sharding: ShardOptions,
    of: str = "",
) -> list[Staged]:
    """Write records as shards, one record at a time. In errors, `of` follows a record's number."""
    examples = (
        encoder.encode(record, f"record {index}{of}") for index, record in enumerate(records)
    )
    rest = sharding.examples_per_file - 1
    return [
        _stage_shard(itertools.chain([first], itertools.islice(examples, rest)), staging, sharding)
        for first in examples
    ]


def _stage_shard(examples: Iterator[bytes], staging: StoragePath, sharding: ShardOptions) -> Staged:
    digest, count = hashlib.sha256(f"{sharding.compression}".encode()), 0

    def chunks() -> Iterator[bytes]:
        nonlocal count
        for data in examples:
            count += 1
            digest.update(data)
            yield from frame(data)

    path = stage(chunks(), staging, sharding.compression)
    return Staged(path, count, digest.hexdigest())
