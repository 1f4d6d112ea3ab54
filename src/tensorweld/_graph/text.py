"""A graph as text, one operation a line."""

from __future__ import annotations

from collections.abc import Mapping

from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered


def to_text(outputs: Mapping[str, Node]) -> str:
    numbers: dict[Node, str] = {}
    lines = []
    for node in ordered(outputs.values()):
        numbers[node] = f"%{len(numbers)}"
        operands = " ".join(numbers[x] for x in node.inputs)
        lines.append(f"{numbers[node]}: {node.type} = {node.op.label()} {operands}".rstrip())
    lines += [f"output {name!r} = {numbers[node]}" for name, node in outputs.items()]
    return "\n".join(lines)
