"""The tensor that each node makes, from the node's features."""

from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.schema.columns import feature_matrix
from tile_assets._src.schema.names import DIMENSIONS, MAX_RANK, OWN_LAYOUT, TYPE_PREFIX
from tile_assets._src.utils.numbers import Ints

SUBLANES, LANES = 8, 128
"""A TPU's vector register. A tensor's two most minor dimensions are padded to whole ones."""

_ELEMENT_BYTES = {
    1: ("pred", "s8", "u8"),
    2: ("s16", "u16", "f16", "bf16"),
    4: ("s32", "u32", "f32"),
    8: ("s64", "u64", "f64", "c64"),
    16: ("c128",),
}
_BYTES = {TYPE_PREFIX + name: size for size, names in _ELEMENT_BYTES.items() for name in names}
TENSOR_COLUMNS = (*DIMENSIONS, *OWN_LAYOUT, *_BYTES, "shape_dimensions_product")


class Tensors(NamedTuple):
    rank: Ints
    dimensions: NDArray[np.float64]
    """Six for each, and 1 past its rank."""
    layout: NDArray[np.float32]
    """The tensor's own layout, most minor dimension first, and -1 past its rank."""
    elements: NDArray[np.float64]
    element_bytes: NDArray[np.float64]
    """0 for a tuple or a token."""

    @classmethod
    def of(cls, node: pl.DataFrame) -> Self:
        dimensions = feature_matrix(node, DIMENSIONS).astype(np.float64)
        # 0 is both a dimension and padding in a node's own layout. Only its rank tells them apart.
        rank = (dimensions > 0).sum(axis=1)
        return cls(
            rank,
            np.where(dimensions > 0, dimensions, 1),
            np.where(np.arange(MAX_RANK) < rank[:, None], feature_matrix(node, OWN_LAYOUT), -1),
            node["shape_dimensions_product"].to_numpy().astype(np.float64),
            feature_matrix(node, list(_BYTES)).astype(np.float64) @ list(_BYTES.values()),
        )

    @property
    def bytes(self) -> NDArray[np.float64]:
        return self.elements * self.element_bytes

    def size(self, nodes: Ints, axes: NDArray[np.number]) -> NDArray[np.float64]:
        """Return these nodes' sizes along these axes, or 1 where an axis is missing."""
        known = (axes >= 0) & (axes < MAX_RANK)
        return np.where(known, self.dimensions[nodes, np.where(known, axes, 0).astype(np.intp)], 1)
