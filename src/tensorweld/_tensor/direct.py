"""Running a small graph one operation at a time, which takes less than finding code for it.

Whether a graph is small depends on the graph alone, so no result depends on earlier calls.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Node
from tensorweld._ops.leaves import stored_as
from tensorweld._tensor import numpy_steps, tracing
from tensorweld._tensor.numpy_steps import Step, elements
from tensorweld._tensor.operands import Lazy

_Build = TypeVar("_Build", bound=Callable[..., Node])

_MOST_HELD = 1 << 23  # elements, since every value is kept until the end
_MOST_RECIPES = 1 << 11
_SETTINGS = frozenset([bool, int, str, type(None), type(Ellipsis)])


class _Recipe(NamedTuple):
    """Values are numbered: first those given, and then one for each step."""

    steps: list[tuple[Step, list[int]]]
    results: list[int]
    nodes: list[Node]

    @np.errstate(all="ignore")
    def values(self, values: list[Any]) -> list[Any]:
        for step, inputs in self.steps:
            values.append(step(*map(values.__getitem__, inputs)))
        return values


def _recipe(roots: Sequence[Node], given: Sequence[Node] = ()) -> _Recipe | None:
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
    return _Recipe(steps, [numbers[root] for root in roots], list(numbers))


def run(roots: Sequence[Node]) -> list[Array] | None:
    """The values of `roots`, or None if the graph needs compiling."""
    if not (recipe := _recipe(roots)):
        return None
    values = recipe.values([])
    # Copies, since a view would keep its base alive, and a donated result is written to.
    pairs = zip(roots, recipe.results, strict=True)
    return [
        values[n] if type(x.op) is ops.Data else np.array(values[n], order="C") for x, n in pairs
    ]


_recipes: dict[Hashable, _Recipe | None] = {}


def at_once(build: _Build) -> _Build:
    """`build`, but of small arrays in memory it gives the value: recording would take longer.

    Only a node's type may decide what `build` makes of it.
    """

    @wraps(build)
    def built(*arguments: Any) -> Node:
        key: list[Any] = [build]
        arrays = []
        for x in arguments:
            node = x._node if isinstance(x, Lazy) and not x._weak else x
            if type(node) is not Node:
                key.append(_spelled(x))
            elif type(node.op) is ops.Data:
                key += node.type, node.device
                arrays.append(node.op.array)
            else:
                return build(*arguments)
        if not arrays or _UNKNOWN in key or tracing.ACTIVE.get():
            return build(*arguments)
        try:
            recipe = _recipes[(found := tuple(key))]
        except KeyError:
            if len(_recipes) > _MOST_RECIPES:
                _recipes.clear()
            recipe = _recipes[found] = _recorded(build, arguments)
        if recipe is None:
            return build(*arguments)
        root = recipe.nodes[-1]
        return stored_as(root.type, root.device, np.array(recipe.values(arrays)[-1], order="C"))

    return built  # type: ignore[return-value]


_UNKNOWN = object()


def _spelled(x: Any) -> Hashable:
    """A plain setting, such that `1`, `True` and `1.0` differ, and so do the two zeros."""
    kind: Any = type(x)
    if kind is float:
        return x.hex()  # type: ignore[no-any-return]
    if kind in _SETTINGS:
        return kind, x
    if kind not in (tuple, slice):
        return _UNKNOWN
    parts = [*map(_spelled, x if kind is tuple else (x.start, x.stop, x.step))]
    return _UNKNOWN if _UNKNOWN in parts else (kind, *parts)


def _recorded(build: Callable[..., Node], arguments: Sequence[Any]) -> _Recipe | None:
    given: list[Node] = []

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Lazy | Node):
            return x
        node = x._node if isinstance(x, Lazy) else x
        given.append(ops.parameter("array", node.type, node.device))
        return Lazy(given[-1]) if isinstance(x, Lazy) else given[-1]

    recipe = _recipe([build(*map(stand_in, arguments))], given)
    # A bad index raises when a value is read, and not sooner.
    if (
        not recipe
        or not recipe.steps
        or any(isinstance(x.op, ops.CheckIndex) for x in recipe.nodes)
    ):
        return None
    return recipe
