"""Write a Spark DataFrame. Its executors write the shards, and report only what they wrote."""

import pickle
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from tile_assets._engines.spark import SparkEngine
from tile_assets._errors import TileAssetsError
from tile_assets._tfrecord.description import NULLS
from tile_assets._tfrecord.records import Encoder, Record
from tile_assets._tfrecord.shards import Sharding, Staged
from tile_assets._tfrecord.tensors import RAGGED, Unstorable
from tile_assets._tfrecord.writing import stage_records

_SCALARS = ("float", "double", "byte", "short", "integer", "long", "boolean", "string", "binary")


def stage_dataframe(
    frame: Any, encoder: Encoder, staging: Path, sharding: Sharding
) -> list[Staged]:
    """Spark keeps the report of one attempt at each partition, and only its files are published."""
    _check_columns(frame)
    SparkEngine(frame.sparkSession).prepare([], [staging])
    task = _PartitionWriter(encoder, staging, sharding)
    reports = frame.mapInArrow(task.run, "partition int, report binary").collect()
    staged = []
    for row in sorted(reports, key=lambda row: row["partition"]):
        report = pickle.loads(row["report"])
        if isinstance(report, TileAssetsError):
            raise report
        shards, seen = report
        encoder.merge(seen)
        staged += shards
    return staged


def _check_columns(frame: Any) -> None:
    for column in frame.schema.fields:
        element = column.dataType
        while element.typeName() == "array":
            element = element.elementType
        if element.typeName() not in _SCALARS:
            raise TileAssetsError(
                f"The column {column.name!r} is {column.dataType.simpleString()}, which an Example "
                "cannot hold. Cast it to numbers, strings or arrays of them, or drop it."
            )
        if frame.columns.count(column.name) > 1:
            raise TileAssetsError(f"Several columns are named {column.name!r}. Rename them.")


@dataclass(frozen=True)
class _PartitionWriter:
    blank: Encoder
    staging: Path
    sharding: Sharding

    def run(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        partition = TaskContext.get().partitionId()
        encoder, of = deepcopy(self.blank), f" of partition {partition}"
        report: object
        with_nulls: set[str] = set()
        try:
            records = _records(batches, of, with_nulls)
            report = stage_records(records, encoder, self.staging, self.sharding, of), encoder
            for name in with_nulls:
                encoder.note(name, NULLS)
        except TileAssetsError as error:
            report = error  # If raised, Spark would retry it and bury it in a Java trace.
        yield pa.record_batch(
            {"partition": pa.array([partition], pa.int32()), "report": [pickle.dumps(report)]}
        )


def _records(batches: Iterator[pa.RecordBatch], of: str, with_nulls: set[str]) -> Iterator[Record]:
    index = 0
    for batch in batches:
        columns = dict(zip(batch.column_names, batch.columns, strict=True))
        with_nulls.update(name for name, column in columns.items() if _has_nulls(column))
        # Converting a column whole is far quicker than cell by cell.
        plain = {n: _array(c) for n, c in columns.items() if not (c.null_count or _is_list(c.type))}
        for row in range(len(batch)):
            record = {}
            for name, column in columns.items():
                try:
                    record[name] = plain[name][row] if name in plain else _cell(column, row)
                except Unstorable as error:
                    raise error.at(f"record {index}{of}", name) from None
            yield record
            index += 1


def _has_nulls(values: pa.Array) -> bool:
    return bool(values.null_count) or (_is_list(values.type) and _has_nulls(values.flatten()))


def _cell(column: pa.Array, row: int) -> Any:
    return _array(column.slice(row, 1))[0, ...]


def _array(values: pa.Array) -> Any:
    """Nested lists as one array. A null float becomes NaN."""
    if values.null_count and not pa.types.is_floating(values.type):
        raise Unstorable("is or holds a null, which only a float can be. Fill it, or drop the row")
    if not _is_list(values.type):
        return values.to_numpy(zero_copy_only=False)
    lengths = set(values.value_lengths().to_pylist())
    if len(lengths) > 1:
        raise Unstorable(RAGGED)
    inner = _array(values.flatten())
    return inner.reshape(len(values), max(lengths, default=0), *inner.shape[1:])


def _is_list(type_: pa.DataType) -> bool:
    return bool(pa.types.is_list(type_) or pa.types.is_large_list(type_))
