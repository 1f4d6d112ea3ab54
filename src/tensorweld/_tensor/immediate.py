"""Give a function's value on small arrays at once, where recording it would take longer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core.errors import TraceError
from tensorweld._graph.node import Node
from tensorweld._graph.walk import dependents
from tensorweld._ops.leaves import stored_as
from tensorweld._tensor.direct import Recipe, recipe_of
from tensorweld._tensor.operands import Lazy
from tensorweld._tensor.tracing import ACTIVE

_Build = TypeVar("_Build", bound=Callable[..., Node | Lazy])

_MOST_KNOWN = 1 << 11
_SETTINGS = frozenset([bool, int, str, type(None), type(Ellipsis)])
_UNKNOWN = object()


class _Known(NamedTuple):
    recipe: Recipe
    root: Node
    kind: type[Lazy] | None  # of the result, unless that is a node


_known: dict[Hashable, _Known | None] = {}


def at_once(build: _Build) -> _Build:
    """For a function that makes the same graph of any tensors of one type, and does no more."""

    @wraps(build)
    def built(*arguments: Any, **options: Any) -> Node | Lazy:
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
                return build(*arguments, **options)
        if options:
            key += *options, *map(_spelled, options.values())
        if not arrays or _UNKNOWN in key or ACTIVE.get():
            return build(*arguments, **options)
        try:
            known = _known[(found := tuple(key))]
        except KeyError:
            if len(_known) > _MOST_KNOWN:
                _known.clear()
            known = _known[found] = _recorded(build, arguments, options)
        if known is None:
            return build(*arguments, **options)
        recipe, root, kind = known
        result = stored_as(root.type, root.device, np.array(recipe.values(arrays)[-1], order="C"))
        return kind(result) if kind else result

    return built  # type: ignore[return-value]


def _spelled(x: Any) -> Hashable:
    """A plain setting, such that `1`, `True` and `1.0` differ, and so do the two zeros."""
    kind: Any = type(x)
    if kind is float:
        return kind, x.hex()
    if kind in _SETTINGS:
        return kind, x
    if kind not in (tuple, slice):
        return _UNKNOWN
    parts = [*map(_spelled, x if kind is tuple else (x.start, x.stop, x.step))]
    return _UNKNOWN if _UNKNOWN in parts else (kind, *parts)


def _recorded(
    build: Callable[..., Node | Lazy], arguments: Sequence[Any], options: Mapping[str, Any]
) -> _Known | None:
    given: list[Node] = []

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Lazy | Node):
            return x
        node = x._node if isinstance(x, Lazy) else x
        given.append(ops.parameter("array", node.type, node.device))
        return Lazy(given[-1]) if isinstance(x, Lazy) else given[-1]

    try:
        result = build(*map(stand_in, arguments), **options)
    except TraceError:  # it reads values, as indexing by a mask does
        return None
    root, kind = (result._node, type(result)) if isinstance(result, Lazy) else (result, None)
    recipe = recipe_of([root], given)
    # A bad index raises when a value is read, and not sooner.
    if not recipe or root in given or any(isinstance(x.op, ops.CheckIndex) for x in recipe.nodes):
        return None
    return _Known(_with_constants_known(recipe, given), root, kind)


def _with_constants_known(recipe: Recipe, given: Sequence[Node]) -> Recipe:
    """Without the steps that give the same on every call, such as a number and its broadcast."""
    varying = dependents(recipe.nodes, given)
    fixed = [x for x in recipe.nodes if x not in varying]
    shorter = (
        recipe_of(recipe.nodes[-1:], [*given, *fixed]) if recipe.nodes[-1] in varying else None
    )
    constants = recipe_of(fixed)
    if not (shorter and constants):
        return recipe
    values = constants.values([])
    return shorter._replace(constants=[values[n] for n in constants.results])
