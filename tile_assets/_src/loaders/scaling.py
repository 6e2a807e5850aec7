"""A fitted scaling, as plain data that can be saved with a model and handed to another loader.

It has, for each array, the origin and unit of each column that is kept. It also has the lineage of
the tables that it was fitted on.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.snapshots.lineage import Lineage
from tile_assets._src.tables.statistics import ColumnStats
from tile_assets._src.utils.arguments import check_choice

Scaling = dict[str, Any]

METHODS = ("standard", "minmax")


def fit_columns(
    stats: Mapping[str, ColumnStats], method: str | None, drop_constant: bool
) -> dict[str, list[float]]:
    """Return one array's part of a scaling: the origin and the unit of each column that is kept."""
    kept = {name: each for name, each in stats.items() if not (drop_constant and each.is_constant)}
    return {name: _origin_and_unit(each, method) for name, each in kept.items()}


def _origin_and_unit(stats: ColumnStats, method: str | None) -> list[float]:
    if method is None:
        return [0.0, 1.0]
    if method == "standard":
        return [stats.mean or 0.0, stats.std or 1.0]
    low, high = stats.min or 0.0, stats.max or 0.0
    return [low, high - low or 1.0]


def new_scaling(method: str | None, columns: Mapping[str, Any], fitted_on: Lineage) -> Scaling:
    kept = [name for pairs in columns.values() for name in pairs]
    return {"method": method, "columns": columns, "lineage": fitted_on.of_columns(kept).to_dict()}


def lineage_of(scaling: Mapping[str, Any]) -> Lineage | None:
    """Return a scaling's lineage, if it has one."""
    try:
        return Lineage.from_dict(scaling["lineage"]) if "lineage" in scaling else None
    except (TypeError, ValueError, AttributeError):
        raise _not_a_scaling(scaling) from None


def _not_a_scaling(scale: object) -> TileAssetsError:
    return TileAssetsError(
        f"scale is {reprlib.repr(scale)}. Pass {' or '.join(METHODS)}, or the `scaling` of "
        "another loader."
    )


def given_scaling(scale: object, columns: Mapping[str, Sequence[str]]) -> Scaling | None:
    """Validate and return `scale` if it is another loader's scaling, and not a method's name."""
    if not isinstance(scale, Mapping):
        if scale is not None:
            check_choice("scale", scale, METHODS)
        return None
    try:
        kept = {
            array: {name: [float(origin), float(unit)] for name, (origin, unit) in pairs.items()}
            for array, pairs in scale["columns"].items()
        }
        method = scale["method"] and check_choice("scale", scale["method"], METHODS)
        lineage = lineage_of(scale)
        order = {name: at for at, name in enumerate(scale.get("order", ()))}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise _not_a_scaling(scale) from None
    unknown = kept.keys() - columns.keys() or {
        name for array in kept for name in kept[array].keys() - columns[array]
    }
    if unknown:
        raise TileAssetsError(
            f"The scaling was fitted on other features: {format_list(sorted(unknown))} differ. "
            "Take it from a loader of the same class, kind of collection and features."
        )
    # A scaling may have been saved with sorted keys. What `order` lacks takes the table's order.
    ordered = {
        array: sorted((n for n in names if n in kept[array]), key=lambda name: order.get(name, 0))
        for array, names in columns.items()
        if array in kept
    }
    kept = {array: {name: kept[array][name] for name in names} for array, names in ordered.items()}
    scaling: Scaling = {"method": method, "columns": kept}
    if lineage:
        scaling["lineage"] = lineage.to_dict()
    return scaling | {"order": list(order)} if order else scaling
