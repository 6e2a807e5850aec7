"""The built-in feature `choice_costs`."""

from itertools import product

import numpy as np
import polars as pl

from tile_assets._src.kinds.layout_rows import choices_in
from tile_assets._src.schema.columns import as_columns
from tile_assets._src.tables.tensor_uses import ROLES, Uses, waste
from tile_assets._src.tables.user_features import feature
from tile_assets._src.utils.numbers import Floats

_MEASURES = ("bytes", "waste", "lane_padding", "changed")
COLUMNS = tuple(f"choice_{role}_{name}" for role, name in product(ROLES, _MEASURES))


@feature(per="choice", version=1)
def choice_costs(node: pl.DataFrame, edge: pl.DataFrame, choice: pl.DataFrame) -> pl.DataFrame:
    """What each layout of each configurable node costs in padding.

    `layout_costs` has their totals and means for a config. TENSOR is `output`, `input` or
    `kernel`. The columns of a tensor that `layout_costs` does not count, such as a reshape's
    kernel, are 0.

    choice_TENSOR_bytes: The tensor's padded bytes in this layout.
    choice_TENSOR_waste: The share of those bytes that is padding.
    choice_TENSOR_lane_padding: The factor by which padding to 128 lengthens its most minor
        dimension.
    choice_TENSOR_changed: 1 if its most minor dimension is not its last.
    """
    frames = []
    for (file_id,), nodes in node.partition_by("file_id", as_dict=True).items():
        uses, rows = Uses(nodes, edge.filter(file_id=file_id)), choice.filter(file_id=file_id)
        costs = _costs(uses, rows) if len(rows) else np.zeros((len(COLUMNS), 0))
        frames.append(
            rows["file_id", "node_id", "choice_id"].hstack(as_columns(COLUMNS, [costs.T]))
        )
    return pl.concat(frames)


def _costs(uses: Uses, choice: pl.DataFrame) -> Floats:
    """Return a row for each of `COLUMNS`."""
    use, _, measures = uses.laid_out(choices_in([choice.to_arrow()]))
    wasted = waste(measures.padded_bytes, uses.prices.bytes[use])
    by_role = np.stack([measures.padded_bytes, wasted, measures.lane_padding, measures.changed], 1)
    is_counted = np.isin(use, uses.counted)[:, None]
    return np.where(is_counted, by_role, 0).reshape(len(COLUMNS), -1)
