"""Decodes the rows of windows, a few columns and a few thousand rows at a time.

PyArrow holds a page of every column that it reads, and cannot start inside a row group. So
columns are read in bands, and each row group is passed over once for all the windows that need it.
"""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import repeat, starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.ranges import Ranges
from tile_assets._src.loaders.rows import lists
from tile_assets._src.loaders.rows.buffers import Block, SpilledWindow, WindowBuffer, spilling
from tile_assets._src.loaders.rows.casting import require_whole_numbers_kept, store
from tile_assets._src.loaders.rows.catalog import Catalog
from tile_assets._src.loaders.rows.constants import Constants
from tile_assets._src.loaders.rows.outputs import BatchOutput, DenseOutput, InputColumn
from tile_assets._src.loaders.rows.parquet_file import File, OpenFile
from tile_assets._src.loaders.rows.remote import RemoteFile
from tile_assets._src.utils.machine import available_cores
from tile_assets._src.utils.prefetch import prefetch

_MOST_THREADS = 4
_THREAD_BYTES = 8_000_000
_GROUPS_AHEAD = 8
_CHUNK_ROWS = 16_384
_BAND_COLUMNS = 64
# What a column's reader holds at most, with the usual 1 MB pages: a page and a dictionary.
_PAGE_BYTES = 2_000_000
_READER_BYTES = 50_000
# Up to this many windows, decoding a pool once for each is no slower than spilling it.
_REREAD_WINDOWS = 2


class _Stretch(NamedTuple):
    """Rows of one row group, and where they go."""

    start: int
    stop: int
    target: WindowBuffer | SpilledWindow
    row: int


