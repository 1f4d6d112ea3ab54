"""Running a graph whose leaves are all stored, with code reused between graphs of one form."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import TypeAlias

from tensorweld import _ops as ops
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Node, Op, Type
from tensorweld._graph.walk import ordered
from tensorweld._runtime.executable import Executable, Options
from tensorweld._transforms.custom import without_markers

# A step is an operation, or the type of a stored array, and the positions of its inputs.
Step: TypeAlias = tuple[Hashable, tuple[int, ...]]


def run(roots: Sequence[Node], device: str) -> list[Array]:
    positions: dict[Node, int] = {}
    steps: list[Step] = []
    arrays: list[Array] = []
    for node in ordered(roots := without_markers(roots)):  # each call's marker is a new op
        positions[node] = len(steps)
        if isinstance(node.op, ops.Data):
            arrays.append(node.op.array)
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
            assert isinstance(op, Op)
            nodes.append(op(*(nodes[position] for position in inputs)))
    return Executable(parameters, [nodes[position] for position in outputs], Options(device))
