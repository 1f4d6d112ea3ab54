"""Make one example's step of a loop harmless once that example has finished."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorweld import _ops as ops
from tensorweld._control.drafts import Carry
from tensorweld._core import dtypes
from tensorweld._graph import walk
from tensorweld._graph.node import Node


def idling(carries: Sequence[Carry]) -> list[Node]:
    """Updates that change nothing and raise nothing where the first carry is false.

    A carry that scatters change drops their rows, since choosing all of it would take far longer.
    """
    going, scatters = carries[0].parameter, [_scatters(x) for x in carries]
    dropping = {x for some in scatters for x in some}
    new: dict[Node, Node] = {}

    def unless_done(x: Node, other: Node) -> Node:
        return ops.where(ops.broadcast_to(going, x.shape), x, other)

    for node in walk.ordered(x.update for x in carries):
        op, inputs = node.op, [new[x] for x in node.inputs]
        if isinstance(op, ops.CheckIndex):
            inputs[0] = unless_done(inputs[0], ops.full_like(inputs[0], 0))
        elif node in dropping and isinstance(op, ops.Scatter):
            ids = inputs[1]
            ids = ids if dtypes.kind(ids.dtype) == "i" else ops.cast(ids, dtypes.int64)
            op, inputs[1] = replace(op, masked=True), unless_done(ids, ops.full_like(ids, -1))
        new[node] = op(*inputs) if inputs else node
    pairs = zip(carries, scatters, strict=True)
    return [new[y] if some else unless_done(new[y], x) for (x, _, y), some in pairs]


def _scatters(carry: Carry) -> list[Node]:
    """Those that make its update, if nothing else does."""
    node, found = carry.update, []
    while isinstance(node.op, ops.Reshape | ops.Scatter):
        found += [node] if isinstance(node.op, ops.Scatter) else []
        node = node.inputs[0]
    return found if node is carry.parameter else []