class Decoder:
    def __init__(self, catalog: Catalog, budget: int) -> None:
        self._catalog, footer = catalog, catalog.footer_bytes
        self._threads = max(
            1, min(_MOST_THREADS, available_cores(), budget // (_THREAD_BYTES + footer))
        )
        self._thread_bytes = max(budget // self._threads - footer, _THREAD_BYTES // 2)
        self._footers: dict[File, pq.FileMetaData] = {}
        self._lock = threading.Lock()
        self._constants = Constants()

    def fill(self, pool: Sequence[Ranges], buffer: WindowBuffer) -> Generator[None, None, None]:
        """Yield once for each window of a pool, while `buffer` has its rows."""
        if len(pool) <= _REREAD_WINDOWS:
            for window in pool:
                buffer.clear(window.total)
                self._read(buffer.outputs, [window], [buffer])
                yield
            return
        with spilling(len(pool)) as spilled:
            self._read(buffer.outputs, pool, spilled)
            for window, rows in zip(pool, spilled, strict=True):
                buffer.clear(window.total)
                rows.move_to(buffer)
                yield

    def _read(
        self,
        outputs: Sequence[BatchOutput],
        windows: Sequence[Ranges],
        targets: Sequence[WindowBuffer | SpilledWindow],
    ) -> None:
        if not outputs:
            return
        edges = self._catalog.edges
        pieces = defaultdict(list)
        for rows, target in zip(windows, targets, strict=True):
            row = 0
            for start, stop in zip(rows.starts.tolist(), rows.stops.tolist(), strict=True):
                while start < stop:
                    group = int(np.searchsorted(edges, start, "right")) - 1
                    base, end = int(edges[group]), min(stop, int(edges[group + 1]))
                    pieces[group].append(_Stretch(start - base, end - base, target, row))
                    row, start = row + end - start, end
        groups = sorted(pieces)
        fetch = partial(self._fetched, outputs)
        fetched = (
            prefetch(fetch, groups, _GROUPS_AHEAD) if self._catalog.is_remote else repeat(None)
        )
        work = (
            (outputs, group, pieces[group], copy)
            for group, copy in zip(groups, fetched, strict=False)
        )
        if self._threads == 1:
            # Another thread would have a heap of its own, and not reuse what this one has freed.
            list(starmap(self._read_row_group, work))
        elif self._catalog.is_remote:
            list(prefetch(lambda each: self._read_row_group(*each), work, self._threads))
        else:
            # The threads end before a batch is handed out, so the caller is free to fork.
            with ThreadPoolExecutor(self._threads) as threads:
                list(threads.map(lambda each: self._read_row_group(*each), work))

    def _fetched(self, outputs: Sequence[BatchOutput], group: int) -> RemoteFile | None:
        file, index = self._catalog.row_groups[group]
        copy = RemoteFile.open(file.path)
        if copy:
            fields = [file.fields.get(each.name) for output in outputs for each in output.sources]
            leaves = [leaf for field in fields if field for leaf in field.leaves]
            copy.fill_columns(self._footer(file).row_group(index), leaves)
        return copy

    def _read_row_group(
        self,
        outputs: Sequence[BatchOutput],
        group: int,
        pieces: list[_Stretch],
        copy: RemoteFile | None,
    ) -> None:
        file, index = self._catalog.row_groups[group]
        pieces.sort(key=lambda piece: piece.start)
        with file.open(self._footer(file), copy) as opened:
            for output in outputs:
                column = 0
                for band in self._bands(output, file.row_groups[index]):
                    self._read_band(opened, index, output, band, column, pieces)
                    column += sum(source.width for source in band)
        file.check_unchanged()

    def _footer(self, file: File) -> pq.FileMetaData:
        """Return a file's footer.

        Row groups are read in file order, so one is cached for each thread.
        """
        with self._lock:
            if file not in self._footers:
                if len(self._footers) >= self._threads:
                    del self._footers[next(iter(self._footers))]
                with file.open() as opened:
                    self._footers[file] = opened.parquet.metadata
            return self._footers[file]

    def _bands(self, output: BatchOutput, rows: int) -> Iterator[list[InputColumn]]:
        """Group the columns so that each group's pages fit half of a thread's memory."""
        band: list[InputColumn] = []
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
        output: BatchOutput,
        band: list[InputColumn],
        column: int,
        pieces: list[_Stretch],
    ) -> None:
        # A value is held three times: as read, in Arrow and in NumPy.
        row_bytes = 3 * sum(source.stored_bytes for source in band) + 1
        rows = max(1, int(min(_CHUNK_ROWS, pieces[-1].stop, self._thread_bytes / 2 / row_bytes)))
        constants = self._constants.among(opened, row_group, (source.name for source in band))
        names = [source.name for source in band if source.name not in constants]
        is_sparse = sum(piece.stop - piece.start for piece in pieces) <= rows // 8
        if (
            is_sparse
            and names
            and not any(s.shape for s in band)
            and isinstance(output, DenseOutput)
        ):
            wanted = Ranges(*np.array([piece[:2] for piece in pieces]).T).numbers()
            chunks, pieces = opened.gathered(row_group, names, rows, wanted), _end_to_end(pieces)
        else:
            chunks = opened.chunks(row_group, names, rows)
        waiting, stop = pieces[::-1], 0
        with closing(chunks):
            for count, arrays in chunks:
                start, stop = stop, stop + count
                if waiting[-1].start >= stop:
                    continue
                try:
                    block = _block(
                        output, band, constants | dict(zip(names, arrays, strict=True)), count
                    )
                except TileAssetsError as error:
                    raise TileAssetsError(f"{opened.file.path}: {error}") from None
                for target, row, rows_of_target in _divide(block, start, waiting):
                    target.put(output.name, row, column, rows_of_target)
                if not waiting:
                    return
        raise TileAssetsError(
            f"{opened.file.path} has fewer rows than its footer says. Replace the file."
        )


def _end_to_end(pieces: list[_Stretch]) -> list[_Stretch]:
    """Renumber the pieces as consecutive rows of a gathered chunk."""
    joined: list[_Stretch] = []
    for piece in pieces:
        start = joined[-1].stop if joined else 0
        stop = start + piece.stop - piece.start
        if joined and joined[-1].target is piece.target:
            joined[-1] = joined[-1]._replace(stop=stop)
        else:
            joined.append(piece._replace(start=start, stop=stop))
    return joined


def _divide(
    block: Block, start: int, waiting: list[_Stretch]
) -> Iterator[tuple[WindowBuffer | SpilledWindow, int, Block]]:
    """Return each target's rows of a block, and where they go. Finished pieces leave `waiting`.

    A window keeps the stored order, so its pieces join up into one stretch of it.
    """
    stop = start + len(block)
    parts: dict[WindowBuffer | SpilledWindow, tuple[int, list[Block]]] = {}
    while waiting and (piece := waiting[-1]).start < stop:
        first, last = max(piece.start, start), min(piece.stop, stop)
        _, blocks = parts.setdefault(piece.target, (piece.row + first - piece.start, []))
        blocks.append(block[first - start : last - start])
        if piece.stop > stop:
            break
        waiting.pop()
    join = np.concatenate if isinstance(block, np.ndarray) else pa.concat_arrays
    for target, (row, blocks) in parts.items():
        yield target, row, blocks[0] if len(blocks) == 1 else join(blocks)


def _block(
    output: BatchOutput, band: list[InputColumn], found: dict[str, pa.Array], rows: int
) -> Block:
    """Convert a block. A constant column is a single value, which NumPy broadcasts."""
    arrays = [found[source.name] for source in band]
    for source, array in zip(band, arrays, strict=True):
        if source.may_round and output.dtype is not None:
            require_whole_numbers_kept(lists.leaf_values(array), output.dtype, source.name)
    if not isinstance(output, DenseOutput):
        values = lists.leaf_values(arrays[0])
        if output.dtype is not None and values.type != lists.leaf_type(output.type):
            # Raises if the type is not supported.
            store(values, np.empty(len(values), output.dtype), band[0].name)
        return lists.plain(arrays[0]).cast(output.type, safe=output.dtype is None)
    if any(source.shape for source in band):
        matrices = [np.empty((rows, source.width), output.dtype) for source in band]
        for source, array, matrix in zip(band, arrays, matrices, strict=True):
            lists.store_regular(array, source.shape, matrix.reshape(-1), source.name)
        return matrices[0] if len(matrices) == 1 else np.hstack(matrices)
    # Columns a power of two apart would share cache lines, which makes transposing slow.
    line = 64 // output.dtype.itemsize
    columns = np.empty((len(band), (-(-rows // line) | 1) * line), output.dtype)[:, :rows]
    for source, array, target in zip(band, arrays, columns, strict=True):
        lists.store_regular(array, (), target, source.name)
    return columns.T
