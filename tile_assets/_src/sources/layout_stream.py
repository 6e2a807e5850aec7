"""Streaming `node_config_feat`, the one array that may not fit in memory."""

import os
import tempfile
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.schema.graph import Graph
from tile_assets._src.schema.names import LAYOUT_SLOTS
from tile_assets._src.sources.npz import BadFileError, Member, NpzFile
from tile_assets._src.utils.machine import spill_folder

BATCH_BYTES = 4_000_000
_BATCH_CONFIGS = 8192

Layouts = NDArray[np.int8]


def stream_layouts(archive: NpzFile, graph: Graph) -> Iterator[Layouts]:
    """Yield validated batches of consecutive configs, with one flat int8 row for each config."""
    member = archive.open("node_config_feat")
    configs, nodes = len(graph.config_runtime), len(graph.node_config_ids)
    expected = (configs, nodes, len(LAYOUT_SLOTS))
    if member.shape != expected and not (member.shape == (0,) and not configs):
        raise BadFileError(
            f"node_config_feat has shape {member.shape}, "
            f"but config_runtime and node_config_ids call for {expected}"
        )
    width = nodes * len(LAYOUT_SLOTS)
    step = min(_BATCH_CONFIGS, max(1, BATCH_BYTES // max(1, width)))
    sizes = [min(step, configs - start) for start in range(0, configs, step)]
    if member.fortran_order:
        return _transposed(member, sizes, nodes)
    return _in_order(member, sizes, width)


def _narrowed(member: Member) -> Iterator[Layouts]:
    for values in member.stream():
        with np.errstate(invalid="ignore"):
            narrow = values.astype(np.int8)
            exact = narrow == values
        if not exact.all():
            value = str(values[~exact][0]).replace("nan", "NaN").replace("inf", "infinity")
            raise BadFileError(
                f"node_config_feat holds {value}, but needs whole numbers from -128 to 127"
            )
        yield narrow


def _in_order(member: Member, sizes: list[int], width: int) -> Iterator[Layouts]:
    blocks = _narrowed(member)
    block = next(blocks)
    for size in sizes:
        batch, filled = np.empty(size * width, np.int8), 0
        while filled < len(batch):
            if not len(block):
                block = next(blocks)
            part, block = block[: len(batch) - filled], block[len(batch) - filled :]
            batch[filled : filled + len(part)] = part
            filled += len(part)
        yield batch.reshape(size, width)
    for _ in blocks:  # Reaching the end is what checks the CRC.
        pass


def _transposed(member: Member, sizes: list[int], nodes: int) -> Iterator[Layouts]:
    """Read an array in Fortran order through a file, since each config is spread over all of it."""
    configs, slots, start = sum(sizes), len(LAYOUT_SLOTS), 0
    with tempfile.TemporaryFile(dir=spill_folder()) as spill:
        spill.writelines(block.tobytes() for block in _narrowed(member))
        spill.flush()
        for size in sizes:
            runs = b"".join(
                os.pread(spill.fileno(), size, run * configs + start)
                for run in range(nodes * slots)
            )
            batch = np.frombuffer(runs, np.int8).reshape(slots, nodes, size).T
            yield np.ascontiguousarray(batch).reshape(size, nodes * slots)
            start += size
