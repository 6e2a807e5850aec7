"""What a layout config does to its graph, in a few numbers."""

from typing import Any

import numpy as np
import polars as pl

from tile_assets._src.kinds.shapes import Tensors
from tile_assets._src.schema.choices import Choices, Codes
from tile_assets._src.schema.columns import FLOAT64, INT64, Column
from tile_assets._src.schema.names import LAYOUT_SLOTS, MAX_RANK

SUMMARY = tuple(
    Column(
        name, dtype, description, ("config.choices", *(f"choice.{slot}" for slot in LAYOUT_SLOTS))
    )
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


class LayoutSummary:
    """It looks at each choice once. A config's numbers are then sums over its nodes."""

    def __init__(self, tensors: Tensors, choices: Choices) -> None:
        """`tensors` are those of the configurable nodes, in `layout_index` order."""
        is_set = choices.values != -1
        output, operand, kernel = (part.any(axis=1) for part in np.split(is_set, 3, axis=1))
        # A config may give only the most minor dimensions, and leave the rest to the compiler.
        differs = choices.values[:, :MAX_RANK] != choices.for_each_choice(tensors.layout)
        changed = (is_set[:, :MAX_RANK] & differs).any(axis=1)
        changed_bytes = np.where(changed, choices.for_each_choice(tensors.bytes), 0)
        is_auto = ~(output | operand | kernel)
        self._columns: tuple[Any, ...] = is_auto, output, operand, kernel, changed, changed_bytes
        self._choices, self._bytes = choices, tensors.bytes.sum()

    def of_configs(self, codes: Codes) -> pl.DataFrame:
        *counts, changed_bytes = self._choices.sums(codes, self._columns)
        shares = [count / max(codes.shape[1], 1) for count in counts]
        whole_bytes = changed_bytes.clip(0, 2.0**62).astype(np.int64)
        values = [*shares, whole_bytes, changed_bytes / max(self._bytes, 1)]
        return pl.DataFrame({c.name: each for c, each in zip(SUMMARY, values, strict=True)})
