"""Checks that a graph is well formed. Each returns what is wrong, in words, or None."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld._core.errors import TensorweldError
from tensorweld._graph.body import with_inner
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered


def fault_in_replacement(old: Node, new: Node) -> str | None:
    """A node's type is inferred when it is made, so only the join can be wrong."""
    if new.type != old.type:
        return f"replaced {old.op.name} of type {old.type} with a result of type {new.type}"
    if new.device != old.device:
        return f"moved the result of {old.op.name} from device {old.device} to {new.device}"
    return None


def fault_in_graph(roots: Sequence[Node]) -> str | None:
    """Infer every type and device again, and see that equal expressions are one node."""
    for node in with_inner(ordered(roots)):
        try:
            fresh = Node(node.op, node.inputs)
        except TensorweldError as error:
            return f"{node} cannot be built: {error}"
        if (fresh.type, fresh.device) != (node.type, node.device):
            return f"{node} on {node.device} should be {fresh.type} on {fresh.device}"
        if node.inputs and node.op(*node.inputs) is not node:
            return f"{node} is a copy of another node"
    return None
