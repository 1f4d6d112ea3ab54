"""A graph in Graphviz's DOT language."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator, Mapping

from tensorweld._graph.body import bodies_of, type_text
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered

_PREAMBLE = (
    "digraph tensorweld {",
    '  graph [fontname="Helvetica", fontsize=14, nodesep=0.25, ranksep=0.3];',
    '  node [fontname="Helvetica", fontsize=11, shape=box, style="filled,rounded", color=gray50];',
    '  edge [fontname="Helvetica", fontsize=9, color=gray40, arrowsize=0.7];',
)
_LEAF, _OPERATION, _OUTPUT = "#dbeafe", "#f5f5f4", "#fde68a"
_LONGEST_STRING = 2000  # Graphviz refuses long strings, but joins short ones


class Dot(str):
    """DOT source. A notebook shows it as a picture if Graphviz's `dot` is installed."""

    __slots__ = ()

    def _repr_svg_(self) -> str | None:
        if (program := shutil.which("dot")) is None:
            return None
        drawn = subprocess.run([program, "-Tsvg"], input=self.encode(), capture_output=True)
        return drawn.stdout.decode() if drawn.returncode == 0 else None


def to_dot(outputs: Mapping[str, Node]) -> Dot:
    return Dot("\n".join([*_PREAMBLE, *(f"  {line}" for line in _body(outputs, "n")), "}\n"]))


def side_by_side(graphs: Mapping[str, Mapping[str, Node]]) -> Dot:
    """Several graphs, each in a frame under its title."""
    lines = list(_PREAMBLE)
    for number, (title, outputs) in enumerate(graphs.items()):
        lines += [f"  subgraph cluster_{number} {{", f"    label={_quoted(title)}; color=gray70;"]
        lines += [*(f"    {line}" for line in _body(outputs, f"g{number}n")), "  }"]
    return Dot("\n".join([*lines, "}\n"]))


def _body(outputs: Mapping[str, Node], prefix: str) -> Iterator[str]:
    marks: dict[Node, list[str]] = {}
    for name, node in outputs.items():
        marks.setdefault(node, []).append(f"output {name}")
    names: dict[Node, str] = {}
    for node in ordered(outputs.values()):
        names[node] = f"{prefix}{len(names)}"
        label = _quoted(node.op.caption(), type_text(node), *marks.get(node, ()))
        colour = _OUTPUT if node in marks else _OPERATION if node.inputs else _LEAF
        border = ", peripheries=2" if node in marks else ""
        yield f'{names[node]} [label={label}, fillcolor="{colour}"{border}];'
        numbered = len(node.inputs) > 1 and not node.op.commutative
        for position, x in enumerate(node.inputs):
            order = f' [label=" {position}"]' if numbered else ""
            yield f"{names[x]} -> {names[node]}{order};"
        for number, body in enumerate(bodies_of(node)):
            inside = f"{names[node]}b{number}n"
            yield f'subgraph cluster_{inside} {{ label="body {number}"; style=dashed;'
            yield from _body({str(n): x for n, x in enumerate(body.outputs)}, inside)
            yield "}"
            yield f"{inside}{len(body.nodes) - 1} -> {names[node]} [style=dashed];"


def _quoted(*lines: str) -> str:
    """A DOT string that shows `lines` as they are, whatever characters they hold."""
    shown = "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in s) for s in lines)
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})
    starts = range(0, max(len(shown), 1), _LONGEST_STRING)
    return " + ".join(f'"{shown[n : n + _LONGEST_STRING].translate(escapes)}"' for n in starts)
