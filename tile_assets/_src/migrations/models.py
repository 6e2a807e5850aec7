"""Model files of format 1. They have no header, and their rankers score faster configs higher."""

from typing import Any

from tile_assets._src.schema.collections import TILE_XLA
from tile_assets._src.storage.uri import StoragePath

_LABEL_GAIN = list(range(32))


def is_format_1_ranker(booster: Any) -> bool:
    has_costs = any(name.startswith("cost_") for name in booster.feature_name())
    return not has_costs and booster.params.get("label_gain") == _LABEL_GAIN


def collection_of_unnamed(path: StoragePath) -> str:
    """Return the collection of a model file that does not state one."""
    return path.parent.name if path.parent.parent.name == "models" else TILE_XLA
