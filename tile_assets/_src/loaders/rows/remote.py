"""Parts of a Parquet object, fetched into a sparse local file that PyArrow reads as any other."""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow.parquet as pq

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.client import ChangedError
from tile_assets._src.storage.files import digest, signature
from tile_assets._src.storage.object_cache import mirrored, mirroring
from tile_assets._src.utils.machine import spill_folder

_TAIL = 1 << 18
_GAP = 1 << 18
"""A gap of fewer bytes costs less to fetch than a request does."""


def footer_of(path: BucketPath) -> Path:
    """The object's end, with all of its footer. It is kept, since each row group needs it."""
    size = (stat := path.stat()).st_size
    if not mirrored(name := f"{digest(str(path), signature(stat))}.footer").exists():
        tail = b"".join(
            piece for _, piece in path.pieces(stat, [range(max(size - _TAIL, 0), size)])
        )
        start = size - 8 - int.from_bytes(tail[-8:-4], "little") if tail.endswith(b"PAR1") else size
        rest = path.pieces(stat, [range(max(start, 0), size - len(tail))])
        with mirroring(name) as draft:
            draft.write_bytes(b"".join([*(piece for _, piece in rest), tail]))
    return mirrored(name)


class PartialCopy:
    """It has the footer at first. Closing it frees its room."""

    def __init__(self, remote: BucketPath) -> None:
        self._remote, self._stat = remote, remote.stat()
        tail = self._guarded(lambda: footer_of(remote).read_bytes())
        self._file = tempfile.NamedTemporaryFile(dir=spill_folder())  # noqa: SIM115
        self.path = Path(self._file.name)
        os.pwrite(self._file.fileno(), tail, self._stat.st_size - len(tail))
        self._filled = [range(self._stat.st_size - len(tail), self._stat.st_size)]

    def close(self) -> None:
        self._file.close()

    def fill(self, parts: Iterable[range]) -> None:
        wanted: list[range] = []
        for part in sorted(parts, key=lambda part: part.start):
            part = range(part.start, min(part.stop, self._stat.st_size))
            if part and not any(
                had.start <= part.start and part.stop <= had.stop for had in self._filled
            ):
                if wanted and part.start - wanted[-1].stop < _GAP:
                    part = range(wanted[-1].start, max(wanted.pop().stop, part.stop))
                wanted.append(part)

        def fetch() -> bytes:
            for offset, piece in self._remote.pieces(self._stat, wanted):
                self._file.seek(offset)
                self._file.write(piece)
            self._file.flush()
            return b""

        self._guarded(fetch)
        self._filled += wanted

    def fill_columns(self, group: pq.RowGroupMetaData, leaves: Iterable[int]) -> None:
        chunks = [group.column(leaf) for leaf in leaves]
        self.fill(range(chunk_start(c), chunk_start(c) + c.total_compressed_size) for c in chunks)

    def _guarded(self, fetch: Callable[[], bytes]) -> bytes:
        try:
            return fetch()
        except (ChangedError, FileNotFoundError):
            raise changed(self._remote) from None
        except OSError as error:  # The file is not to blame.
            raise TileAssetsError(f"{error}. Check the connection and TMPDIR's room.") from error


def chunk_start(chunk: pq.ColumnChunkMetaData) -> int:
    return int(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))


def changed(path: object) -> TileAssetsError:
    return TileAssetsError(
        f"{path} has changed since it was opened. Make a new Batches to read the data as it is now."
    )
