"""What a set of Parquet files holds, from their footers alone."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tile_assets._src.errors import TileAssetsError, format_list, suggest
from tile_assets._src.loaders.ranges import Ranges
from tile_assets._src.loaders.rows.calendars import differs_between_calendars, has_old_calendar
from tile_assets._src.loaders.rows.casting import view
from tile_assets._src.loaders.rows.fields import Field, fields_of
from tile_assets._src.loaders.rows.footers import Section, footer_size, sections
from tile_assets._src.loaders.rows.lists import is_list, leaf_type, leaf_values
from tile_assets._src.loaders.rows.parquet_file import (
    File,
    explained,
    on_disk,
    open_parquet,
    stamp_of,
)
from tile_assets._src.loaders.rows.remote import prefetch_footers
from tile_assets._src.loaders.rows.subset import PartOfFile, Subset, TableFiles
from tile_assets._src.parquet.file_search import FolderKeys, find_files
from tile_assets._src.snapshots.stored_file import StoredFile, fetch_all
from tile_assets._src.storage.uri import Location, StoragePath

# A parsed footer holds about this much for each column of each row group, and twice for the schema.
_FOOTER_BYTES_A_CHUNK = 1000
_DIGEST_BYTES = 256_000_000
_DIGEST_BLOCK = 64 * 1024
_SIGNATURE_BYTES = 28
"""What follows the plain footer of a file that has encrypted columns."""
_WRITERS_OWN = re.compile(
    r"__index_level_\d+__|__null_dask_index__|__natural_order__|_hoodie_\w+|_change_type"
)


class Catalog:
    """The files' rows are numbered through, in file order."""

    def __init__(
        self,
        path: Location | Sequence[Location] | Sequence[StoredFile],
        memory: int = 256_000_000,
        int96_unit: str = "ns",
        numbers: Collection[str] = (),
    ) -> None:
        """`numbers` are the columns that must be read as numbers."""
        path = list(path) if isinstance(path, Iterator) else path
        self._with_unit = partial(Catalog, path, memory, numbers=numbers)
        self._int96_unit, self._int96 = int96_unit, set[str]()
        self._old_calendar: dict[str, set[StoragePath]] = defaultdict(set)
        self.features = path.features if isinstance(path, TableFiles) else frozenset()
        given = path if isinstance(path, list) else []
        stored = [file for file in given if isinstance(file, StoredFile)]
        try:
            found = {} if stored else find_files(cast(Any, path))
        except OSError as error:
            raise TileAssetsError(f"{error}. Fix that, or name the files to read.") from error
        self.all_files: list[File] = []
        found = {file.pinned(): keys for file, keys in found.items()}
        self._folders, self.is_remote = found, any(file.is_remote for file in found)
        prefetch_footers(found)
        fetch_all(stored)
        self._stored_bytes: dict[str, float] = {}
        chosen: list[tuple[int, int]] = []
        for file, keys in zip(found, _typed_keys(found.values(), numbers), strict=True):
            self._add(file, keys, None, memory)
        first = 0
        for each in stored:
            if isinstance(each, PartOfFile):
                chosen += [(first + start, first + stop) for start, stop in each.rows]
            # The row count decides what every rank reads, so the footer must be verified too.
            first += self._add(each.verified(), {}, each, memory)
        self.subset = None
        if stored and isinstance(stored[0], PartOfFile):
            self.subset = Subset(Ranges(*np.array(chosen, np.int64).reshape(-1, 2).T))
        self._chosen = repr(chosen).encode() if self.subset else b""
        self.stamps = {file.path: file.stamp for file in self.all_files}
        # A file without rows does not affect the schema, since writers often give it null types.
        self.files = [file for file in self.all_files if any(file.row_groups)] or self.all_files
        self.row_groups = [
            (file, index)
            for file in self.files
            for index, rows in enumerate(file.row_groups)
            if rows
        ]
        sizes = [file.row_groups[index] for file, index in self.row_groups]
        self.edges = np.cumsum([0, *sizes], dtype=np.int64)
        self.rows = self.subset.rows.total if self.subset else int(self.edges[-1])
        self.footer_bytes = max(file.footer_bytes for file in self.files)
        self._layouts = list({(id(f.fields), *f.keys): f for f in reversed(self.files)}.values())

    def _add(
        self,
        path: StoragePath,
        keys: dict[str, str | int | None],
        stored: StoredFile | None,
        memory: int,
    ) -> int:
        """Add a file, and return its number of rows."""
        with explained(path), on_disk(path) as (local, _), local.open("rb") as stream:
            parts = sections(stream.fileno(), _footer_limit(memory)) or (None,)
        for section in parts:
            self.all_files.append(self._describe(path, section, keys, stored))
        return sum(sum(file.row_groups) for file in self.all_files[-len(parts) :])

    def _describe(
        self,
        path: StoragePath,
        section: Section | None,
        keys: dict[str, str | int | None],
        stored: StoredFile | None,
    ) -> File:
        with open_parquet(path, section, self._int96_unit) as (parquet, descriptor, copy):
            footer, fields = parquet.metadata, fields_of(parquet.schema_arrow)
            groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
            if footer_size(descriptor, section) - footer.serialized_size == _SIGNATURE_BYTES:
                if copy:
                    copy.fill([range(path.status().size)])
                fields = {name: _unless_encrypted(parquet, each) for name, each in fields.items()}
            if self.all_files and fields == self.all_files[-1].fields:
                fields = self.all_files[-1].fields
            for name, field in fields.items():
                if copy and len(field.leaves) > 1 and not field.fault:
                    for group in groups:
                        copy.fill_columns(group, field.leaves[1:2])
                if not (field.fault or pa.types.is_primitive(field.type)):
                    sizes = (
                        _row_bytes(parquet, i, g, field) for i, g in enumerate(groups) if g.num_rows
                    )
                    self._stored_bytes[name] = max([self._stored_bytes.get(name, 0), *sizes])
                leaf = leaf_type(field.type)
                if pa.types.is_timestamp(leaf) or pa.types.is_date32(leaf):
                    is_int96 = footer.schema.column(field.leaves[0]).physical_type == "INT96"
                    if is_int96:
                        self._int96.add(name)
                    if has_old_calendar(footer.metadata or {}, is_int96=is_int96):
                        self._old_calendar[name].add(path)
            weight = footer.num_columns * (len(groups) + 2) * _FOOTER_BYTES_A_CHUNK
            rows = tuple(group.num_rows for group in groups)
            return File(
                path, section, stamp_of(path), rows, fields, keys, weight, stored, self._int96_unit
            )

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for f in self.files for name in (*f.fields, *f.keys)))

    @property
    def usual_names(self) -> list[str]:
        """Return the default columns, without one that a writer added to only some of the files."""

        def is_agreed(name: str) -> bool:
            types = {name in f.fields and f.fields[name].type for f in self._layouts}
            return len(types) == 1

        return [name for name in self.names if not _WRITERS_OWN.fullmatch(name) or is_agreed(name)]

    def for_times_in(self, names: Iterable[str]) -> "Catalog":
        """Choose a unit for INT96 times.

        They can exceed nanoseconds and have no statistics, so all are read.
        """
        if legacy := self._int96.intersection(names):
            wide = self._with_unit(int96_unit="us")
            if far := {name for name in legacy if wide._has(name, _is_beyond_nanoseconds)}:
                for name in (name for name in legacy - far if self._has(name, _has_nanoseconds)):
                    raise TileAssetsError(
                        f"Column {name!r} has nanoseconds, and {min(far)!r} has dates that only "
                        "microseconds can hold. Read them with a Batches each."
                    )
                return wide
        return self

    def require_modern_calendar(self, names: Iterable[str]) -> None:
        """Refuse dates in Spark's old calendar that are early enough to differ."""
        for name in sorted(self._old_calendar.keys() & set(names)):
            self.types(name)  # It refuses a column that cannot be read.
            for file in self.files:
                is_old = file.path in self._old_calendar[name]
                if is_old and _file_has(file, name, differs_between_calendars):
                    raise TileAssetsError(
                        f"Column {name!r} of {file.path} has dates before 1582 or times before "
                        "1900 in Spark's old calendar, which would be read wrongly. Leave out that "
                        "column, or write the file again with Spark 3.1 or later, with its rebase "
                        "modes for writing set to CORRECTED."
                    )

    def _has(self, name: str, test: Callable[[pa.Array], bool]) -> bool:
        self.types(name)
        return any(_file_has(file, name, test) for file in self.files)

    def types(self, name: str) -> dict[pa.DataType, StoragePath]:
        """Return the types that a column has, each with one file that has that type."""
        types = {}
        for file in self._layouts:
            if field := file.fields.get(name):
                if field.fault:
                    raise TileAssetsError(
                        f"Column {name!r} of {file.path} {field.fault}, and cannot be read. Name "
                        "the others in columns, or write it as plain columns."
                    )
                types[field.type] = file.path
            elif name in file.keys:
                numbered = any(isinstance(other.keys.get(name), int) for other in self.files)
                types[pa.int64() if numbered else pa.string()] = file.path
            elif name in self.names:
                raise TileAssetsError(
                    f"{file.path} has no column {name!r}, which other files have. "
                    "Leave out that column or that file."
                )
            elif inner := [each for each in self.names if each.startswith(f"{name}.")]:
                raise TileAssetsError(
                    f"Column {name!r} of {file.path} is a struct. Name its fields: "
                    f"{format_list(inner)}."
                )
            else:
                raise TileAssetsError(
                    f"There is no column {name!r} in {file.path}.{suggest(str(name), self.names)} "
                    f"The columns are {format_list(self.names)}."
                )
        return types

    def stored_bytes(self, name: str) -> float:
        """Estimate the bytes of one row of a list or text column, in its heaviest row group."""
        return self._stored_bytes.get(name, 8)

    def chunks(self, name: str, rows: int) -> Generator[pa.Array, None, None]:
        """Yield one column, from the first row to the last."""
        for file in self.files:
            yield from _file_chunks(file, name, rows)

    @cached_property
    def stamp(self) -> str:
        """Return a value that stays the same while these files are untouched. It reads nothing."""
        return hashlib.sha256(repr(self.stamps).encode() + self._chosen).hexdigest()[:32]

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    @cached_property
    def digest(self) -> str:
        """Return a value that is the same for a copy.

        Of large data, it hashes the footers and a sample.
        """
        digest = hashlib.sha256(self._chosen)
        files = {file.path: file for file in self.files}.values()
        stride = _DIGEST_BLOCK * -(-sum(file.stamp[0] for file in files) // _DIGEST_BYTES)
        # Whichever columns are asked for, a key that looks like a number is hashed as one.
        keys = dict(zip(self._folders, _typed_keys(self._folders.values(), None), strict=True))
        for file in files:
            size = file.stamp[0]
            digest.update(repr((size, keys.get(file.path, {}))).encode())
            with on_disk(file.check_unchanged()) as (local, copy), local.open("rb") as stream:
                stream.seek(-8, os.SEEK_END)
                footer = size - 8 - int.from_bytes(stream.read(4), "little")
                offsets = (*range(0, footer, stride), *range(footer, size, _DIGEST_BLOCK))
                if copy:
                    copy.fill(range(offset, offset + _DIGEST_BLOCK) for offset in offsets)
                for offset in offsets:
                    digest.update(os.pread(stream.fileno(), _DIGEST_BLOCK, offset))
        return digest.hexdigest()[:32]


def _file_chunks(file: File, name: str, rows: int) -> Generator[pa.Array, None, None]:
    with file.open() as opened:
        for index in np.flatnonzero(file.row_groups).tolist():
            for _, (column,) in opened.chunks(index, [name], rows):
                yield column


def _file_has(file: File, name: str, test: Callable[[pa.Array], bool]) -> bool:
    with closing(_file_chunks(file, name, 65_536)) as chunks:
        return any(test(leaf_values(chunk)) for chunk in chunks)


def _footer_limit(memory: int) -> int:
    """Return the most footer bytes to parse at once.

    A parsed footer is about ten times as large.
    """
    return max(2_000_000, memory // 50)


def _unless_encrypted(parquet: pq.ParquetReader, field: Field) -> Field:
    """Raise if a column is encrypted. It tries a read, since asking for metadata aborts Python."""
    groups = range(parquet.num_row_groups)
    try:
        next(parquet.iter_batches(1, groups, field.leaves, use_threads=False), None)
    except OSError:
        return replace(field, fault="is encrypted")
    return field


def _is_beyond_nanoseconds(times: pa.Array) -> bool:
    if not (pa.types.is_timestamp(times.type) and times.type.unit == "us"):
        return False
    return bool((pc.max(pc.abs(times.cast(pa.int64()))).as_py() or 0) >= 2**63 // 1000)


def _has_nanoseconds(times: pa.Array) -> bool:
    return bool((view(times.drop_null().cast(pa.int64())) % 1000).any())


def _row_bytes(
    parquet: pq.ParquetReader, index: int, group: pq.RowGroupMetaData, field: Field
) -> float:
    chunk, leaf = group.column(field.leaves[-1]), leaf_type(field.type)
    if len(field.leaves) > 1:  # A sparse vector takes its whole size.
        sizes = parquet.read_row_group(index, field.leaves[1:2], use_threads=False)[0]
        while sizes.type.num_fields:
            sizes = pc.list_flatten(sizes) if is_list(sizes.type) else sizes.flatten()[0]
        return float(
            8 * max(chunk.num_values, (pc.max(sizes).as_py() or 0) * len(sizes)) / group.num_rows
        )
    if pa.types.is_primitive(leaf):
        return float(chunk.num_values * max(leaf.bit_width // 8, 1) / group.num_rows)
    size = chunk.total_uncompressed_size
    # A dictionary hides how long the values are, and the extremes give a hint.
    if chunk.physical_type == "BYTE_ARRAY" and chunk.is_stats_set and chunk.statistics.has_min_max:
        longest = max(len(chunk.statistics.min_raw), len(chunk.statistics.max_raw))
        size = max(size, longest * chunk.num_values)
    return float((size + 8 * chunk.num_values) / group.num_rows)


def _typed_keys(
    folders: Iterable[FolderKeys], numbers: Collection[str] | None
) -> list[dict[str, str | int | None]]:
    """Give partition keys their types.

    A key is a number if all its values are written as numbers are.

    Among `numbers`, it is enough that they stay apart. With None, that they look like numbers.
    """
    folders, values = list(folders), defaultdict[str, set[str]](set)
    for keys in folders:
        for key, text in keys.items():
            values[key] |= set() if text is None else {text}

    def is_number(key: str, texts: set[str]) -> bool:
        if not all(re.fullmatch(r"-?[0-9]{1,18}", text) for text in texts):
            return False
        written = {str(int(text)) for text in texts}
        return (
            numbers is None or written == texts or (key in numbers and len(written) == len(texts))
        )

    numeric = {key for key, texts in values.items() if is_number(key, texts)}
    return [
        {key: int(text) if text and key in numeric else text for key, text in keys.items()}
        for keys in folders
    ]
