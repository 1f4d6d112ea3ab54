"""Batching: the same graph over a new leading axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorweld._core.index import Dim
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._ops import broadcast


def batch(outputs: Sequence[Node], stacks: Mapping[Node, Node], size: Dim) -> list[Node]:
    """`outputs` for each of `size` values of some nodes, which `stacks` holds along axis 0."""
    mapped = dict(stacks)
    for node in ordered(outputs, stop=stacks):
        flags = [x in mapped for x in node.inputs]
        if node not in stacks and any(flags):
            mapped[node] = node.op.batch(node, [mapped.get(x, x) for x in node.inputs], flags)
    return [mapped.get(x) or broadcast(x, (size, *x.shape), [0]) for x in outputs]
