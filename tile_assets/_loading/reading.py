"""Decodes the rows of windows, a few columns and a few thousand rows at a time.

PyArrow holds a page of every column that it reads, and cannot start inside a row group. So
columns are read in bands, and each row group is passed over once for all the windows that need it.
"""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tile_assets._engines.local import available_cores
from tile_assets._errors import TileAssetsError
from tile_assets._loading import lists
from tile_assets._loading.catalog import Catalog, File, OpenFile
from tile_assets._loading.constants import Constants
from tile_assets._loading.holding import Held, Parked, Tile, parking
from tile_assets._loading.outputs import Dense, Output, Source
from tile_assets._loading.plan import Window

_MOST_THREADS = 4
_THREAD_BYTES = 8_000_000
_CHUNK_ROWS = 16_384
_BAND_COLUMNS = 64
# What a column's reader holds at most, with the usual 1 MB pages: a page and a dictionary.
_PAGE_BYTES = 2_000_000
_READER_BYTES = 50_000
# Up to this many windows, decoding a pool once for each is no slower than parking it.
_REREAD_WINDOWS = 2


class _Piece(NamedTuple):
    """Rows of one row group, and where they go."""

    start: int
    stop: int
    target: Held | Parked
    row: int


class Reader:
    def __init__(self, catalog: Catalog, outputs: Sequence[Output], budget: int) -> None:
        self._catalog, self._outputs = catalog, outputs
        footer = catalog.footer_bytes
        self._threads = max(
            1, min(_MOST_THREADS, available_cores(), budget // (_THREAD_BYTES + footer))
        )
        self._thread_bytes = max(budget // self._threads - footer, _THREAD_BYTES // 2)
        self._footers: dict[File, pq.FileMetaData] = {}
        self._lock = threading.Lock()
        self._constants = Constants()

    def fill(self, pool: Sequence[Window], held: Held) -> Generator[Window, None, None]:
        """Yield each window while `held` has its rows."""
        if len(pool) <= _REREAD_WINDOWS:
            for window in pool:
                held.clear(window.rows.total)
                self._read([window], [held])
                yield window
            return
        with parking(len(pool)) as parked:
            self._read(pool, parked)
            for window, rows in zip(pool, parked, strict=True):
                held.clear(window.rows.total)
                rows.move_to(held)
                yield window

    def _read(self, windows: Sequence[Window], targets: Sequence[Held | Parked]) -> None:
        edges = self._catalog.edges
        pieces = defaultdict(list)
        for window, target in zip(windows, targets, strict=True):
            row = 0
            rows = window.rows
            for start, stop in zip(rows.starts.tolist(), rows.stops.tolist(), strict=True):
                while start < stop:
                    group = int(np.searchsorted(edges, start, "right")) - 1
                    base, end = int(edges[group]), min(stop, int(edges[group + 1]))
                    pieces[group].append(_Piece(start - base, end - base, target, row))
                    row, start = row + end - start, end
        groups = sorted(pieces)
        if self._threads == 1:
            # Another thread would have a heap of its own, and not reuse what this one has freed.
            for group in groups:
                self._read_row_group(group, pieces[group])
            return
        # The threads end before a batch is handed out, so the caller is free to fork.
        with ThreadPoolExecutor(self._threads) as threads:
            list(threads.map(self._read_row_group, groups, map(pieces.get, groups)))

    def _read_row_group(self, group: int, pieces: list[_Piece]) -> None:
        file, index = self._catalog.row_groups[group]
        pieces.sort(key=lambda piece: piece.start)
        with file.open(self._footer(file)) as opened:
            for output in self._outputs:
                column = 0
                for band in self._bands(output, file.row_groups[index]):
                    self._read_band(opened, index, output, band, column, pieces)
                    column += sum(source.width for source in band)
        file.check_unchanged()

    def _footer(self, file: File) -> pq.FileMetaData:
        """Row groups are read in file order, so a footer for each thread is enough to keep."""
        with self._lock:
            if file not in self._footers:
                if len(self._footers) >= self._threads:
                    del self._footers[next(iter(self._footers))]
                with file.open() as opened:
                    self._footers[file] = opened.parquet.metadata
            return self._footers[file]

    def _bands(self, output: Output, rows: int) -> Iterator[list[Source]]:
        """As many columns as half of a thread's memory has room for the pages of."""
        band: list[Source] = []
        size = 0.0
        for source in output.sources:
            pages = _READER_BYTES + min(rows * source.stored_bytes, _PAGE_BYTES)
            if band and (size + pages > self._thread_bytes / 2 or len(band) == _BAND_COLUMNS):
                yield band
                band, size = [], 0
            band.append(source)
            size += pages
        yield band

    def _read_band(
        self,
        opened: OpenFile,
        row_group: int,
        output: Output,
        band: list[Source],
        column: int,
        pieces: list[_Piece],
    ) -> None:
        # A value is held as read, as Arrow's, and as ours.
        row_bytes = 3 * sum(source.stored_bytes for source in band) + 1
        rows = max(1, int(min(_CHUNK_ROWS, pieces[-1].stop, self._thread_bytes / 2 / row_bytes)))
        waiting = pieces[::-1]
        stop = 0
        constants = self._constants.among(opened, row_group, (source.name for source in band))
        names = [source.name for source in band if source.name not in constants]
        with closing(opened.chunks(row_group, names, rows)) as chunks:
            for count, arrays in chunks:
                start, stop = stop, stop + count
                if waiting[-1].start >= stop:
                    continue
                try:
                    tile = _tile(
                        output, band, constants | dict(zip(names, arrays, strict=True)), count
                    )
                except TileAssetsError as error:
                    raise TileAssetsError(f"{opened.file.path}: {error}") from None
                for target, row, rows_of_target in _divide(tile, start, waiting):
                    target.put(output.name, row, column, rows_of_target)
                if not waiting:
                    return
        raise TileAssetsError(
            f"{opened.file.path} has fewer rows than its footer says. Replace the file."
        )


def _divide(
    tile: Tile, start: int, waiting: list[_Piece]
) -> Iterator[tuple[Held | Parked, int, Tile]]:
    """Each target's rows of a tile, and where they go. Finished pieces leave `waiting`.

    A window keeps the stored order, so its pieces join up into one stretch of it.
    """
    stop = start + len(tile)
    parts: dict[Held | Parked, tuple[int, list[Tile]]] = {}
    while waiting and (piece := waiting[-1]).start < stop:
        first, last = max(piece.start, start), min(piece.stop, stop)
        _, tiles = parts.setdefault(piece.target, (piece.row + first - piece.start, []))
        tiles.append(tile[first - start : last - start])
        if piece.stop > stop:
            break
        waiting.pop()
    join = np.concatenate if isinstance(tile, np.ndarray) else pa.concat_arrays
    for target, (row, tiles) in parts.items():
        yield target, row, tiles[0] if len(tiles) == 1 else join(tiles)


def _tile(output: Output, band: list[Source], found: dict[str, pa.Array], rows: int) -> Tile:
    """A constant column is a single value, which NumPy spreads over the rows."""
    arrays = [found[source.name] for source in band]
    if not isinstance(output, Dense):
        return lists.plain(arrays[0]).cast(output.type)
    if any(source.shape for source in band):
        blocks = [np.empty((rows, source.width), output.dtype) for source in band]
        for source, array, block in zip(band, arrays, blocks, strict=True):
            lists.store_regular(array, source.shape, block.reshape(-1), source.name)
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)
    # Columns a power of two apart would share cache lines, which makes transposing slow.
    line = 64 // output.dtype.itemsize
    columns = np.empty((len(band), (-(-rows // line) | 1) * line), output.dtype)[:, :rows]
    for source, array, target in zip(band, arrays, columns, strict=True):
        lists.store_regular(array, (), target, source.name)
    return columns.T
