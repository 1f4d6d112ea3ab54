"""Running a small graph one operation at a time, which takes less than finding code for it.

Whether a graph is small depends on the graph alone, so no result depends on earlier calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Node
from tensorweld._tensor import numpy_steps
from tensorweld._tensor.numpy_steps import Step, elements

_MOST_HELD = 1 << 23  # elements, since every value is kept until the end


class Recipe(NamedTuple):
    """Values are numbered: first those given, and then one for each step."""

    steps: list[tuple[Step, list[int]]]
    results: list[int]
    nodes: list[Node]
    constants: Sequence[Array] = ()  # the last of those given

    @np.errstate(all="ignore")
    def values(self, values: list[Any]) -> list[Any]:
        values += self.constants
        for step, inputs in self.steps:
            values.append(step(*map(values.__getitem__, inputs)))
        return values


def recipe_of(roots: Sequence[Node], given: Sequence[Node] = ()) -> Recipe | None:
    numbers = {node: n for n, node in enumerate(given)}
    steps, stack, held = list[tuple[Step, list[int]]](), list(roots), 0.0
    if any(elements(root) > numpy_steps.MOST_ELEMENTS for root in roots):
        return None
    while stack:
        if (node := stack[-1]) in numbers:
            stack.pop()
        elif waiting := [x for x in node.inputs if x not in numbers]:
            stack += waiting
        elif held < _MOST_HELD and (step := numpy_steps.step_of(node)):
            held += min(elements(node), numpy_steps.MOST_ELEMENTS)
            steps.append((step, [numbers[x] for x in node.inputs]))
            numbers[node] = len(numbers)
        else:
            return None
    return Recipe(steps, [numbers[root] for root in roots], list(numbers))


def run(roots: Sequence[Node]) -> list[Array] | None:
    """The values of `roots`, or None if the graph needs compiling."""
    if not (recipe := recipe_of(roots)):
        return None
    values = recipe.values([])
    # Copies, since a view would keep its base alive, and a donated result is written to.
    pairs = zip(roots, recipe.results, strict=True)
    return [
        values[n] if type(x.op) is ops.Data else np.array(values[n], order="C") for x, n in pairs
    ]
