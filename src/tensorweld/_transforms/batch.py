"""Batching: the same graph over a new leading axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorweld._core.index import Dim
from tensorweld._graph.body import Call, Result
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._transforms.call_batching import Batched, batched_call


def batch(outputs: Sequence[Node], stacks: Mapping[Node, Node], size: Dim) -> list[Node]:
    """`outputs` for each of `size` values of some nodes, which `stacks` holds along axis 0."""
    return [x.stacked(size) for x in batch_where_needed(outputs, stacks, size)]


def batch_where_needed(
    outputs: Sequence[Node], stacks: Mapping[Node, Node], size: Dim
) -> list[Batched]:
    """The same, but that an output which is alike for all gets no axis."""
    new = {x: Batched(stack, True) for x, stack in stacks.items()}
    results: dict[Node, list[Batched]] = {}
    for node in ordered(outputs, stop=stacks):
        if node in stacks:
            continue
        op, given = node.op, [new[x] for x in node.inputs]
        inputs, flags = [x.node for x in given], [x.mapped for x in given]
        if isinstance(op, Result) and node.inputs[0] in results:
            new[node] = results[node.inputs[0]][op.position]
        elif not any(flags):
            new[node] = Batched(node.with_inputs(inputs), False)
        elif isinstance(op, Call):
            results[node] = batched_call(node, given, size, batch_where_needed)
            new[node] = Batched(node, True)
        else:
            new[node] = Batched(op.batch(node, inputs, flags), True)
    return [new[x] for x in outputs]
