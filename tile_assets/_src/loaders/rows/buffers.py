"""Where decoded rows wait: the current window in memory, and a pool's other windows on disk."""

import pickle
import tempfile
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.rows.casting import indices
from tile_assets._src.loaders.rows.outputs import BatchOutput, DenseOutput
from tile_assets._src.utils.machine import spill_folder
from tile_assets._src.utils.numbers import Array, Ints

Block: TypeAlias = Array | pa.Array
"""Some rows of one output: a matrix with some of its columns, or an Arrow array."""


class WindowBuffer:
    """One window's rows. The memory is used again for the next, since fresh pages are slow."""

    def __init__(self, outputs: Sequence[BatchOutput], capacity: int) -> None:
        self.outputs = outputs
        self._capacity = capacity
        self._matrices: dict[str, Array] = {}
        self._chunks: dict[str, dict[int, pa.Array]] = {}
        self._joined: dict[str, pa.Array] = {}
        self._places = {o.name: o.places for o in outputs if isinstance(o, DenseOutput)}

    def clear(self, rows: int) -> None:
        if rows > self._capacity:
            self._capacity, self._matrices = rows, {}
        self._joined = {}
        for output in self.outputs:
            if not isinstance(output, DenseOutput):
                self._chunks[output.name] = {}
            elif output.name not in self._matrices:
                self._matrices[output.name] = np.empty((self._capacity, output.width), output.dtype)

    def put(self, output: str, row: int, column: int, block: Block) -> None:
        if isinstance(block, np.ndarray):
            columns = slice(column, column + block.shape[1])
            self._matrices[output][
                row : row + len(block), self._places[output][columns] or columns
            ] = block
        else:
            self._chunks[output][row] = _compact(block)

    def take(self, output: str, positions: Ints) -> Block:
        """Return a copy of these rows."""
        if output in self._matrices:
            return self._matrices[output].take(positions, axis=0)
        if output not in self._joined:
            chunks = self._chunks.pop(output)
            self._joined[output] = pa.concat_arrays([chunks[row] for row in sorted(chunks)])
        return self._joined[output].take(indices(positions))


class SpilledWindow:
    """One window's rows, in a temporary file that it shares with the rest of its pool."""

    def __init__(self, file: IO[bytes], lock: threading.Lock) -> None:
        self._file, self._lock = file, lock
        self._offsets = array("q")

    def put(self, output: str, row: int, column: int, block: Block) -> None:
        block = block.copy(order="K") if isinstance(block, np.ndarray) else _compact(block)
        with self._lock, _explained():
            self._offsets.append(self._file.tell())
            pickle.dump((output, row, column, block), self._file, protocol=5)
            self._file.flush()

    def move_to(self, buffer: WindowBuffer) -> None:
        for offset in self._offsets:
            self._file.seek(offset)
            buffer.put(*pickle.load(self._file))


@contextmanager
def spilling(windows: int) -> Iterator[list[SpilledWindow]]:
    """Make a buffer in a temporary file. It has no name, so it goes with the process."""
    with _explained():
        file = tempfile.TemporaryFile(dir=spill_folder())  # noqa: SIM115
    lock = threading.Lock()
    try:
        yield [SpilledWindow(file, lock) for _ in range(windows)]
    finally:
        with _explained():
            file.close()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TileAssetsError(
            f"Rows that exceed the memory budget cannot be stored in {spill_folder()}: "
            f"{error.strerror}. Set TMPDIR to a folder with room, or raise memory."
        ) from error


def _compact(block: pa.Array) -> pa.Array:
    """Copy a slice, which would otherwise keep all of its parent in memory."""
    return pa.concat_arrays([block])
