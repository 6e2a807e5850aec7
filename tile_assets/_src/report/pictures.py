"""Graphs as pictures, laid out by Graphviz."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import graphviz
import networkx as nx

from tile_assets._src.errors import TileAssetsError, format_list, printable
from tile_assets._src.report import templates
from tile_assets._src.report.structure import Computation, Structure

WHOLE_GRAPH_LIMIT = 300
"""A graph with more nodes is drawn as its call tree."""
_LONGEST_EDGE = 3
_MOST_NODES = 2500
"""Graphviz takes seconds for this many, and far over a minute for 17,000."""
FORMATS = (".svg", ".html", ".dot")

_CALL = {"style": "dashed", "color": "#c2410c", "fontcolor": "#c2410c", "penwidth": "1.5"}
_ROOT = {"fillcolor": "#fde68a", "penwidth": "1.5"}
_OUTPUT = {"fillcolor": "#86efac", "peripheries": "2"}
_BOX = "#f1f5f9"
_CAPTION = {"shape": "plaintext", "fillcolor": _BOX, "fontcolor": "#475569", "class": "caption"}
_ROLES = {"root": _ROOT, "output": _OUTPUT}
_LEGEND = "Data flows down. Yellow: a root. Green: the output. Dashed: a call."


@dataclass(frozen=True)
class Picture:
    graph: graphviz.Digraph
    subtitle: str
    legend: str
    focus: int
    """The node on which a page opens, if the whole graph is too large to read."""

    def with_heading(self, name: str) -> graphviz.Digraph:
        """Return the graph with the title and legend in it, for use outside a page."""
        graph = self.graph.copy()
        graph.attr(label=_label(name, self.subtitle, self.legend, " "), labelloc="t")
        return graph


def draw(structure: Structure, computation: int | None = None) -> Picture:
    if computation is not None:
        found = structure.numbered(computation)
        place = "entry" if found is structure.entry else found.place
        return _nodes(structure, [found], f"{structure.computation_label(computation)}, {place}")
    if len(structure.graph) <= WHOLE_GRAPH_LIMIT:
        return _nodes(structure, structure.computations, structure.summary())
    return _call_tree(structure)


def _label(*lines: str) -> str:
    """Escape a label. Graphviz interprets backslashes, entities and angle brackets."""
    escaped = (graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines)
    return cast(str, graphviz.nohtml(r"\n".join(escaped)))


def _canvas() -> graphviz.Digraph:
    font = {"fontname": "Helvetica,Arial,sans-serif", "fontsize": "11"}
    return graphviz.Digraph(
        "graph",
        # Edges are drawn first, so that they pass behind a node and never through its text.
        graph_attr=font | {"outputorder": "edgesfirst", "ranksep": "0.3", "pad": "0.2"},
        node_attr=font
        | {"shape": "box", "style": "rounded,filled", "fillcolor": "white", "height": "0.3"},
        edge_attr=font | {"color": "#475569", "arrowsize": "0.7"},
    )


def _nodes(structure: Structure, shown: list[Computation], subtitle: str) -> Picture:
    graph, inside = structure.graph, {found.id for found in shown}
    large = sum(len(found.nodes) for found in shown) > WHOLE_GRAPH_LIMIT
    undrawn, far = _simplified(structure, shown[0]) if large else (set(), {})
    if undrawn:
        subtitle += f", without the {len(undrawn):,} nodes that are furthest from its end"
    picture = _canvas()
    if large:
        picture.attr(nslimit="0.1", nslimit1="1", mclimit="0.1", splines="line")
        picture.edge_attr.update(tailport="s", headport="n")  # So that they run between the rows.
    for found in shown:
        drawn = [node for node in found.nodes if node not in undrawn]
        # A computation that is shown alone needs no box, and Graphviz is slow to draw a large one.
        with picture.subgraph(name=f"{'cluster' if shown[1:] else 'nodes'}_{found.id}") as box:
            if shown[1:]:
                box.attr(style="rounded,filled", fillcolor=_BOX, color="#94a3b8")
                place = "entry" if found is structure.entry else found.place.removeprefix("at ")
                caption = _label(structure.computation_label(found.id), f"({place})")
                # Edges avoid a node, but would cross the box's own label.
                box.node(f"caption_{found.id}", caption, **_CAPTION)
            for node in drawn:
                attributes = graph.nodes[node]
                role = (
                    "output" if attributes["is_output"] else "root" if attributes["is_root"] else ""
                )
                lines = [
                    f"{structure.node_label(node)} {structure.opcode(node)}",
                    structure.tensor(node),
                ]
                lines[0] += f" ({role})" if role else ""
                lines += [f"from {format_list(far[node], 4)}"] if node in far else []
                box.node(str(node), _label(*lines), id=f"n{node}", **_ROLES.get(role, {}))
        for node in drawn:
            listed = set(far.get(node, ()))
            for operand, edge in graph.pred[node].items():
                callee, tail = graph.nodes[operand]["computation_id"], str(operand)
                if callee not in inside:
                    tail = f"callee_{node}_{callee}"
                    picture.node(
                        tail,
                        _label(structure.computation_label(callee)),
                        style="dashed,rounded,filled",
                    )
                if operand not in listed:
                    picture.edge(tail, str(node), **(_CALL if edge["is_call"] else {}))
    legend = _LEGEND + " Distant operands are listed." * bool(far)
    return Picture(picture, subtitle, legend, (structure.entry if shown[1:] else shown[0]).root)


def _simplified(
    structure: Structure, computation: Computation
) -> tuple[set[int], dict[int, list[int]]]:
    """Return the nodes to leave out, and the operands to list in place of a long edge."""
    graph = structure.graph.subgraph(computation.nodes)
    levels = nx.topological_generations(graph.reverse(copy=False))
    height = {node: level for level, nodes in enumerate(levels) for node in nodes}
    undrawn = set(list(height)[_MOST_NODES:]) - {computation.root}
    far: dict[int, list[int]] = {}
    for operand, consumer in graph.edges:
        if operand in undrawn or height[operand] - height[consumer] > _LONGEST_EDGE:
            far.setdefault(consumer, []).append(operand)
    return undrawn, far


def _call_tree(structure: Structure) -> Picture:
    picture = _canvas()
    picture.attr(rankdir="LR")
    for number in dict.fromkeys(structure.first_identical[c.id] for c in structure.computations):
        found = structure.computations[number]
        is_entry = found is structure.entry
        title = structure.computation_label(number)
        title += " (entry)" if is_entry else " (uncalled)" * (found.depth < 0)
        result = f"{'output' if is_entry else 'root'}: {structure.describe(found.root)}"
        label = _label(title, structure.size_and_copies(found), result)
        style = _OUTPUT if is_entry else {"fillcolor": _BOX}
        picture.node(str(number), label, id=f"n{number}", **style)
        for group in structure.callees(found):
            times = f" ×{group.calls:,}" if group.calls > 1 else ""  # noqa: RUF001
            callee = structure.first_identical[group.computations[0]]
            picture.edge(
                str(callee), str(number), label=_label(f" {group.opcode}{times} "), **_CALL
            )
    legend = "The call tree, with identical computations folded. Results flow to the right."
    focus = structure.first_identical[structure.entry.id]
    return Picture(picture, structure.summary(), legend, focus)


def to_svg(picture: graphviz.Digraph) -> str:
    try:
        svg: str = picture.pipe(format="svg", encoding="utf-8", quiet=True)
    except graphviz.ExecutableNotFound:
        raise TileAssetsError(
            "Drawing needs Graphviz's `dot` program, which is not on PATH. Install it with "
            "`apt-get install graphviz` or `brew install graphviz`, or write a .dot file instead."
        ) from None
    except graphviz.CalledProcessError as error:
        raise TileAssetsError(
            f"Graphviz could not lay out this graph: {error.stderr.strip()[-300:]}. "
            "Draw one part with --computation, or write a .dot file instead."
        ) from None
    return svg[svg.index("<svg") :]


def render(structure: Structure, computation: int | None, to: Path) -> str:
    suffix = to.suffix.lower()
    if suffix not in FORMATS:
        raise TileAssetsError(
            f"{to} has no known picture format. End its name in {', '.join(FORMATS)}."
        )
    picture = draw(structure, computation)
    if suffix == ".html":
        return templates.render(
            "graph.html",
            name=printable(structure.name),
            picture=picture,
            svg=to_svg(picture.graph),
            text=structure.text() if computation is None else structure.listing(computation),
        )
    graph = picture.with_heading(structure.name)
    return str(graph.source) if suffix == ".dot" else to_svg(graph)
