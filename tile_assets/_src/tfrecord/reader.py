"""Follow a plan with NumPy."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.tfrecord import parser, union
from tile_assets._src.tfrecord.description import Feature
from tile_assets._src.tfrecord.folders import Piece, RecordSource
from tile_assets._src.tfrecord.framing import FRAME_BYTES, damaged, read_frames
from tile_assets._src.tfrecord.mixing import Mix, Schedule
from tile_assets._src.tfrecord.records import Record, numpy_type, restore


def read_plan(plan: Mix) -> Iterator[Record]:
    if plan.schedule is not None:
        return _mixed(plan, plan.schedule)
    if plan.renames is not None:
        return _chained(plan, plan.renames)
    return _records(plan.sources[0], plan.shares[0])


def files_matching(pattern: StoragePath) -> list[StoragePath]:
    """Return the one file, or the files that a pattern matches. A folder gives no files."""
    matches: Sequence[StoragePath] = pattern.expand()[1]
    return [path for path in matches if path.is_file()]


def read_as_stored(paths: list[StoragePath]) -> Iterator[Record]:
    versions = {path: path.status().version for path in paths}
    return (
        _decode(path, offset, data, None)
        for path, version in versions.items()
        for offset, data in read_frames(path, version)
    )


def piece_frames(piece: Piece) -> Iterator[tuple[int, bytes]]:
    """Yield a piece's records.

    It also detects a file cut between records, which no checksum shows.
    """
    count = end = 0
    for offset, data in read_frames(piece.path, piece.version):
        if count == piece.shard.records:
            raise damaged(piece.path, offset, f"more than the {count:,} described records, from")
        if count == piece.stop:
            return
        if count >= piece.start:
            yield offset, data
        count, end = count + 1, offset + FRAME_BYTES + len(data)
    if count < piece.shard.records:
        cause = f"the file is cut short after {count:,} of {piece.shard.records:,} records,"
        raise damaged(piece.path, end, cause)


def _records(source: RecordSource, share: range) -> Iterator[Record]:
    for piece in source.pieces(share):
        for offset, data in piece_frames(piece):
            yield _decode(piece.path, offset, data, source.description.features)


def _decode(
    path: StoragePath, offset: int, data: bytes, features: dict[str, Feature] | None
) -> Record:
    try:
        lists = parser.decode(data)
        return lists if features is None else restore(lists, features)
    except ValueError as error:
        way_out = (
            "Read it with the program that wrote it, or with tf.data.TFRecordDataset"
            if features is None
            else "Restore the description that was written with it, or read it by its file name"
        )
        raise TileAssetsError(
            f"{path}: the record at offset {offset} is intact, but is not a usable "
            f"tf.train.Example or SequenceExample ({error}). {way_out}."
        ) from None


def _mixed(plan: Mix, schedule: Schedule) -> Iterator[Record]:
    def endless(source: RecordSource, share: range) -> Iterator[Record]:
        fit = union.fit(source, plan.sources, plan.features)
        columns = {name: np.array(positions) for name, positions in fit.columns.items()}
        while True:
            for record in _records(source, share):
                for name, positions in columns.items():
                    values = record[name]
                    spare = _blank(plan.features[name], (*values.shape[:-1], 1))
                    record[name] = np.concatenate([values, spare], axis=-1)[..., positions]
                for name, feature in fit.dummies.items():
                    record[name] = _blank(feature, union.dummy_shape(feature))
                record |= {name: np.float32(value) for name, value in fit.multipliers.items()}
                yield {name: record[name] for name in plan.features}

    streams = list(map(endless, plan.sources, plan.shares))
    for turn in schedule:
        yield next(streams[turn])


def _blank(feature: Feature, shape: tuple[int, ...]) -> Any:
    value = {"string": "", "bytes": b""}.get(feature.type, 0)
    return np.full(shape, value, numpy_type(feature))[()]


def _chained(plan: Mix, renames: list[dict[str, str]]) -> Iterator[Record]:
    streams = zip(*map(_records, plan.sources, plan.shares), strict=True)
    for index, parts in enumerate(streams, plan.shares[0].start):
        record: Record = {}
        for source, names, part in zip(plan.sources, renames, parts, strict=True):
            for name, value in part.items():
                if not _is_same(record.setdefault(names[name], value), value):
                    raise TileAssetsError(f"Record {index}: {union.mismatch(source, name)}")
            record[union.multiplier(source)] = np.float32(1)
        yield {name: record[name] for name in plan.features}


def _is_same(first: Any, second: Any) -> bool:
    if first is second or isinstance(first, str | bytes):
        return bool(first is second or first == second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
