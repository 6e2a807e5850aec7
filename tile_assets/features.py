"""The built-in features, for `Project(features=...)` or `tile-assets build --feature NAME`.

`drop_implausible` is the built-in curation, for `Project(curation=...)` or `--curation NAME`.
"""

from tile_assets._src.tables.choice_costs import choice_costs
from tile_assets._src.tables.curation import drop_implausible
from tile_assets._src.tables.layout_costs import layout_costs
from tile_assets._src.tables.node_costs import node_costs
from tile_assets._src.tables.tile_costs import tile_costs

__all__ = ["choice_costs", "drop_implausible", "layout_costs", "node_costs", "tile_costs"]
