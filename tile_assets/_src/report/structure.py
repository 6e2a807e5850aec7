"""A graph's computations and calls, ready to be told or drawn."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import polars as pl

from tile_assets._src.errors import TileAssetsError, format_list, plural, printable
from tile_assets._src.kinds import KINDS, kind_in, read_graph
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.read.graphs import DiGraph, as_digraph
from tile_assets._src.read.shard_arrays import graph_records
from tile_assets._src.schema.graph import Graph
from tile_assets._src.sources.dag import depths
from tile_assets._src.sources.discovery import SourceFile
from tile_assets._src.sources.npz import BadFileError, NpzFile
from tile_assets._src.tables.inputs import Graphs
from tile_assets._src.tables.registry import tables_of

if TYPE_CHECKING:
    from tile_assets._src.sources.hlo.module import Module

_MAX_LINES = 200
_MAX_LISTED = 12


@dataclass
class Computation:
    id: int
    nodes: range
    root: int
    depth: int
    calls: list[tuple[int, int]] = field(default_factory=list)
    """Each calling node, with the computation that it calls."""

    @property
    def place(self) -> str:
        return f"at call depth {self.depth}" if self.depth >= 0 else "uncalled"


@dataclass(frozen=True)
class Callees:
    """The calls that one computation makes, with one opcode, to computations that are alike."""

    opcode: str
    computations: list[int]
    calls: int


def _tables(kind: Kind, graph: Graph, *names: str) -> list[pl.DataFrame]:
    graphs, tables = Graphs(kind, {"": graph}), tables_of(kind)
    return [tables[name](graphs) for name in names]


class Structure:
    def __init__(
        self, name: str, node: pl.DataFrame, edge: pl.DataFrame, computation: pl.DataFrame
    ) -> None:
        self.name = name
        # Only a program that was read from HLO has these.
        self._node_names: Sequence[str] = ()
        self._opcodes: Sequence[str] = ()
        self._computation_names: Mapping[int, str] = {}
        ((_, arrays),) = graph_records(node.to_arrow(), edge.to_arrow())
        self.graph: DiGraph = as_digraph(arrays)
        columns = computation[
            "computation_id", "first_node", "node_count", "root_node", "call_depth"
        ]
        self.computations = [
            Computation(number, range(first, first + count), root, depth)
            for number, first, count, root, depth in columns.iter_rows()
        ]
        self.entry = next(found for found in self.computations if found.depth == 0)
        owner = node["computation_id"].to_list()
        for caller, root in edge.filter("is_call")["from", "to"].unique(maintain_order=True).rows():
            self.computations[owner[caller]].calls.append((caller, owner[root]))

    @classmethod
    def of_file(cls, file: SourceFile) -> Self:
        try:
            with file.opened() as (content, _, _):
                archive = NpzFile(content)
                kind = kind_in(archive) or KINDS["tile"]
                graph = read_graph(archive, kind, measured=False)
        except BadFileError as error:
            raise TileAssetsError(f"{file.path}: {error}. Replace the file.") from None
        return cls(file.file_id, *_tables(kind, graph, "node", "edge", "computation"))

    @classmethod
    def of_module(cls, module: "Module") -> Self:
        nodes, arrays = module._nodes, module.arrays
        opcodes, starts = arrays["node_opcode"].astype(np.int64), np.array([*nodes.computations])
        graph = Graph(arrays["node_feat"], opcodes, arrays["edge_index"], node_splits=starts)
        structure = cls(module.name, *_tables(KINDS["tile"], graph, "node", "edge", "computation"))
        structure._node_names, structure._opcodes = nodes.names, nodes.opcodes
        structure._computation_names = dict(enumerate(nodes.computations.values()))
        return structure

    def opcode(self, node: int) -> str:
        return printable(self._opcodes[node] if self._opcodes else self.graph.nodes[node]["opcode"])

    def node_label(self, node: int) -> str:
        return f"{node} %{printable(self._node_names[node])}" if self._node_names else str(node)

    def computation_label(self, number: int) -> str:
        name = self._computation_names.get(number)
        return f"computation {number}" + f" %{printable(name or '')}" * bool(name)

    def tensor(self, node: int) -> str:
        attributes = self.graph.nodes[node]
        if attributes["element_type"] in ("tuple", "token"):
            return str(attributes["element_type"])
        return f"{attributes['element_type']}[{','.join(map(str, attributes['shape']))}]"

    def describe(self, node: int) -> str:
        words = dict.fromkeys((self.opcode(node), self.tensor(node)))  # Not "tuple tuple".
        return f"node {self.node_label(node)}, {' '.join(words)}"

    @cached_property
    def first_identical(self) -> dict[int, int]:
        """For each computation, the first with the same opcodes, shapes, edges and callees."""
        firsts: dict[object, int] = {}
        first_identical: dict[int, int] = {}
        pairs = [(found.id, callee) for found in self.computations for _, callee in found.calls]
        levels = depths(len(self.computations), *np.array(pairs, np.int64).reshape(-1, 2).T)
        for found in sorted(self.computations, key=lambda found: -levels[found.id]):
            start, nodes = found.nodes.start, found.nodes
            body = tuple(
                (
                    self.opcode(node),
                    self.tensor(node),
                    tuple(operand - start for operand in self.graph.pred[node] if operand in nodes),
                )
                for node in nodes
            )
            calls = tuple(
                (caller - start, first_identical[callee]) for caller, callee in found.calls
            )
            first_identical[found.id] = firsts.setdefault(
                (body, calls, found.root - start), found.id
            )
        lowest: dict[int, int] = {}
        return {
            number: lowest.setdefault(first_identical[number], number)
            for number in sorted(first_identical)
        }

    @cached_property
    def _copies(self) -> Counter[int]:
        return Counter(self.first_identical.values())

    def size_and_copies(self, computation: Computation) -> str:
        """Count a computation's nodes, and the identical computations in the whole program."""
        copies = self._copies[self.first_identical[computation.id]]
        size = plural(len(computation.nodes), "node")
        return f"{size}, one of {copies:,} identical" if copies > 1 else size

    def callees(self, computation: Computation) -> list[Callees]:
        groups: dict[tuple[str, int], Counter[int]] = {}
        for caller, callee in computation.calls:
            groups.setdefault((self.opcode(caller), self.first_identical[callee]), Counter())[
                callee
            ] += 1
        return [
            Callees(opcode, sorted(group), group.total()) for (opcode, _), group in groups.items()
        ]

    def summary(self) -> str:
        return (
            f"{plural(len(self.graph), 'node')}, {plural(self.graph.number_of_edges(), 'edge')}, "
            f"{plural(len(self.computations), 'computation')}"
        )

    def text(self) -> str:
        """Describe the output, the roots and the call tree.

        For an npz file, it has no user's text.
        """
        roots = [node for node in self.graph if self.graph.nodes[node]["is_root"]]
        listed = ", ".join(map(self.node_label, roots[:_MAX_LISTED])) or "none"
        more = f" and {len(roots) - _MAX_LISTED:,} more" if len(roots) > _MAX_LISTED else ""
        tree = list(self._tree())
        if len(tree) > _MAX_LINES:
            tree[_MAX_LINES:] = [f"… and {plural(len(tree) - _MAX_LINES, 'more line')}"]
        lines = [f"Output: {self.describe(self.entry.root)}", f"Roots:  {listed}{more}"]
        if len(roots) != len(self.computations):
            lines.append("The roots do not divide this graph, so it counts as one computation.")
        if uncalled := [self.computation_label(c.id) for c in self.computations if c.depth < 0]:
            lines.append(f"Uncalled: {format_list(uncalled, _MAX_LISTED)}")
        return "\n".join([*lines, "", *tree])

    def numbered(self, number: int) -> Computation:
        if not 0 <= number < len(self.computations):
            raise TileAssetsError(
                f"{self.name} has no computation {number}. "
                f"Give one from 0 to {len(self.computations) - 1}."
            )
        return self.computations[number]

    def listing(self, number: int) -> str:
        """List one computation, node by node."""
        found, lines = self.numbered(number), []
        for node in found.nodes[:_MAX_LINES]:
            operands = [
                self.computation_label(self.graph.nodes[operand]["computation_id"])
                if edge["is_call"]
                else str(operand)
                for operand, edge in self.graph.pred[node].items()
            ]
            call = f"{self.opcode(node)}({', '.join(operands)})"
            lines.append(f"  {self.node_label(node)} = {self.tensor(node)} {call}")
        if len(found.nodes) > _MAX_LINES:
            lines.append(f"  … and {plural(len(found.nodes) - _MAX_LINES, 'more node')}")
        title = (
            f"C{self.computation_label(number)[1:]}, {found.place}, "
            f"root: {self.describe(found.root)}"
        )
        return "\n".join([title, *lines])

    def _tree(self) -> Iterator[str]:
        opened: set[int] = set()
        stack = [("", "", "entry:", self.entry)]
        while stack:
            branch, indent, how, found = stack.pop()
            again = " (calls as above)" if found.id in opened and found.calls else ""
            yield (
                f"{branch}{how} {self.computation_label(found.id)} "
                f"({self.size_and_copies(found)}), root: {self.describe(found.root)}{again}"
            )
            groups = [] if found.id in opened else self.callees(found)
            opened.add(found.id)
            for position, group in enumerate(reversed(groups)):
                fork, rail = ("├─ ", "│  ") if position else ("└─ ", "   ")
                times = f" ×{group.calls:,}" if group.calls > 1 else ""  # noqa: RUF001
                callee = self.computations[group.computations[0]]
                how = f"{group.opcode}{times} calls"
                stack.append((indent + fork, indent + rail, how, callee))
