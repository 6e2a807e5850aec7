"""Arrays made from a shard's tables, kept on this machine's disk so that reading one is a copy.

A cache file holds a record of arrays for each graph, then a JSON index, then a trailer. The trailer
has a checksum, which `.npy` files lack.

It is read with `pread`, and not mapped into memory, so that it does not count against `memory`.
For tile's train split, in three runs each, a map made an epoch no faster (0.31 s against 0.26 s).
It doubled the peak resident memory (902 MB against 444 MB).
"""

import json
import math
import os
import resource
import struct
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.storage.object_cache import cache_folder, use_cached, writing_cached
from tile_assets._src.utils.numbers import Arrays, Ints


class Streamed(NamedTuple):
    """An array that is written in parts, since it may not fit in memory."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    parts: Iterable[NDArray[Any]]

    def whole(self) -> NDArray[Any]:
        flat = [np.zeros(0, self.dtype), *(part.reshape(-1) for part in self.parts)]
        return np.concatenate(flat).reshape(self.shape)


Records = Iterable[tuple[str, Mapping[str, NDArray[Any] | Streamed]]]
"""By file id. All have the same names."""

_TRAILER = struct.Struct("<QI")  # The index's offset, and the checksum of all before the trailer.
_BYTES_PER_READ = 8192
"""Copying this much costs about as much as a system call."""
_PART_BYTES = 4 << 20
_OPEN_FILES = min(abs(resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 4, 1024) or 1024
_Version = tuple[str, str]
"""A file's path and signature."""
_Checked = tuple[_Version, dict[str, "_Record"]]


class CacheError(TileAssetsError):
    pass


class _Place(NamedTuple):
    """Where an array is in its record."""

    name: str
    start: int
    size: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _Record(NamedTuple):
    start: int
    size: int
    places: list[_Place]
    sizes: tuple[int, ...]


