"""Keep 64-bit numbers away from a GPU that lacks them, where the host can do their part.

Python's floats are float64, so learning rates and the like reach almost every program that way.
"""

from __future__ import annotations

from collections.abc import Collection

from tensorweld import _ops as ops
from tensorweld._core.dtypes import DType
from tensorweld._graph.node import Node
from tensorweld._graph.program import Program
from tensorweld._graph.walk import ordered, replace


def without_host_part(program: Program, lacking: Collection[DType]) -> tuple[Program, list[Node]]:
    """A program that takes further inputs, and the nodes of `program` whose values those are.

    The host only takes what comes from constants and from single numbers.
    """
    given, cheap = set(program.inputs), set[Node]()
    stand_ins: dict[Node, Node] = {}
    for node in program.nodes:
        if node.type.size == 1 if node in given else cheap.issuperset(node.inputs):
            cheap.add(node)
            if node.dtype not in lacking and any(x.dtype in lacking for x in node.inputs):
                stand_ins[node] = ops.parameter("from the host", node.type)
    if not stand_ins:
        return program, []
    outputs = tuple(replace(program.outputs, stand_ins))
    read = set(ordered(outputs))
    used = {node: stand_in for node, stand_in in stand_ins.items() if stand_in in read}
    return Program((*program.inputs, *used.values()), outputs, program.donations), list(used)
