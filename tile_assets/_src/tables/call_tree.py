"""Recovering computations from roots and edges, for many graphs at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.schema.graph import Graph
from tile_assets._src.schema.names import NODE_FEATURES, OPCODES
from tile_assets._src.schema.runs import positions
from tile_assets._src.sources.dag import depths
from tile_assets._src.utils.numbers import Ints, offsets

_IS_ROOT = NODE_FEATURES.index("is_root")
_MAY_CALL = np.isin(
    OPCODES,
    (
        *("all-reduce", "all-reduce-start", "async-done", "async-start", "async-update", "call"),
        *("conditional", "custom-call", "fusion", "map", "reduce", "reduce-scatter"),
        *("reduce-window", "scatter", "select-and-scatter", "sort", "unknown", "while"),
    ),
)

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Computations:
    """The graphs' nodes and edges are numbered end to end, and so are the computations."""

    of_node: Ints
    is_call: Flags
    graph: Ints
    first: Ints
    root: Ints
    is_entry: Flags
    call_depth: Ints
    unconventional: Flags
    """For each graph, whether it breaks the convention and so counts as one computation."""

    @property
    def uncalled_counts(self) -> Ints:
        """For each graph, how many computations its entry never reaches."""
        return np.bincount(self.graph[self.call_depth < 0], minlength=len(self.unconventional))

    @property
    def ids(self) -> NDArray[np.int32]:
        """Each computation's number within its graph."""
        return positions(np.bincount(self.graph))


def find_computations(graphs: Sequence[Graph]) -> Computations:
    bounds = offsets([len(graph.node_opcode) for graph in graphs])
    starts, count = bounds[:-1], int(bounds[-1])
    owner = np.repeat(np.arange(len(graphs)), np.diff(bounds))
    placed = list(zip(graphs, starts, strict=True))
    consumers, operands = np.concatenate([graph.edge_index + at for graph, at in placed]).T
    splits = np.concatenate([graph.node_splits + at for graph, at in placed])
    is_root = np.concatenate([graph.node_feat[:, _IS_ROOT] for graph in graphs]) != 0
    may_call = _MAY_CALL[np.concatenate([graph.node_opcode for graph in graphs])]

    roots = np.flatnonzero(is_root)
    neighbours = owner[roots[:-1]] == owner[roots[1:]]
    left, right = roots[:-1][neighbours], roots[1:][neighbours]

    # One boundary lies between each two roots, where only edges that end on a root cross it.
    # The best such place is named in node_splits, the next best is crossed by callers alone,
    # and among equals the earliest wins, so that loose nodes join the computation that follows.
    possible = _uncrossed(count, consumers, operands, ~is_root[operands])
    likely = possible & _uncrossed(count, consumers, operands, ~may_call[consumers])
    named = possible & np.isin(np.arange(count), splits)
    cuts = np.full(len(left), count)
    for candidates in (possible, likely, named):
        places = np.append(np.flatnonzero(candidates), count)
        earliest = places[np.searchsorted(places, left, side="right")]
        cuts = np.where(earliest <= right, earliest, cuts)

    broken = np.bincount(owner[roots], minlength=len(graphs)) == 0
    broken[owner[left[cuts == count]]] = True
    consumed = np.bincount(operands, minlength=count) > 0
    # A broken graph's output is taken to be its last sink, preferably one that is a root.
    relevance = (2 * ~consumed + is_root) * count + np.arange(count)
    stand_in = np.maximum.reduceat(relevance, starts) % count

    while True:
        first = np.union1d(starts, cuts[~broken[owner[left]]])
        root = np.union1d(roots[~broken[owner[roots]]], stand_in[broken])
        graph = owner[first]
        of_node = np.searchsorted(first, np.arange(count), side="right") - 1
        is_call = of_node[consumers] != of_node[operands]
        callers, callees = of_node[consumers[is_call]], of_node[operands[is_call]]
        depth = depths(len(first), callers, callees)
        if (depth >= 0).all():
            depth = _depths_from_entries(graph, depth, callers, callees)
            return Computations(of_node, is_call, graph, first, root, depth == 0, depth, broken)
        broken[graph[depth < 0]] = True  # Its calls recurse.


def _depths_from_entries(graph: Ints, depth: Ints, callers: Ints, callees: Ints) -> Ints:
    """Count only the calls that start at an entry, and give -1 to what those never reach.

    Of a graph's computations that nothing calls, the last is its entry, as XLA orders them.
    """
    tops = np.flatnonzero(depth == 0)
    entries = tops[np.diff(graph[tops], append=len(graph)) != 0]
    if len(entries) == len(tops):
        return depth
    reached = np.full(len(depth), -1)
    reached[entries] = 0
    order = np.argsort(depth[callers], kind="stable")  # Each caller comes after its own callers.
    for caller, callee in zip(callers[order].tolist(), callees[order].tolist(), strict=True):
        if reached[caller] >= 0:
            reached[callee] = max(reached[callee], reached[caller] + 1)
    return reached


def _uncrossed(count: int, consumers: Ints, operands: Ints, chosen: Flags) -> Flags:
    """Return, for each node, whether a cut just before it would cross none of the chosen edges."""
    ends = consumers[chosen], operands[chosen]
    opened = np.bincount(np.minimum(*ends) + 1, minlength=count + 1)
    closed = np.bincount(np.maximum(*ends) + 1, minlength=count + 1)
    uncrossed: Flags = np.cumsum(opened - closed)[:count] == 0
    return uncrossed
