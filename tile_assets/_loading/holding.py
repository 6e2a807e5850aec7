"""Where decoded rows wait: the current window in memory, and a pool's other windows on disk."""

import os
import pickle
import tempfile
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa

from tile_assets._errors import TileAssetsError
from tile_assets._loading.casting import Array
from tile_assets._loading.outputs import Dense, Output
from tile_assets._loading.ranges import Ints

Tile: TypeAlias = Array | pa.Array
"""Some rows of one output: a matrix with some of its columns, or an Arrow array."""


class Held:
    """One window's rows. The memory is used again for the next, since fresh pages are slow."""

    def __init__(self, outputs: Sequence[Output], capacity: int) -> None:
        self._outputs = outputs
        self._capacity = capacity
        self._matrices: dict[str, Array] = {}
        self._chunks: dict[str, dict[int, pa.Array]] = {}
        self._joined: dict[str, pa.Array] = {}

    def clear(self, rows: int) -> None:
        if rows > self._capacity:
            self._capacity, self._matrices = rows, {}
        self._joined = {}
        for output in self._outputs:
            if not isinstance(output, Dense):
                self._chunks[output.name] = {}
            elif output.name not in self._matrices:
                self._matrices[output.name] = np.empty((self._capacity, output.width), output.dtype)

    def put(self, output: str, row: int, column: int, tile: Tile) -> None:
        if isinstance(tile, np.ndarray):
            self._matrices[output][row : row + len(tile), column : column + tile.shape[1]] = tile
        else:
            self._chunks[output][row] = _compact(tile)

    def take(self, output: str, positions: Ints) -> Tile:
        """A copy of these rows."""
        if output in self._matrices:
            return self._matrices[output].take(positions, axis=0)
        if output not in self._joined:
            chunks = self._chunks.pop(output)
            self._joined[output] = pa.concat_arrays([chunks[row] for row in sorted(chunks)])
        indices = pa.Array.from_buffers(pa.int64(), len(positions), [None, pa.py_buffer(positions)])
        return self._joined[output].take(indices)


class Parked:
    """One window's rows, in a temporary file that it shares with the rest of its pool."""

    def __init__(self, file: IO[bytes], lock: threading.Lock) -> None:
        self._file, self._lock = file, lock
        self._offsets = array("q")

    def put(self, output: str, row: int, column: int, tile: Tile) -> None:
        tile = tile.copy(order="K") if isinstance(tile, np.ndarray) else _compact(tile)
        with self._lock, _explained():
            self._offsets.append(self._file.tell())
            pickle.dump((output, row, column, tile), self._file, protocol=5)
            self._file.flush()

    def move_to(self, held: Held) -> None:
        for offset in self._offsets:
            self._file.seek(offset)
            held.put(*pickle.load(self._file))


@contextmanager
def parking(windows: int) -> Iterator[list[Parked]]:
    """The file has no name, so it goes with the process however that ends."""
    with _explained():
        file = tempfile.TemporaryFile(dir=_folder())  # noqa: SIM115
    lock = threading.Lock()
    try:
        yield [Parked(file, lock) for _ in range(windows)]
    finally:
        with _explained():
            file.close()


def _folder() -> str:
    # /tmp is often held in memory, which is what we are short of.
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return os.environ.get("TMPDIR") or tempfile.gettempdir()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TileAssetsError(
            f"Rows that exceed the memory budget cannot be put aside in {_folder()}: "
            f"{error.strerror}. Set TMPDIR to a folder with room, or raise memory."
        ) from error


def _compact(tile: pa.Array) -> pa.Array:
    """A slice would keep all of its parent alive."""
    return pa.concat_arrays([tile])
