"""Cuts a very large Parquet footer into sections, each a footer for a few row groups.

PyArrow parses a footer whole, into about a kilobyte for each column of each row group, so a wide
file's footer can outweigh any budget. A footer is a Thrift struct in the compact protocol, with
the row groups as its field 4. We only find where those begin and end, and PyArrow parses the rest.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

_MAGIC = b"PAR1"
_ROW_GROUPS_FIELD = 4
_BYTE, _I64, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 3, 6, 7, 8, 9, 10, 12
_FIRST_READ = 1 << 20


@dataclass(frozen=True)
class Section:
    """Offsets in the file, of the row groups and of what stands before and after their list."""

    head: range
    row_groups: range
    tail: range
    count: int

    def footer(self, descriptor: int) -> bytes:
        head, row_groups, tail = (
            os.pread(descriptor, len(part), part.start)
            for part in (self.head, self.row_groups, self.tail)
        )
        return b"".join([head, bytes([0xF0 | _STRUCT]), _encoded(self.count), row_groups, tail])

    def parse(self, descriptor: int) -> pq.FileMetaData:
        size = len(footer := self.footer(descriptor)).to_bytes(4, "little")
        return pq.read_metadata(pa.BufferReader(b"".join([_MAGIC, footer, size, _MAGIC])))


def footer_size(descriptor: int, section: Section | None) -> int:
    if section:
        return len(section.footer(descriptor))
    return int.from_bytes(os.pread(descriptor, 4, os.fstat(descriptor).st_size - 8), "little")


def sections(descriptor: int, limit: int) -> list[Section]:
    """Cut a footer into sections of about `limit` bytes. Returns none if PyArrow should read it."""
    end = os.fstat(descriptor).st_size - 8
    trailer = os.pread(descriptor, 8, max(end, 0))
    start = end - int.from_bytes(trailer[:4], "little")
    if trailer[4:] != _MAGIC or start < len(_MAGIC) or end - start <= limit:
        return []
    scanner = _Scanner(descriptor, start, end)
    try:
        head = range(start, scanner.over(_to_row_groups))
        count, _ = _list_header(os.pread(descriptor, 11, head.stop), 0)
        if count < 2:
            return []
        edges = [scanner.over(lambda data, at: _list_header(data, at)[1])]
        edges += [scanner.over(_skip_struct) for _ in range(count)]
    except (IndexError, ValueError, RecursionError):
        return []
    found, first = [], 0
    for last in range(1, count + 1):
        if last == count or edges[last + 1] - edges[first] > limit:
            row_groups = range(edges[first], edges[last])
            found.append(Section(head, row_groups, range(edges[-1], end), last - first))
            first = last
    return found


class _Scanner:
    """Moves through a footer, holding little more of it than the value being passed over."""

    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self._descriptor, self._end = descriptor, end
        self._data, self._base, self._offset = b"", start, start
        self._size = _FIRST_READ

    def over(self, skip: Callable[[bytes, int], int]) -> int:
        while True:
            try:
                self._offset = self._base + skip(self._data, self._offset - self._base)
                return self._offset
            except IndexError:
                if self._base + len(self._data) >= self._end:
                    raise
                if self._data and self._base == self._offset:
                    self._size *= 4
                self._base = self._offset
                self._data = os.pread(self._descriptor, self._size, self._base)


def _to_row_groups(data: bytes, at: int) -> int:
    field = 0
    while True:
        delta, kind = divmod(data[at], 16)
        if not delta:
            raise ValueError("The fields are out of order.")
        field += delta
        if (field, kind) == (_ROW_GROUPS_FIELD, _LIST):
            return at + 1
        at = _skip(data, at + 1, kind)


def _skip_struct(data: bytes, at: int) -> int:
    while header := data[at]:
        at += 1
        if header < 16:
            at = _varint(data, at)[1]
        kind = header & 15
        # Most fields are integers, and this loop is hot. A boolean field is all in its header.
        if _BYTE < kind <= _I64:
            while data[at] > 127:
                at += 1
            at += 1
        elif kind >= _BYTE:
            at = _skip(data, at, kind)
    return at + 1


def _skip(data: bytes, at: int, kind: int) -> int:
    if kind == _STRUCT:
        return _skip_struct(data, at)
    if kind == _BINARY:
        size, at = _varint(data, at)
        return at + size
    if kind in (_LIST, _SET):
        element = data[at] & 15
        count, at = _list_header(data, at)
        for _ in range(count):
            at = _skip(data, at, element)
        return at
    if kind <= _I64:
        return at + 1 if data[at] < 128 or kind <= _BYTE else _varint(data, at)[1]
    if kind == _DOUBLE:
        return at + 8
    raise ValueError(f"Parquet has no Thrift type {kind}.")


def _list_header(data: bytes, at: int) -> tuple[int, int]:
    count = data[at] >> 4
    return _varint(data, at + 1) if count == 15 else (count, at + 1)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 127:
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
    return value | byte << shift, at + 1


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
