"""Graphs as pictures, laid out by Graphviz."""

from html import escape
from pathlib import Path
from typing import cast

import graphviz
import networkx as nx

from tile_assets._src.errors import TileAssetsError, format_list, plural, printable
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
_ROLES = {"root": _ROOT, "output": _OUTPUT}
_LEGEND = "Data flows down. Yellow: a root. Green: the output. Dashed: a call."


def draw(structure: Structure, computation: int | None = None) -> graphviz.Digraph:
    if computation is not None:
        return _nodes(
            structure, [structure.numbered(computation)], structure.computation_label(computation)
        )
    if len(structure.graph) <= WHOLE_GRAPH_LIMIT:
        return _nodes(structure, structure.computations, structure.summary())
    return _call_tree(structure)


def _label(*lines: str) -> str:
    """Escape a label. Graphviz interprets backslashes, entities and angle brackets."""
    escaped = (graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines)
    return cast(str, graphviz.nohtml(r"\n".join(escaped)))


def _canvas(structure: Structure, subtitle: str, legend: str) -> graphviz.Digraph:
    font = {"fontname": "Helvetica,Arial,sans-serif", "fontsize": "11"}
    return graphviz.Digraph(
        "graph",
        graph_attr=font
        | {
            "label": _label(structure.name, subtitle, legend, " "),
            "labelloc": "t",
            "ranksep": "0.3",
            "pad": "0.2",
        },
        node_attr=font
        | {"shape": "box", "style": "rounded,filled", "fillcolor": "white", "height": "0.3"},
        edge_attr=font | {"color": "#475569", "arrowsize": "0.7"},
    )


def _nodes(structure: Structure, shown: list[Computation], subtitle: str) -> graphviz.Digraph:
    graph, inside = structure.graph, {found.id for found in shown}
    large = sum(len(found.nodes) for found in shown) > WHOLE_GRAPH_LIMIT
    undrawn, far = _simplified(structure, shown[0]) if large else (set(), {})
    if undrawn:
        subtitle += f", without the {len(undrawn):,} nodes that are furthest from its end"
    picture = _canvas(structure, subtitle, _LEGEND + " Distant operands are listed." * bool(far))
    if large:
        picture.attr(nslimit="0.1", nslimit1="1", mclimit="0.1", splines="line")
    for found in shown:
        drawn = [node for node in found.nodes if node not in undrawn]
        # Graphviz is slow to draw a box of this size, and a large computation is shown alone.
        with picture.subgraph(name=f"{'nodes' if large else 'cluster'}_{found.id}") as box:
            place = "entry" if found is structure.entry else found.place.removeprefix("at ")
            box.attr(
                label=_label(f"{structure.computation_label(found.id)} ({place})"), labeljust="l"
            )
            box.attr(style="rounded,filled", fillcolor="#f1f5f9", color="#94a3b8")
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
                box.node(str(node), _label(*lines), **_ROLES.get(role, {}))
        for node in drawn:
            listed = set(far.get(node, ()))
            for operand, edge in graph.pred[node].items():
                callee, tail = graph.nodes[operand]["computation_id"], str(operand)
                if callee not in inside:
                    tail = f"callee_{node}_{callee}"
                    picture.node(
                        tail, _label(structure.computation_label(callee)), style="dashed,rounded"
                    )
                if operand not in listed:
                    picture.edge(tail, str(node), **(_CALL if edge["is_call"] else {}))
    return picture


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


def _call_tree(structure: Structure) -> graphviz.Digraph:
    legend = "The call tree, with identical computations folded. Results flow to the right."
    picture = _canvas(structure, structure.summary(), legend)
    picture.attr(rankdir="LR")
    alike: dict[int, list[Computation]] = {}
    for found in structure.computations:
        alike.setdefault(structure.first_identical[found.id], []).append(found)
    for number, (found, *twins) in alike.items():
        is_entry = found is structure.entry
        title = structure.computation_label(found.id) + (
            f" and {len(twins):,} identical" if twins else ""
        )
        result = f"{'output' if is_entry else 'root'}: {structure.describe(found.root)}"
        title += " (entry)" if is_entry else " (uncalled)" * (found.depth < 0)
        label = _label(title, plural(len(found.nodes), "node"), result)
        picture.node(str(number), label, **(_OUTPUT if is_entry else {"fillcolor": "#f1f5f9"}))
        for group in structure.callees(found):
            times = f" ×{group.calls:,}" if group.calls > 1 else ""  # noqa: RUF001
            callee = structure.first_identical[group.computations[0]]
            picture.edge(
                str(callee), str(number), label=_label(f" {group.opcode}{times} "), **_CALL
            )
    return picture


_STYLE = """
body { font-family: sans-serif; margin: 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere }
pre { font-size: 14px; overflow: auto }
.picture { border: 1px solid #ddd; max-height: 85vh; overflow: auto }
"""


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
        raise TileAssetsError(f"Cannot tell what to write to {to}. End it in {', '.join(FORMATS)}.")
    picture = draw(structure, computation)
    if suffix == ".dot":
        return str(picture.source)
    if suffix == ".svg":
        return to_svg(picture)
    name = escape(printable(structure.name))
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{name}</title>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<style>{_STYLE}</style>\n<body><h1>{name}</h1>\n<pre>{escape(structure.text())}</pre>\n"
        f'<div class="picture" tabindex="0">{to_svg(picture)}</div></body></html>\n'
    )
