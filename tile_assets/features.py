"""The built-in features, for `Project(features=...)` or `tile-assets build --feature NAME`."""

from tile_assets._src.tables.layout_costs import layout_costs
from tile_assets._src.tables.tile_costs import tile_costs

__all__ = ["layout_costs", "tile_costs"]
