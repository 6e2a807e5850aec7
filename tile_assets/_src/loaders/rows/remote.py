"""Fetching only the footer and the needed columns of a remote Parquet file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

import pyarrow.parquet as pq

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.storage.backend import ChangedError
from tile_assets._src.storage.sparse_copy import SparseCopy
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.prefetch import prefetch

_TAIL_BYTES = 1 << 18


class RemoteFile:
    """A sparse local copy that has the footer at first."""

    def __init__(self, path: StoragePath, copy: SparseCopy) -> None:
        self._remote, self._copy, self.path = path, copy, copy.path

    @classmethod
    def open(cls, path: StoragePath) -> Self | None:
        """Return None for a local file, which needs no copy."""
        copy = path.sparse_copy()
        if copy is None:
            return None
        try:
            with _explained(path):
                tail_start = max(copy.size - _TAIL_BYTES, 0)
                tail = copy.fill_cached(range(tail_start, copy.size))
                footer_start = copy.size - 8 - int.from_bytes(tail[-8:-4], "little")
                if tail.endswith(b"PAR1") and footer_start < tail_start:
                    copy.fill_cached(range(max(footer_start, 0), tail_start))
        except BaseException:
            copy.close()
            raise
        return cls(path, copy)

    def close(self) -> None:
        self._copy.close()

    def fill(self, parts: Iterable[range]) -> None:
        with _explained(self._remote):
            self._copy.fill(parts)

    def fill_columns(self, group: pq.RowGroupMetaData, leaves: Iterable[int]) -> None:
        chunks = [group.column(leaf) for leaf in leaves]
        self.fill(range(chunk_start(c), chunk_start(c) + c.total_compressed_size) for c in chunks)


def prefetch_footers(paths: Iterable[StoragePath]) -> None:
    for opened in prefetch(RemoteFile.open, (path for path in paths if path.is_remote)):
        if opened:
            opened.close()


@contextmanager
def _explained(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except (ChangedError, FileNotFoundError):
        raise changed(path) from None
    except OSError as error:  # The file is not damaged.
        raise TileAssetsError(f"{error}. Check the connection and TMPDIR's room.") from error


def chunk_start(chunk: pq.ColumnChunkMetaData) -> int:
    return int(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))


def changed(path: object) -> TileAssetsError:
    return TileAssetsError(
        f"{path} has changed since it was opened. Make a new Batches to read the data as it is now."
    )
