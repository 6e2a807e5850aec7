"""One file for each table. The build, the assets and the reference all follow from them."""

from collections.abc import Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib import import_module

from tile_assets._errors import TileAssetsError, suggest
from tile_assets._kinds.kind import Kind
from tile_assets._tables.table import Table

# Each is the table of that name in the module of that name, and follows those it is made from.
BUILT_IN = [
    "file",
    "node",
    "edge",
    "config",
    "computation",
    "opcode_counts",
    "node_sums",
    "graph_features",
    "training",
    "column_stats",
]


def tables_of(kind: Kind, features: Sequence[Table] = ()) -> dict[str, Table]:
    """A collection's tables with their columns, each after those it is made from."""
    own = [feature for feature in features if kind.name in feature.kinds]
    return _resolved(kind, _in_build_order(kind, own)) if own else dict(_built_in(kind))


@cache
def _built_in(kind: Kind) -> dict[str, Table]:
    return _resolved(kind, [])


def _resolved(kind: Kind, features: Sequence[Table]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for name in BUILT_IN:
        declared: Table = getattr(import_module(f"{__name__}.{name}"), name)
        if declared.joins:
            tables |= {feature.name: feature for feature in features}
        if kind.name in declared.kinds:
            tables[name] = declared.resolved(kind, tables)
    return tables


def _in_build_order(kind: Kind, features: Sequence[Table]) -> list[Table]:
    """As they were listed, except that each follows the features that it takes."""
    named, built_in = {feature.name: feature for feature in features}, _built_in(kind)
    allowed = [*(name for name, table in built_in.items() if not table.has_labels), *named]
    for feature in features:
        for name in set(feature.inputs) - set(allowed):
            others = [each for each in allowed if each != feature.name]
            why = (
                "which holds labels, and no feature may see those."
                if name in built_in or name == "examples"
                else f"which is no table or feature of {kind.name} collections."
                + suggest(name, others)
            )
            raise TileAssetsError(
                f"{feature.title} takes {name}, {why} Name its parameters after "
                f"{', '.join(others)}, or add to the project's features, or set its kinds."
            )
    graph = {f.name: [name for name in f.inputs if name in named] for f in features}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise TileAssetsError(
            f"{named[cycle[0]].title} is in a cycle: {' takes '.join(cycle)}. "
            "Remove one of those parameters."
        ) from None

    def after_inputs(name: str) -> list[str]:
        return [*(earlier for each in graph[name] for earlier in after_inputs(each)), name]

    return [named[name] for name in dict.fromkeys(n for f in named for n in after_inputs(f))]
