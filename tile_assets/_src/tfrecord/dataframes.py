"""Write a Spark DataFrame. Its executors write the shards, and report only what they wrote."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.engines.spark_engine import SparkEngine
from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.tfrecord.description import NULLS
from tile_assets._src.tfrecord.records import Encoder, Record
from tile_assets._src.tfrecord.staging import ShardOptions, Staged, stage_records
from tile_assets._src.tfrecord.tensors import RAGGED, Unstorable

_DTYPES = {
    "float": "float32",
    "double": "float64",
    "boolean": "bool",
    **dict.fromkeys(("byte", "short", "integer", "long"), "int64"),
    **dict.fromkeys(("string", "binary"), "object"),
}


def stage_dataframe(
    frame: Any, encoder: Encoder, staging: StoragePath, sharding: ShardOptions
) -> list[Staged]:
    """Write shards on the executors. Only the files of each partition's accepted attempt count."""
    task = _PartitionWriter(_columns(frame), encoder, staging, sharding)
    SparkEngine(frame.sparkSession).prepare([], [staging])
    staged = []
    # Not mapInArrow, which needs pandas. Records are encoded one at a time either way.
    for report in frame.rdd.mapPartitionsWithIndex(task.run).collect():
        if isinstance(report, TileAssetsError):
            raise report
        shards, seen = report
        encoder.merge(seen)
        staged += shards
    return staged


@dataclass(frozen=True)
class _SparkColumn:
    name: str
    dtype: str
    rank: int

    def array(self, cell: Any) -> tuple[NDArray[Any], bool]:
        """Return the cell with its column's type and rank, and whether a null became NaN."""
        items, shape = [cell], []
        for _ in range(self.rank):
            if None in items:
                raise Unstorable("is or holds a null array. Fill it, or drop the row")
            if len(lengths := set(map(len, items))) > 1:
                raise Unstorable(RAGGED)
            shape.append(max(lengths, default=0))
            items = items[0] if len(items) == 1 else [item for row in items for item in row]
        if (has_null := None in items) and not self.dtype.startswith("float"):
            raise Unstorable("is or holds a null, which only a float can be. Fill or drop it")
        if self.dtype == "object":
            items = [bytes(item) if isinstance(item, bytearray) else item for item in items]
        return np.array(items, self.dtype).reshape(shape), has_null


def _columns(frame: Any) -> list[_SparkColumn]:
    columns = []
    for field in frame.schema.fields:
        element, rank = field.dataType, 0
        while element.typeName() == "array":
            element, rank = element.elementType, rank + 1
        if element.typeName() not in _DTYPES:
            raise TileAssetsError(
                f"The column {field.name!r} is {field.dataType.simpleString()}, which an Example "
                "cannot hold. Cast it to numbers, strings or arrays of them, or drop it."
            )
        if frame.columns.count(field.name) > 1:
            raise TileAssetsError(f"Several columns are named {field.name!r}. Rename them.")
        columns.append(_SparkColumn(field.name, _DTYPES[element.typeName()], rank))
    return columns


@dataclass(frozen=True)
class _PartitionWriter:
    columns: list[_SparkColumn]
    blank: Encoder
    staging: StoragePath
    sharding: ShardOptions

    def run(self, partition: int, rows: Iterable[Any]) -> Iterator[object]:
        encoder, of = deepcopy(self.blank), f" of partition {partition}"
        with_nulls: set[str] = set()
        records = (
            self._record(row, f"record {index}{of}", with_nulls) for index, row in enumerate(rows)
        )
        try:
            shards = stage_records(records, encoder, self.staging, self.sharding, of)
        except TileAssetsError as error:
            yield error  # If raised, Spark would retry it and bury it in a Java trace.
            return
        for name in with_nulls:
            encoder.note(name, NULLS)
        yield shards, encoder

    def _record(self, row: Any, where: str, with_nulls: set[str]) -> Record:
        record = {}
        for column, cell in zip(self.columns, row, strict=True):
            try:
                record[column.name], has_null = column.array(cell)
            except Unstorable as error:
                raise error.at(where, column.name) from None
            if has_null:
                with_nulls.add(column.name)
        return record