class _Descriptor:
    """It is closed when nothing uses it, so one thread may drop it while another reads."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class CachedArrays:
    def __init__(
        self, key: str, make: Callable[[], Records], per_config: Sequence[str] = ()
    ) -> None:
        """`key` names all that the arrays depend on. `per_config` have a row for each config."""
        self._name, self._make, self.per_config = f"{key}.arrays", make, per_config
        self._version: _Version | None = None
        self._records: dict[str, _Record] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_version": None, "_records": {}}  # It may go to another machine.

    def read(self, file_id: str, configs: Ints | None = None) -> Arrays:
        """Return one record.

        `configs` selects rows of the arrays that have a row for each config.
        """
        file, (first, size, places, _) = self._open(), self._record(file_id)
        if configs is not None and size > _BYTES_PER_READ * len(configs):
            return {
                at.name: _picked(file, first, at, configs if at.name in self.per_config else None)
                for at in places
            }
        content = np.empty(size, np.uint8)
        _fill(file, [content.data], first, size)
        record: Arrays = {
            name: np.ndarray(shape, dtype, content, at) for name, at, _, dtype, shape in places
        }
        for name in () if configs is None else self.per_config:
            record[name] = record[name].take(configs, 0)  # type: ignore[arg-type]
        return record

    def read_in_parts(self, file_id: str) -> Iterator[Arrays]:
        """Yield a record once for each run of its configs, and at least once."""
        file, (first, size, places, _) = self._open(), self._record(file_id)
        if size <= _PART_BYTES:
            yield self.read(file_id)
            return
        own = [at for at in places if at.name in self.per_config]
        shared = {at.name: _picked(file, first, at, None) for at in places if at not in own}
        configs = own[0].shape[0]
        step = max(1, configs * _PART_BYTES // size)
        for start in range(0, configs, step):
            count = min(step, configs - start)
            yield shared | {
                at.name: _picked(file, first, _run(at, start, count), None) for at in own
            }

    def read_or_compute(self, file_id: str, choose: Callable[[int], Ints] | None = None) -> Arrays:
        """Like `read`, but it also works on a machine where the cache cannot be written.

        `choose` gives the configs, from their number.
        """
        try:
            self._open()
        except CacheError:
            record = _whole(next(record for name, record in self._make() if name == file_id))
            if choose:
                configs = choose(len(record[self.per_config[0]]))
                record |= {name: record[name][configs] for name in self.per_config}
            return record
        counts = (at.shape[0] for at in self._records[file_id].places if at.name in self.per_config)
        return self.read(file_id, choose(next(counts)) if choose else None)

    def size(self, file_id: str) -> int:
        return self._record(file_id).size

    @staticmethod
    def concatenated(caches: Sequence["CachedArrays"], file_ids: Iterable[str]) -> Arrays:
        """Concatenate records of the same types, reading every byte straight into its place."""
        records = [each._record(name) for each, name in zip(caches, file_ids, strict=True)]
        edges = np.cumsum([(0,) * len(records[0].sizes), *(each.sizes for each in records)], axis=0)
        arrays, parts = {}, []
        for (name, _, _, dtype, shape), ends in zip(
            records[0].places, edges.T.tolist(), strict=True
        ):
            content = np.empty(ends[-1], np.uint8)
            arrays[name], view = content.view(dtype).reshape(-1, *shape[1:]), content.data
            parts.append([view[start:end] for start, end in pairwise(ends)])
        for each, record, *targets in zip(caches, records, *parts, strict=True):
            _fill(each._open(), targets, record.start, record.size)
        return arrays

    def _record(self, file_id: str) -> _Record:
        if not self._records:
            self._open()
        return self._records[file_id]

    def _open(self) -> _Descriptor:
        while True:
            if self._version:
                try:
                    return _opened(self._version)
                except FileNotFoundError:
                    pass
            try:
                path = use_cached(cache_folder() / self._name)
                if not (found := _checked(path)):
                    with path.with_suffix(".lock").lock():
                        found = _checked(path) or self._written(path)
            except OSError as error:
                raise CacheError(
                    f"The graphs' arrays cannot be cached: {error}. Set TILE_ASSETS_CACHE to a "
                    "folder of yours on a local disk that has room."
                ) from error
            self._version, self._records = found or (None, {})

    def _written(self, path: LocalPath) -> _Checked | None:
        with writing_cached(path) as draft, draft.open("wb") as file:
            checksum, offset = 0, 0
            for piece in _pieces(self._make(), file):
                offset, checksum = file.tell(), crc32(piece, checksum)
                file.write(piece)
            file.write(_TRAILER.pack(offset, checksum))
        pa.default_memory_pool().release_unused()
        return _checked(path)


class ComputedArrays(CachedArrays):
    """Records that are made at once, and stay in memory."""

    def __init__(self, make: Callable[[], Records], per_config: Sequence[str]) -> None:
        super().__init__("", make, per_config)
        self._held = {file_id: _whole(record) for file_id, record in make()}

    def read(self, file_id: str, configs: Ints | None = None) -> Arrays:
        record = self._held[file_id]
        chosen = () if configs is None else self.per_config
        return record | {name: record[name][configs] for name in chosen}

    def size(self, file_id: str) -> int:
        return sum(values.nbytes for values in self._held[file_id].values())

    @staticmethod
    def concatenated(caches: Sequence[CachedArrays], file_ids: Iterable[str]) -> Arrays:
        return joined([each.read(name) for each, name in zip(caches, file_ids, strict=True)])


def joined(records: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([each[name] for each in records]) for name in records[0]}


def _whole(record: Mapping[str, NDArray[Any] | Streamed]) -> Arrays:
    return {name: a.whole() if isinstance(a, Streamed) else a for name, a in record.items()}


def _pieces(records: Records, file: BinaryIO) -> Iterator[Any]:
    index = {}
    for file_id, record in records:
        # The widest types first, so that each array is aligned.
        arrays = sorted(record.items(), key=lambda item: -item[1].dtype.itemsize)
        index[file_id] = file.tell(), [(name, a.dtype.str, a.shape) for name, a in arrays]
        for _, array in arrays:
            for part in array.parts if isinstance(array, Streamed) else [array]:
                yield np.ascontiguousarray(part).reshape(-1).view(np.uint8)
    yield json.dumps(index).encode()


def _fill(file: _Descriptor, targets: Sequence[memoryview], start: int, size: int) -> None:
    if os.preadv(file.number, targets, start) == size:
        return
    for target in targets:  # One call gives at most 2 GB.
        while target:
            if not (count := os.preadv(file.number, [target], start)):
                raise CacheError(
                    f"A file in {cache_folder()} was cut short while in use. Run again."
                )
            target, start = target[count:], start + count


def _run(place: _Place, first: int, count: int) -> _Place:
    """Return the place of some consecutive rows."""
    size = place.size // place.shape[0]
    start, shape = place.start + first * size, (count, *place.shape[1:])
    return place._replace(start=start, size=count * size, shape=shape)


def _picked(file: _Descriptor, first: int, place: _Place, configs: Ints | None) -> NDArray[Any]:
    if configs is None or place.size <= _BYTES_PER_READ * len(configs):
        content = np.empty(place.size, np.uint8)
        _fill(file, [content.data], first + place.start, place.size)
        whole = content.view(place.dtype).reshape(place.shape)
        return whole if configs is None else whole.take(configs, 0)
    size = place.size // place.shape[0]
    starts = (first + place.start + configs * size).tolist()
    rows = b"".join([os.pread(file.number, size, start) for start in starts])
    return np.ndarray((len(configs), *place.shape[1:]), place.dtype, rows)


@lru_cache(_OPEN_FILES)
def _opened(version: _Version) -> _Descriptor:
    """Open a file. Raises FileNotFoundError also if it is no longer the file that was checked."""
    file = _Descriptor(version[0])
    if LocalPath(version[0]).status().signature != version[1]:
        raise FileNotFoundError
    return file


def _checked(path: LocalPath) -> _Checked | None:
    """Return a file's version and index, or None if it is missing or damaged."""
    with suppress(FileNotFoundError):
        return _read_index((str(path), path.status().signature))
    return None


@lru_cache(1024)
def _read_index(version: _Version) -> _Checked | None:
    with open(version[0], "rb") as file:
        if (end := os.fstat(file.fileno()).st_size - _TRAILER.size) <= 0:
            return None
        checksum, block = 0, memoryview(bytearray(1 << 18))
        while count := file.readinto(block[: end - file.tell()]):
            checksum = crc32(block[:count], checksum)
        offset, expected = _TRAILER.unpack(file.read())
        if checksum != expected:
            return None
        try:
            index = json.loads(os.pread(file.fileno(), end - offset, offset))
        except (ValueError, OverflowError, OSError):
            return None
    return version, {file_id: _laid_out(*entry) for file_id, entry in index.items()}


def _laid_out(start: int, arrays: Iterable[tuple[str, str, list[int]]]) -> _Record:
    places, end = [], 0
    for name, code, shape in arrays:
        size = math.prod(shape) * (dtype := np.dtype(code)).itemsize
        places.append(_Place(sys.intern(name), end, size, dtype, tuple(shape)))
        end += size
    return _Record(start, end, places, tuple(place.size for place in places))
