"""A graph as text, one operation a line."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from tensorweld._graph.body import bodies_of, type_text
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered


def to_text(outputs: Mapping[str, Node]) -> str:
    numbers: dict[Node, str] = {}
    lines = list(_lines(outputs.values(), numbers, itertools.count()))
    lines += [f"output {name!r} = {numbers[node]}" for name, node in outputs.items()]
    return "\n".join(lines)


def _lines(roots: Iterable[Node], numbers: dict[Node, str], count: Iterator[int]) -> Iterator[str]:
    """Each body stands indented below its call."""
    for node in ordered(roots):
        numbers[node] = f"%{next(count)}"
        operands = " ".join(numbers[x] for x in node.inputs)
        yield f"{numbers[node]}: {type_text(node)} = {node.op.label()} {operands}".rstrip()
        for body in bodies_of(node):
            own: dict[Node, str] = {}
            yield from (f"  {line}" for line in _lines(body.outputs, own, count))
            yield f"  gives {' '.join(own[x] for x in body.outputs)}"
