"""Running a graph whose leaves are all stored, with code reused between graphs of one form.

The form leaves out whatever a loop is likely to change from one step to the next: the arrays,
most scalars, and which part of an array a slice takes. What is left out depends on the graph
alone, never on earlier calls, so the same graph always runs the same code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Node, Op, Type
from tensorweld._graph.walk import ordered
from tensorweld._runtime import devices, memory
from tensorweld._runtime.executable import Executable, Options
from tensorweld._tensor import direct
from tensorweld._transforms.custom import without_markers

# An operation, or the type of an argument, and the positions of the steps that it reads.
Step: TypeAlias = tuple[Op | Type, tuple[int, ...]]

_SMALL = 64  # covers every shift count
_LONGEST_VIEW = 8  # keeps the search for a slice's base from being quadratic
_THIN = 4  # a strided slice is copied out if its base is at least this many times as large


def run(roots: Sequence[Node], device: str) -> list[Array]:
    roots = without_markers(roots)  # each call's marker is a new op
    if device == devices.DEFAULT and (found := direct.run(roots)) is not None:
        return found
    held: dict[Node, Array] = {}
    for node in ordered(roots):
        if (array := _argument(node, held, device)) is not None:
            held[node] = array
    # A copy, since a view would keep the whole of its base alive.
    values = {root: memory.duplicate(held[root]) for root in roots if root in held}
    if computed := [root for root in roots if root not in held]:
        values.update(zip(computed, _compute(computed, held, device), strict=True))
    return [values[root] for root in roots]


def _argument(node: Node, held: dict[Node, Array], device: str) -> Array | None:
    """The node's value, if that is in memory already and the code should not depend on it."""
    op = node.op
    if isinstance(op, ops.Data):
        return op.held if devices.is_gpu(device) else op.array
    if isinstance(op, ops.Constant) and not node.rank:
        # Rules and instruction selection know these few, so they stay in the code.
        value = op.array.item()
        limit = 2 if isinstance(value, float) else _SMALL
        notable = not math.isfinite(value) or (abs(value) <= limit and value % 0.5 == 0)
        return None if notable else op.array.copy()
    if isinstance(op, ops.Reshape) and isinstance(held.get(node.inputs[0]), np.ndarray):
        return op.evaluate(node, [held[node.inputs[0]]], {})
    return _sliced(node, held) if isinstance(op, ops.Slice) else None


def _sliced(node: Node, held: dict[Node, Array]) -> Array | None:
    """A slice of an array in memory, if it costs no copy or only a small one."""
    views: list[Node] = []
    while node not in held and isinstance(node.op, ops.Slice | ops.Transpose):
        if len(views) == _LONGEST_VIEW:
            return None
        views.append(node)
        (node,) = node.inputs
    if not isinstance(base := held.get(node), np.ndarray):
        return None
    view = base
    for node in reversed(views):
        view = node.op.evaluate(node, [view], {})
    cheap = view.flags.c_contiguous or view.size * _THIN <= base.size
    return np.asarray(view, order="C") if cheap else None


def _compute(roots: Sequence[Node], held: dict[Node, Array], device: str) -> list[Array]:
    positions: dict[Node, int] = {}
    steps: list[Step] = []
    arrays: list[Array] = []
    for node in ordered(roots, stop=held):
        positions[node] = len(steps)
        if node in held:
            arrays.append(held[node])
            steps.append((node.type, ()))
        else:
            steps.append((node.op, tuple([positions[x] for x in node.inputs])))
    outputs = tuple(positions[root] for root in roots)
    return _executable(tuple(steps), outputs, device)(arrays, {})


@lru_cache(maxsize=256)  # takes no lock, so threads and forked children can share it
def _executable(steps: tuple[Step, ...], outputs: tuple[int, ...], device: str) -> Executable:
    nodes: list[Node] = []
    parameters: list[Node] = []
    for op, inputs in steps:
        if isinstance(op, Type):
            parameters.append(ops.parameter(f"array{len(parameters)}", op))
            nodes.append(parameters[-1])
        else:
            nodes.append(op(*(nodes[position] for position in inputs)))
    return Executable(parameters, [nodes[position] for position in outputs], Options(device))
