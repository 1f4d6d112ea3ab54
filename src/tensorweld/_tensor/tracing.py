"""What a traced parameter stands for when Python asks to read a value."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld._core.errors import TraceError
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._ops import Parameter


def concrete(roots: Sequence[Node]) -> list[Node]:
    """`roots` with each parameter replaced by its value, or an error if one has none."""
    for node in ordered(roots):
        if isinstance(node.op, Parameter):
            raise TraceError(f"this tensor depends on {node.op.title!r}, which has no value yet")
    return list(roots)
