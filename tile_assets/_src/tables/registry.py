"""The tables that a collection has: the built-in ones, and a project's features."""

from collections.abc import Iterable, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

from tile_assets._src.errors import TileAssetsError, suggest
from tile_assets._src.kinds import KINDS
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.tables.choice import choice
from tile_assets._src.tables.column_stats import column_stats
from tile_assets._src.tables.computation import computation
from tile_assets._src.tables.config import config
from tile_assets._src.tables.edge import edge
from tile_assets._src.tables.file import file
from tile_assets._src.tables.graph_features import graph_features
from tile_assets._src.tables.node import node
from tile_assets._src.tables.node_sums import node_sums
from tile_assets._src.tables.opcode_counts import opcode_counts
from tile_assets._src.tables.table import Table
from tile_assets._src.tables.training import training

# Each table comes after the tables that it is made from.
_DECLARED = (
    file,
    node,
    edge,
    config,
    choice,
    computation,
    opcode_counts,
    node_sums,
    graph_features,
    training,
    column_stats,
)
BUILT_IN = [table.name for table in _DECLARED]
_OTHER_ASSETS = (
    "raw_npz",
    "converted_npz",
    "examples",
    "tfrecords",
    "ranker",
    "predictions",
    "scores",
    "baseline",
    "comparison",
)


class Named(Protocol):
    """A feature, a curation or a model."""

    @property
    def name(self) -> str: ...

    @property
    def title(self) -> str: ...

    @property
    def kinds(self) -> tuple[str, ...]: ...


def tables_of(kind: Kind, features: Sequence[Table] = ()) -> dict[str, Table]:
    """Return a collection's tables with their columns, each after its inputs."""
    own = in_build_order(kind, features)
    return _resolved(kind, own) if own else dict(_built_in(kind))


@cache
def _built_in(kind: Kind) -> dict[str, Table]:
    return _resolved(kind, [])


def _resolved(kind: Kind, features: Sequence[Table]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for declared in _DECLARED:
        if declared.joins:
            tables |= {feature.name: feature for feature in features}
        if kind.name in declared.kinds:
            tables[declared.name] = declared.resolved(kind, tables)
    return tables


def in_build_order(kind: Kind, features: Sequence[Table]) -> list[Table]:
    """Return a kind's features as they were listed, except that each follows those it takes."""
    features = [feature for feature in features if kind.name in feature.kinds]
    named, built_in = {feature.name: feature for feature in features}, _built_in(kind)
    allowed = [name for name, table in (built_in | named).items() if not table.has_labels]
    for feature in features:
        for name in set(feature.inputs) - set(allowed):
            others = [each for each in allowed if each != feature.name]
            why = (
                "which is made from labels, and no feature may see those."
                if name in built_in or name in named or name == "examples"
                else f"which is no table or feature of {kind.name} collections."
                + suggest(name, others)
            )
            raise TileAssetsError(
                f"{feature.title} takes {name}, {why} Name its parameters after "
                f"{', '.join(others)}, or list it among the features even if it is built in, or "
                "set the kinds."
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


def check_names(declared: Iterable[Named]) -> None:
    """Refuse a name that is taken."""
    taken = {(kind, name) for kind in KINDS for name in (*BUILT_IN, *_OTHER_ASSETS)}
    for each in declared:
        # Some file systems ignore case.
        if (names := {(kind, each.name.lower()) for kind in each.kinds}) & taken:
            raise TileAssetsError(
                f"{each.title} has the name of another table, asset or feature. Rename it."
            )
        taken |= names


def require_features(features: Iterable[object]) -> None:
    for each in features:
        if isinstance(each, Table) and each.is_curation:
            raise TileAssetsError(f"{each.title} is not a feature. Pass it as curation=.")
        if not (isinstance(each, Table) and each.is_feature):
            raise TileAssetsError(
                f'{each!r} is not a feature. Write @tile_assets.feature(per="graph") above your '
                "function, or take a built-in one from tile_assets.features."
            )
