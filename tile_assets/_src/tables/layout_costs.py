"""The built-in feature `layout_costs`.

What a layout costs is computed once for each choice, so a config is only looked up.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import groupby, islice, product
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tile_assets._src.kinds.layout_rows import choices_in
from tile_assets._src.schema.choices import Choices, Codes
from tile_assets._src.schema.names import LAYOUT_SLOTS
from tile_assets._src.tables.tensor_uses import GROUPS, ROLES, Uses, waste
from tile_assets._src.tables.user_features import feature

_MEASURES = ("bytes", "waste", "lane_padding", "changed")
COLUMNS = (
    *(f"cost_{group}_{name}" for group, name in product(GROUPS, _MEASURES)),
    *(f"cost_{name}" for name in _MEASURES),
    *("cost_disagreeing", "cost_copied_bytes"),
)
_NO_COSTS = {name: np.zeros(0) for name in COLUMNS}
_CODES_AT_ONCE, _LAYOUTS_AT_ONCE = 8 << 20, 1 << 18


@feature(per="config", kinds=["layout"], version=2)
def layout_costs(
    node: pl.DataFrame, edge: pl.DataFrame, config: pl.LazyFrame, choice: pl.LazyFrame
) -> pl.DataFrame:
    """What a config's layouts cost in padding and in copies.

    OP is `convolution`, `dot` or `reshape`, and TENSOR is `output`, `input` or `kernel`. What a
    config leaves to the compiler counts as the tensor's own layout. A file does not say which
    operand is the kernel, so their shapes decide, or else their order in the file.

    In place of OP_TENSOR, a program's own inputs have `first_parameter`, `second_parameter` and
    `third_parameter`. Later parameters and all other nodes count together under `other_output`.
    The official files lay out no such nodes.

    cost_OP_TENSOR_bytes: Those tensors' bytes, with their two most minor dimensions padded to
        (8, 128). A vector is padded to 1,024 elements.
    cost_OP_TENSOR_waste: The share of those bytes that is padding.
    cost_OP_TENSOR_lane_padding: The factor by which padding to 128 lengthens their most minor
        dimension, on average.
    cost_OP_TENSOR_changed: The share of them whose most minor dimension is not their last, which is
        XLA's default.
    cost_bytes: As above, over all ops and tensors.
    cost_waste: As above, over all ops and tensors.
    cost_lane_padding: As above, over all ops and tensors.
    cost_changed: As above, over all ops and tensors.
    cost_disagreeing: The share of neighbours with another most minor dimension. Neighbours are
        successive uses of one tensor, or of tensors that other ops join with no change of shape.
    cost_copied_bytes: The bytes of the tensors on which neighbours disagree.
    """
    frames, files = [], node.partition_by("file_id", as_dict=True)
    for (file_id,), nodes in files.items():
        own = pl.col("file_id") == file_id if len(files) > 1 else pl.lit(True)
        uses = Uses(nodes, edge.filter(file_id=file_id))
        costs_of = lru_cache(1)(partial(_ChoiceCosts, uses))
        rows = choice.lazy().filter(own).select("choice_id", *LAYOUT_SLOTS)
        choices = choices_in(each.to_arrow() for each in _slices(rows, _LAYOUTS_AT_ONCE))
        at_once = (_CODES_AT_ONCE if choices.is_held else _LAYOUTS_AT_ONCE) // max(uses.nodes, 64)
        configs = config.lazy().filter(own).select("file_id", "config_id", "choices")
        for batch in _slices(configs, at_once + 1):
            used, codes = choices.used_by(choices.codes_of(batch["choices"].to_arrow()))
            costs = costs_of(used).of_configs(codes) if len(batch) else _NO_COSTS
            frames.append(batch["file_id", "config_id"].hstack(pl.DataFrame(costs)))
    return pl.concat(frames)


def _slices(rows: pl.LazyFrame, size: int) -> Iterator[pl.DataFrame]:
    """By slices, so that memory does not grow with the number of rows."""
    for start in range(0, rows.select(pl.len()).collect().item() or 1, size):
        yield rows.slice(start, size).collect()


class _ChoiceCosts:
    """What each choice costs. Each array has a row for each role, and a column for each choice."""

    def __init__(self, uses: Uses, choices: Choices) -> None:
        self._uses, self._choices = uses, choices
        _, self._minor, self._measures = uses.laid_out(choices)

    def of_configs(self, codes: Codes) -> dict[str, NDArray[Any]]:
        uses, sums = self._uses, dict[str, tuple[Any, ...]]()
        # Groups of one opcode have the same nodes, whose codes are then looked up only once.
        for _, alike in groupby(GROUPS, lambda group: uses.nodes_of[group].tobytes()):
            groups = list(alike)
            nodes = uses.nodes_of[groups[0]]
            columns = [each[GROUPS[group]] for group in groups for each in self._measures]
            totals = iter(self._choices.sums(codes, columns, nodes))
            for group in groups:
                padded, lane_padding, changed = islice(totals, len(self._measures))
                plain = uses.prices.bytes[uses.of_group(group)].sum()
                sums[f"cost_{group}"] = padded, plain, lane_padding, changed, len(nodes)
        sums["cost"] = tuple(map(sum, zip(*sums.values(), strict=True)))
        costs = {}
        for name, (padded, plain, lane_padding, changed, count) in sums.items():
            costs[f"{name}_bytes"] = padded
            costs[f"{name}_waste"] = waste(padded, plain)
            costs[f"{name}_lane_padding"] = lane_padding / max(count, 1)
            costs[f"{name}_changed"] = changed / max(count, 1)
        return costs | self._disagreements(codes)

    def _disagreements(self, codes: Codes) -> dict[str, NDArray[Any]]:
        by_node, starts = np.ascontiguousarray(codes.T), self._choices.starts
        count, copied = np.zeros(len(codes), np.int32), np.zeros(len(codes))

        @lru_cache(2)  # A use is the second of one pair, and then the first of the next.
        def minor_of(use: int) -> Any:
            node, role = divmod(use, len(ROLES))
            return np.take(self._minor[role, starts[node] :], by_node[node], mode="clip")

        for first, then in self._uses.neighbours.T.tolist():
            differs = minor_of(first) != minor_of(then)
            count += differs
            copied += differs * self._uses.prices.bytes[then]
        pairs = max(self._uses.neighbours.shape[1], 1)
        return {"cost_disagreeing": count / pairs, "cost_copied_bytes": copied}
