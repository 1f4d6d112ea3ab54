"""Computing the values of lazy tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered, replace
from tensorweld._ops.leaves import stored_as
from tensorweld._runtime import devices, memory
from tensorweld._tensor import direct, eager, tracing
from tensorweld._tensor.operands import Lazy

_HELD = (ops.Data, ops.Constant)


def materialise(tensors: Sequence[Lazy]) -> list[Array]:
    """The tensors' values, which nobody may write to. The tensors let go of their history."""
    return [np.asarray(array) for array in settle(tensors)]


def settle(tensors: Sequence[Lazy]) -> list[Array]:
    """`materialise`, but values that are on a GPU stay there."""
    roots = [tensor._node for tensor in tensors]
    if all(isinstance(root.op, _HELD) for root in roots):
        return [_held(root) for root in roots]
    closed, arrays = roots, direct.run(roots)
    if arrays is None:
        closed = tracing.concrete(roots)
        arrays = _run_across_devices(closed)
    for tensor, root, plain, array in zip(tensors, roots, closed, arrays, strict=True):
        # A traced tensor keeps its history, since a derivative is about to be taken through it.
        if plain is root and tensor._node is root and not isinstance(root.op, ops.Data):
            tensor._node = stored_as(root.type, root.device, array)
    return arrays


def _held(leaf: Node) -> Array:
    return leaf.op.held if isinstance(leaf.op, ops.Data) else leaf.op.evaluate(leaf, (), {})


def value_of(node: Node) -> Array:
    return materialise([Lazy(node)])[0]


def _run_across_devices(roots: Sequence[Node]) -> list[Array]:
    moved: dict[Node, Node] = {}
    for node in ordered(roots):
        if isinstance(node.op, ops.ToDevice) and node.inputs[0].device not in (None, node.device):
            (array,) = _run(replace(node.inputs, moved))
            moved[node] = ops.data(memory.placed(array, node.device), node.device)
    return _run(replace(roots, moved) if moved else roots)


def _run(roots: Sequence[Node]) -> list[Array]:
    """Run one program on each device that a root lives on."""
    values: dict[Node, Array] = {}
    pending: dict[str, list[Node]] = {}
    for root in dict.fromkeys(roots):
        if isinstance(root.op, _HELD):
            values[root] = _held(root)
        else:
            pending.setdefault(root.device or devices.DEFAULT, []).append(root)
    for device, group in pending.items():
        values.update(zip(group, eager.run(group, device), strict=True))
    return [values[root] for root in roots]
