"""A strict, streaming npz reader.

`np.load` is four times slower, allocates whatever a header declares, and cannot stream.
"""

import io
import itertools
import math
import re
import struct
import threading
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.sizes import format_sizes

ARRAY_LIMIT = 10**9
"""Bytes in an array that is read whole. The largest in TpuGraphs has 25 million."""
STREAM_LIMIT = 100 * 10**9
"""Bytes in an array that is streamed. The largest in TpuGraphs has 2.6 billion."""

_BLOCK = 1 << 19
"""Inflated bytes at a time, which stay in the CPU's cache for the checksum and what follows."""
_USUAL_HEADER_BYTES, _LAYOUT_BYTES = 128, 72
_MAX_DEFLATE_RATIO = 1032
_MAX_HEADER = 10_000
_UNSUPPORTED_FLAGS = 0b0110_0001  # Encrypted or patched.
_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")
_USUAL_HEADER = re.compile(
    rb"\{'descr': '([<>][iuf][248]|\|[iub]1)', 'fortran_order': (True|False), "
    rb"'shape': \(((?:0|[1-9]\d*)(?:,|(?:, (?:0|[1-9]\d*))+))\), \} *\n"
)
# NumPy's parser uses `ast` and `warnings`, and neither is safe across threads.
_PARSER_LOCK = threading.Lock()


class BadFileError(TileAssetsError):
    """A file's content cannot be used. The message is the cause alone, without the file's name."""


@dataclass(frozen=True)
class Member:
    """One array, opened and not yet read."""

    key: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    _blocks: Iterator[bytes]
    _head: bytes

    def read(self) -> NDArray[Any]:
        self._require_within(ARRAY_LIMIT)
        flat = np.frombuffer(b"".join((self._head, *self._blocks)), self.dtype)
        return flat.reshape(self.shape, order="F" if self.fortran_order else "C")

    def stream(self, width: int) -> Iterator[NDArray[Any]]:
        """Yield the values in stored order, as rows of `width`. The CRC is checked at the end."""
        self._require_within(STREAM_LIMIT)
        pending, row_bytes = b"", width * self.dtype.itemsize
        for block in itertools.chain([self._head], self._blocks):
            pending = pending + block if pending else block
            rows = len(pending) // row_bytes
            yield np.frombuffer(pending, self.dtype, rows * width).reshape(rows, width)
            pending = pending[rows * row_bytes :]

    def _require_within(self, limit: int) -> None:
        # An empty array can still declare an axis that nothing could iterate over.
        size = math.prod(filter(None, self.shape)) * self.dtype.itemsize
        if size > limit:
            declared, most = format_sizes(size, limit)
            raise BadFileError(f"{self.key} declares {declared}, over the limit of {most}")


class NpzFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)
        _refuse_impostor(file.read(512))
        try:
            with zipfile.ZipFile(file) as directory:
                members = directory.infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError) as error:
            raise BadFileError("it is truncated, or its zip directory is damaged") from error
        self._members = {info.filename.removesuffix(".npy"): info for info in members}

    def __contains__(self, key: str) -> bool:
        return key in self._members

    def open(self, key: str) -> Member:
        info = self._members[key]
        blocks = self._inflate(key, info)
        head = b""
        while len(head) < _MAX_HEADER + 12 and (block := next(blocks, None)) is not None:
            head += block
        start, shape, fortran_order, dtype = _parse_header(key, head)
        if dtype.hasobject:
            raise BadFileError(f"{key} is a pickled array, and pickles are never loaded")
        if dtype.kind not in "biuf":
            raise BadFileError(f"{key} holds {dtype}, not numbers")
        declared, held = math.prod(shape) * dtype.itemsize, info.file_size - start
        if declared != held or min(shape, default=0) < 0:
            raise BadFileError(
                f"the header of {key} declares shape {shape}, which is {declared:,} bytes, "
                f"but the file holds {held:,}"
            )
        return Member(key, dtype, shape, fortran_order, blocks, head[start:])

    def _inflate(self, key: str, info: zipfile.ZipInfo) -> Iterator[bytes]:
        blocks = self._stored(key, info)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            blocks = _inflated(key, blocks)
        size = crc = 0
        for block in blocks:
            size += len(block)
            if size > info.file_size:
                break
            crc = isal_zlib.crc32(block, crc)
            yield block
        if size != info.file_size:
            raise BadFileError(f"{key} is damaged: it does not hold the bytes that it declares")
        if crc != info.CRC:
            raise BadFileError(f"{key} is damaged: its CRC checksum is wrong")

    def _stored(self, key: str, info: zipfile.ZipInfo) -> Iterator[bytes]:
        usual = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not usual or info.flag_bits & _UNSUPPORTED_FLAGS:
            raise BadFileError(f"{key} is encrypted, or compressed in a way that NumPy never uses")
        damaged = f"{key} is damaged: its zip header is wrong"
        if not 0 <= info.header_offset <= self._size - _LOCAL_HEADER.size:
            raise BadFileError(damaged)
        self._file.seek(info.header_offset)
        magic, _, name_size, extra_size = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        if magic != b"PK\x03\x04" or self._file.read(name_size) != info.orig_filename.encode():
            raise BadFileError(damaged)
        start = info.header_offset + _LOCAL_HEADER.size + name_size + extra_size
        end = start + info.compress_size
        if end > self._size or info.file_size > info.compress_size * _MAX_DEFLATE_RATIO:
            raise BadFileError(f"{key} declares more data than the file holds")
        for offset in range(start, end, _BLOCK):
            self._file.seek(offset)
            yield self._file.read(min(_BLOCK, end - offset))


