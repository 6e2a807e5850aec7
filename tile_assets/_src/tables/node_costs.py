"""The built-in feature `node_costs`."""

import numpy as np
import polars as pl

from tile_assets._src.kinds.shapes import Tensors
from tile_assets._src.tables.tensor_uses import LayoutPrices, waste
from tile_assets._src.tables.user_features import feature

COLUMNS = ("node_bytes", "node_padded_bytes", "node_waste", "node_lane_padding", "node_changed")


@feature(per="node", version=1)
def node_costs(node: pl.DataFrame) -> pl.DataFrame:
    """What each node's tensor costs in its own layout.

    node_bytes: The tensor's bytes. 0 for a tuple or a token.
    node_padded_bytes: Its bytes, with its two most minor dimensions padded to (8, 128). A vector
        is padded to 1,024 elements.
    node_waste: The share of those bytes that is padding.
    node_lane_padding: The factor by which padding to 128 lengthens its most minor dimension.
    node_changed: 1 if its most minor dimension is not its last, which is XLA's default.
    """
    rows = np.arange(len(node))
    prices = LayoutPrices(Tensors.of(node), rows)
    own = prices.of(rows, prices.own[:, 0], prices.own[:, 1])
    return node["file_id", "node_id"].with_columns(
        node_bytes=prices.bytes,
        node_padded_bytes=own.padded_bytes,
        node_waste=waste(own.padded_bytes, prices.bytes),
        node_lane_padding=own.lane_padding,
        node_changed=own.changed.astype(np.float64),
    )
