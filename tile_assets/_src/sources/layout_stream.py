"""Streaming `node_config_feat`, the one array that may not fit in memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.schema.choices import SLOTS, Layouts
from tile_assets._src.schema.graph import Graph
from tile_assets._src.sources.npz import BadFileError, Member, NpzFile
from tile_assets._src.utils.machine import spill_folder

_TRANSPOSED_BYTES = 4_000_000


def stream_layouts(archive: NpzFile, graph: Graph) -> Iterator[NDArray[Any]]:
    """Yield rows of 18 values, config by config and node by node. They are not yet validated."""
    member = archive.open("node_config_feat")
    configs, nodes = len(graph.config_runtime), len(graph.node_config_ids)
    expected = (configs, nodes, SLOTS)
    if member.shape != expected and not (member.shape == (0,) and not configs):
        raise BadFileError(
            f"node_config_feat has shape {member.shape}, "
            f"but config_runtime and node_config_ids call for {expected}"
        )
    return _transposed(member, configs, nodes) if member.fortran_order else member.stream(SLOTS)


def narrowed(values: NDArray[Any]) -> Layouts:
    """Return the values as int8. Raises if that would change any."""
    with np.errstate(invalid="ignore"):
        narrow = values.astype(np.int8)
        exact = narrow == values
    if not exact.all():
        value = str(values[~exact][0]).replace("nan", "NaN").replace("inf", "infinity")
        raise BadFileError(
            f"node_config_feat holds {value}, but needs whole numbers from -128 to 127"
        )
    return narrow


def regrouped(blocks: Iterable[Layouts], sizes: Iterable[int]) -> Iterator[Layouts]:
    """Yield the same rows in batches of these sizes."""
    remaining, block = iter(blocks), np.zeros((0, SLOTS), np.int8)
    for size in sizes:
        batch, filled = np.empty((size, SLOTS), np.int8), 0
        while filled < size:
            if not len(block):
                block = next(remaining)
            part, block = block[: size - filled], block[size - filled :]
            batch[filled : filled + len(part)] = part
            filled += len(part)
        yield batch
    for _ in remaining:  # Reaching the end is what checks the CRC.
        pass


def _transposed(member: Member, configs: int, nodes: int) -> Iterator[Layouts]:
    """Read an array in Fortran order through a file, since each config is spread over all of it."""
    step = max(1, _TRANSPOSED_BYTES // max(1, nodes * SLOTS))
    with tempfile.TemporaryFile(dir=spill_folder()) as spill:
        spill.writelines(narrowed(block).tobytes() for block in member.stream(1))
        spill.flush()
        for start in range(0, configs, step):
            size = min(step, configs - start)
            runs = b"".join(
                os.pread(spill.fileno(), size, run * configs + start)
                for run in range(nodes * SLOTS)
            )
            batch = np.frombuffer(runs, np.int8).reshape(SLOTS, nodes, size).T
            yield np.ascontiguousarray(batch).reshape(-1, SLOTS)