def npz_bytes(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Like `np.savez_compressed`, with no clock or platform in the bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for key, array in arrays.items():
            member = io.BytesIO()
            np.save(member, array)
            archive.writestr(zipfile.ZipInfo(f"{key}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def holds(path: StoragePath, arrays: Mapping[str, NDArray[Any]], *, only: bool = False) -> bool:
    """Whether an npz file has these arrays. Unless `only` is set, it may have others too."""
    errors = OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error
    with suppress(*errors), path.open("rb") as file, np.load(file) as stored:
        return (not only or len(stored) == len(arrays)) and all(
            key in stored and np.array_equal(stored[key], array, equal_nan=array.dtype.kind in "fc")
            for key, array in arrays.items()
        )
    return False


def _inflated(key: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
    inflater, size = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE), 0
    try:
        while not inflater.eof:
            # The inflater may still hold output when it has no more input.
            block = next(blocks, None) if inflater.needs_input else b""
            data = inflater.decompress(block or b"", _block_size(size))
            if block is None and not (data or inflater.eof):
                raise BadFileError(f"{key} is damaged: its compressed data ends early")
            size += len(data)
            yield data
    except igzip_lib.error as error:  # type: ignore[misc]
        raise BadFileError(f"{key} is damaged: it cannot be inflated") from error


def _block_size(inflated: int) -> int:
    """Return a size that ends the next block between two layouts, so that none is copied."""
    return _BLOCK - (inflated + _BLOCK - _USUAL_HEADER_BYTES) % _LAYOUT_BYTES


def _parse_header(key: str, head: bytes) -> tuple[int, tuple[int, ...], bool, np.dtype[Any]]:
    """Return where the data starts, and its shape, order and type."""
    if head.startswith(b"\x93NUMPY\x01\x00"):
        end = 10 + int.from_bytes(head[8:10], "little")
        if end <= min(len(head), 256) and (match := _USUAL_HEADER.fullmatch(head, 10, end)):
            shape = tuple(int(size) for size in match[3].split(b",") if size)
            return end, shape, match[2] == b"True", np.dtype(match[1].decode())
    stream = io.BytesIO(head)
    try:
        with _PARSER_LOCK, warnings.catch_warnings(action="ignore"):
            formats = np.lib.format
            read = {
                (1, 0): formats.read_array_header_1_0,
                (2, 0): formats.read_array_header_2_0,
                (3, 0): formats.read_array_header_2_0,
            }[formats.read_magic(stream)]
            shape, fortran_order, dtype = read(stream, _MAX_HEADER)
    except Exception as error:  # NumPy lets its tokenizer's and parser's errors through.
        raise BadFileError(f"{key} is damaged: its npy header cannot be read") from error
    return stream.tell(), shape, fortran_order, dtype


def _refuse_impostor(head: bytes) -> None:
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return
    if not head:
        raise BadFileError("it is empty")
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith(b"version https://git-lfs"):
        raise BadFileError("it is a Git LFS pointer, whose data `git lfs pull` fetches")
    if text.startswith(b"<"):
        raise BadFileError("it is an HTML or XML page, probably the error from a failed download")
    if head.startswith(b"\x93NUMPY"):
        raise BadFileError("it is a single npy array, not an npz archive")
    raise BadFileError("it is not an npz archive")
