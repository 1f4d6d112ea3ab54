"""The values of tensors that serve as shapes, axes and the like, found without compiling.

They may depend on run-time sizes, and are then arrays of objects.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorweld import Tensor, TraceError, asarray
from tensorweld import _ops as ops
from tensorweld._core.dtypes import Array, is_integer
from tensorweld._core.index import Index
from tensorweld._frontends import sizes
from tensorweld._frontends.sizes import Dim
from tensorweld._graph.body import Call
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered

_MOST_IN_CODE = 64  # elements; larger arrays are data, which no rewrite looks into
_MOST_BY_NUMPY = 4096  # elements of any step on the way; more is work for compiled code


class UnknownValueError(TraceError):
    """A translation needs a value that depends on these `inputs`."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


def constant(array: Array) -> Tensor:
    small = array.size <= _MOST_IN_CODE
    return Tensor(ops.constant(array, array.dtype)) if small else asarray(array)


def is_traced(x: Tensor) -> bool:
    """Whether it depends on a transform's argument or on a run-time size."""
    history = ordered([x._node])
    sized = any(isinstance(size, Index) for node in history for size in node.shape)
    return sized or any(isinstance(node.op, ops.Parameter | ops.Size) for node in history)


def at_hand(x: Tensor) -> Array | None:
    """Its value, unless that depends on an input or takes real work."""
    found: dict[Node, Array] = {}
    history = ordered([x._node])
    if any(isinstance(node.op, ops.Parameter | Call) or _is_heavy(node) for node in history):
        return None
    with np.errstate(all="ignore"):
        for node in history:
            found[node] = _evaluated(node, [found[source] for source in node.inputs])
    return found[x._node]


def computed(x: Tensor) -> Array:
    """Its value, by compiled code if need be."""
    if (array := at_hand(x)) is not None:
        return array
    try:
        return np.asarray(x)
    except TraceError:
        titles = [n.op.title for n in ordered([x._node]) if isinstance(n.op, ops.Parameter)]
        raise UnknownValueError(
            f"a shape or a branch depends on the values of {', '.join(map(repr, titles))}", titles
        ) from None


def numbers(array: Array, dtype: Any) -> Array:
    """Without run-time sizes, which the translation is then tied to."""
    return np.asarray(_each(sizes.fixed)(array), dtype) if array.dtype == object else array


def _is_heavy(node: Node) -> bool:
    size = node.type.size
    return bool(node.inputs) and isinstance(size, int) and size > _MOST_BY_NUMPY


def _each(function: Callable[..., Any]) -> Callable[..., Array]:
    def mapped(*arrays: Array) -> Array:
        spread = np.frompyfunc(function, len(arrays), 1)
        return np.asarray(spread(*(x.astype(object) for x in arrays)), object)

    return mapped


def _divided(first: Dim, second: Dim) -> Dim:
    if sizes.at_least(second, 1):
        return first // second
    return 0 if sizes.same(second, 0) else -first // -second


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": _divided,
    "remainder": lambda x, y: 0 if sizes.same(y, 0) else x - _divided(x, y) * y,
    "abs": lambda x: sizes.greatest(x, -x),
    "maximum": sizes.greatest,
    "minimum": sizes.least,
    "equal": sizes.same,
    "not_equal": lambda x, y: not sizes.same(x, y),
    "less": lambda x, y: not sizes.at_least(x, y),
    "less_equal": lambda x, y: sizes.at_least(y, x),
    "where": lambda condition, x, y: x if condition else y,
}


def _evaluated(node: Node, arrays: list[Array]) -> Array:
    op = node.op
    settings = [*node.shape, *(vars(op).values() if not isinstance(op, ops.Size) else ())]
    symbols = {x for size in settings if isinstance(size, Index) for x in size.variables}
    now: Any = {symbol: sizes.fixed(symbol.index) for symbol in symbols}
    result = np.asarray(op.size, object) if isinstance(op, ops.Size) else None
    if any(x.dtype == object for x in arrays):
        result = _symbolic(node, arrays, now)
    if result is None:
        plain = [numbers(x, source.dtype) for x, source in zip(arrays, node.inputs, strict=True)]
        return np.asarray(op.evaluate(node, plain, now), node.dtype)
    return result if any(isinstance(x, Index) for x in result.flat) else result.astype(node.dtype)


def _symbolic(node: Node, arrays: list[Array], now: sizes.Sizes) -> Array | None:
    op = node.op
    if op.name in _ON_SIZES:
        return _each(_ON_SIZES[op.name])(*arrays)
    if isinstance(op, ops.Cast) and is_integer(node.dtype) and node.dtype.itemsize >= 4:
        limits = np.iinfo(node.dtype)
        fits = (
            sizes.at_least(x, limits.min) and sizes.at_least(limits.max, x) for x in arrays[0].flat
        )
        return arrays[0] if all(fits) else None
    if isinstance(op, ops.Sum | ops.Prod):
        return np.asarray(op.function.reduce(arrays[0], op.axes), object)
    if isinstance(op, ops.View | ops.Concat) and not isinstance(op, ops.Windows):
        return np.asarray(op.evaluate(node, [x.astype(object) for x in arrays], now), object)
    if isinstance(op, ops.Gather) and arrays[1].dtype != object:
        return np.asarray(op.evaluate(node, arrays, now), object)
    return None
