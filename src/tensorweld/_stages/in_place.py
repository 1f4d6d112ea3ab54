"""The policy for carries: which are updated in place, and which move between two buffers."""

from __future__ import annotations

from collections.abc import Container

from tensorweld import _ops as ops
from tensorweld._control.calls import Loop
from tensorweld._core.index import bounds
from tensorweld._graph.body import Argument, Call, Result
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._stages.stretches import unshaped

_SMALL_BYTES = 4 << 10  # a second copy stays in the first cache, and spares the kernels an order


def origin(node: Node) -> Node:
    """The value whose memory `node` would best take over, since it is mostly or wholly the same."""
    while True:
        if isinstance(node.op, ops.Reshape | ops.Scatter):
            node = node.inputs[0]
        elif isinstance(node.op, Result) and (
            x := passed_through(node.inputs[0], node.op.position)
        ):
            node = x
        else:
            return node


def handed_on(node: Node) -> Node | None:
    """The operand in whose memory a sort or a call would make `node`."""
    if isinstance(node.op, Result):
        source = passed_through(node.inputs[0], node.op.position)
        return source and unshaped(source)
    return unshaped(node.inputs[0]) if isinstance(node.op, ops.SortKeys) else None


def passed_through(call: Node, position: int) -> Node | None:
    """The input of `call` in whose memory a result is best made."""
    op = call.op
    assert isinstance(op, Call)
    if isinstance(op, Loop):
        return call.inputs[position] if position < op.carries and stays(op, position) else None
    found = (origin(body.outputs[position]).op for body in op.bodies)
    return next((call.inputs[x.position] for x in found if isinstance(x, Argument)), None)


def stays(loop: Loop, position: int) -> bool:
    """Whether a carry is updated in place. If it is read out of order, that would take a copy."""
    own, update = loop.body.arguments[position], loop.body.outputs[position]
    if origin(update) is own:
        return True
    if bounds(own.type.bytes)[1] <= _SMALL_BYTES:
        return False
    order = ordered([update])
    alike = {own}
    for node in order:
        if isinstance(node.op, ops.Elementwise | ops.Reshape) and not alike.isdisjoint(node.inputs):
            alike.add(node)
    readers = [x for x in order if x not in alike and not alike.isdisjoint(x.inputs)]
    return all(isinstance(x.op, ops.Reduction) and x.type.size == 1 for x in readers)


def origin_among(node: Node, stored: Container[Node]) -> Node | None:
    """The `stored` value that `node` is a few changed rows away from."""
    while node not in stored and isinstance(node.op, ops.Reshape | ops.Scatter):
        node = node.inputs[0]
    return node if node in stored else None
