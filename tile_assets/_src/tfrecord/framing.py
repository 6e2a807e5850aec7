"""The TFRecord container: each record is a length, its checksum, the data and its checksum."""

import io
import struct
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from google_crc32c import value as _crc32c
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.backend import ChangedError
from tile_assets._src.storage.uri import StoragePath

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
FRAME_BYTES = _HEADER.size + _CHECKSUM.size
_BUFFER = 1 << 18


def _masked(crc: Any) -> Any:
    """Mask a CRC as TFRecord does. It takes one number, or an array of uint32."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> int:
    return int(_masked(_crc32c(data)))


def _header(length: int) -> bytes:
    return _HEADER.pack(length, _checksum(length.to_bytes(8, "little")))


def frame(data: bytes) -> tuple[bytes, bytes, bytes]:
    """Return a record's parts, which are not joined because the data may be huge."""
    return _header(len(data)), data, _CHECKSUM.pack(_checksum(data))


def frame_rows(count: int, parts: list[bytes | NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Frame records of one length. A part is shared bytes, or a matrix with a row for each."""
    blocks = [np.frombuffer(p, np.uint8) if isinstance(p, bytes) else p for p in parts]
    length = sum(block.shape[-1] for block in blocks)
    frames = np.empty((count, FRAME_BYTES + length), np.uint8)
    end = 0
    for block in (np.frombuffer(_header(length), np.uint8), *blocks):
        start, end = end, end + block.shape[-1]
        frames[:, start:end] = block
    crcs = np.fromiter(map(_crc32c, frames[:, _HEADER.size : end]), np.uint32, count)
    frames[:, end:].view("<u4")[:, 0] = _masked(crcs)
    return frames


def damaged(path: StoragePath, offset: int, cause: str) -> TileAssetsError:
    return TileAssetsError(
        f"{path}: {cause} at offset {offset}. If it is a TFRecord file, copy it again or write it "
        "again, with `tile-assets export --replace` for an export."
    )


def is_sound(path: StoragePath) -> bool:
    with suppress(TileAssetsError):
        deque(read_frames(path), maxlen=0)
        return True
    return False


def rewritten(path: StoragePath) -> TileAssetsError:
    return TileAssetsError(
        f"{path} was written again while it was being read, and two versions never mix. Open it "
        "again for the new records. While a job reads a folder, write or export to another."
    )


@contextmanager
def _opened(path: StoragePath, version: str | None) -> Iterator[BinaryIO]:
    try:
        with path.open_version(version) as file:
            yield file
    except (FileNotFoundError, ChangedError):
        raise rewritten(path) from None


def read_frames(path: StoragePath, version: str | None = None) -> Iterator[tuple[int, bytes]]:
    """Yield each record's data and its uncompressed offset. The file must have this `version`."""
    with _opened(path, version) as file:
        stream = io.BufferedReader(_Inflated(file), _BUFFER) if _is_compressed(file) else file
        offset = 0
        try:
            while header := stream.read(_HEADER.size):
                if len(header) < _HEADER.size:
                    raise EOFError
                length, checksum = _HEADER.unpack(header)
                if checksum != _checksum(header[:8]):
                    raise damaged(path, offset, "bad checksum for the length of the record")
                data, footer = stream.read(length), stream.read(_CHECKSUM.size)
                if len(footer) < _CHECKSUM.size:
                    raise EOFError
                if _CHECKSUM.unpack(footer)[0] != _checksum(data):
                    raise damaged(path, offset, "bad checksum for the record")
                yield offset, data
                offset += FRAME_BYTES + length
        except EOFError:
            raise damaged(path, offset, "the file is cut short in the record") from None
        except zlib.error:
            raise damaged(path, offset, "bad compressed data in or after the record") from None


def _is_compressed(file: BinaryIO) -> bool:
    start = file.read(_HEADER.size)
    file.seek(0)
    # A plain record's length can begin with the same bytes as a compressed file.
    is_plain = start == _header(int.from_bytes(start[:8], "little"))
    is_zlib = start[:1] == b"\x78" and int.from_bytes(start[:2]) % 31 == 0
    return not is_plain and (is_zlib or start.startswith(b"\x1f\x8b"))


class _Inflated(io.RawIOBase):
    """A gzip or a zlib stream: TensorFlow writes both, and `gzip` reads only one."""

    _EITHER_HEADER = zlib.MAX_WBITS | 32

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._inflater = zlib.decompressobj(self._EITHER_HEADER)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._inflater.eof:
                if not (packed := self._inflater.unused_data or self._file.read(_BUFFER)):
                    return 0
                self._inflater = zlib.decompressobj(self._EITHER_HEADER)
            else:
                packed = self._inflater.unconsumed_tail or self._file.read(_BUFFER)
            if data := self._inflater.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not packed and not self._inflater.eof:
                raise EOFError
