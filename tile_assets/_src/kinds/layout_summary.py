"""What a layout config does to its graph, in a few numbers."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.shapes import Tensors
from tile_assets._src.schema.columns import FLOAT64, INT64, Column
from tile_assets._src.schema.names import MAX_RANK

SUMMARY = tuple(
    Column(name, dtype, description, ("config.layouts",))
    for name, dtype, description in (
        ("auto_share", FLOAT64, "Share of configurable nodes left wholly to the compiler."),
        ("output_set_share", FLOAT64, "Share of them whose output layout is set."),
        ("input_set_share", FLOAT64, "Share of them whose input layout is set."),
        ("kernel_set_share", FLOAT64, "Share of them whose kernel layout is set."),
        ("changed_share", FLOAT64, "Share whose output layout is set and differs from their own."),
        ("changed_bytes", INT64, "The size of those changed nodes' outputs."),
        ("changed_bytes_share", FLOAT64, "That size, over all configurable nodes' outputs."),
    )
)


def summarise_layouts(nodes: pl.DataFrame, layouts: NDArray[np.int8]) -> pl.DataFrame:
    """Summarize each config in a row. `nodes` are the configurable nodes, in layout order."""
    tensors = Tensors.of(nodes)
    sizes, own = tensors.bytes, tensors.layout
    is_set = layouts != -1
    output, operand, kernel = (part.any(axis=2) for part in np.split(is_set, 3, axis=2))
    # A config may give only the most minor dimensions, and leave the rest to the compiler.
    changed = (is_set[..., :MAX_RANK] & (layouts[..., :MAX_RANK] != own)).any(axis=2)
    changed_bytes = np.where(changed, sizes, 0).sum(axis=1)
    count = max(len(nodes), 1)
    return pl.DataFrame(
        {
            "auto_share": (~(output | operand | kernel)).sum(axis=1) / count,
            "output_set_share": output.sum(axis=1) / count,
            "input_set_share": operand.sum(axis=1) / count,
            "kernel_set_share": kernel.sum(axis=1) / count,
            "changed_share": changed.sum(axis=1) / count,
            "changed_bytes": changed_bytes.clip(0, 2.0**62).astype(np.int64),
            "changed_bytes_share": changed_bytes / max(sizes.sum(), 1),
        }
    )
