"""The built-in features, which are opt-in. The baseline always takes those of `COSTS`."""

from collections.abc import Iterable
from typing import NamedTuple

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.tables import choice_costs, layout_costs, node_costs, tile_costs
from tile_assets._src.tables.curation import drop_implausible
from tile_assets._src.tables.table import Table, curation_among


class Costs(NamedTuple):
    feature: Table
    columns: tuple[str, ...]


COSTS = {
    "tile": Costs(tile_costs.tile_costs, tile_costs.COLUMNS),
    "layout": Costs(layout_costs.layout_costs, layout_costs.COLUMNS),
}
"""The costs of a config, by kind."""
ALL_COSTS = (
    *COSTS.values(),
    Costs(node_costs.node_costs, node_costs.COLUMNS),
    Costs(choice_costs.choice_costs, choice_costs.COLUMNS),
)
BY_NAME = {feature.name: feature for feature, _ in ALL_COSTS} | {
    drop_implausible.name: drop_implausible
}
"""The built-in features, and the built-in curation."""


def with_built_in(features: Iterable[Table], names: Iterable[str]) -> tuple[Table, ...]:
    """Return these features, followed by the built-in ones in `names` that are not among them."""
    given, wanted = tuple(features), set(names)
    for each in given:
        if each.name in BY_NAME and each.function is not BY_NAME[each.name].function:
            raise TileAssetsError(f"{each.title} has the name of a built-in one. Rename it.")
    wanted -= {each.name for each in given}
    if curation_among(given):  # There can be only one.
        wanted.discard(drop_implausible.name)
    return (*given, *(feature for name, feature in BY_NAME.items() if name in wanted))
