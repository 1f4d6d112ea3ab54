"""Write running totals, sorts and searches in terms of what a device can do."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld import _ops as ops
from tensorweld._graph.body import rebuild_inside, with_inner
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._rewrite.expand import ranking, running, sorting
from tensorweld._rewrite.expand.parts import is_short

_KINDS = (ops.Running, ops.Ordering, ops.Search)


def expanded(roots: Sequence[Node], sequential: bool) -> list[Node]:
    """`sequential` says whether the device can run the primitives of that kind."""

    def change(node: Node) -> Node:
        op = node.op
        if not isinstance(op, _KINDS) or 0 in node.shape:  # a rule does away with an empty one
            return node
        if isinstance(op, ops.Search):
            return ranking.searched(node.inputs[0], node.inputs[1], op.right)
        if isinstance(op, ops.Running):
            if is_short(node.shape[op.axis]):
                return running.unrolled(op, node.inputs)
            return node if sequential else running.by_doubling(op, node.inputs)
        (x,) = node.inputs
        if sequential and not is_short(x.shape[-1]):
            if isinstance(op, ops.Order):
                return sorting.order(x, op.descending, op.count)
            return sorting.values(x, op.descending)
        order = ranking.order(x, op.descending)
        if isinstance(op, ops.Order):
            return ops.Slice(x.rank - 1, 0, op.count)(order)
        return ops.Gather(x.rank - 1)(x, order)

    if not any(isinstance(node.op, _KINDS) for node in with_inner(ordered(roots))):
        return list(roots)
    return rebuild_inside(roots, change)
