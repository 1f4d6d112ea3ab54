"""Reductions and running totals."""

from __future__ import annotations

import builtins
from collections.abc import Callable

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import Dim, bounds, product
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._tensor import operators
from tensorweld._tensor.elementwise import sqrt, where
from tensorweld._tensor.immediate import at_once
from tensorweld._tensor.operands import (
    Axes,
    DTypeLike,
    Operand,
    as_axes,
    as_axis,
    counter,
    floating,
    node_of,
    promoted,
    widened,
    with_size,
)
from tensorweld._tensor.tensor import Tensor

Reducer = Callable[[Node, tuple[int, ...]], Node]


def _reduce(name: str, reducer: Reducer, x: Node, axis: Axes, keepdims: bool) -> Tensor:
    check_flags(name, keepdims=keepdims)
    axes = tuple(sorted(as_axes(name, axis, x.rank)))
    result = reducer(x, axes)
    if keepdims:
        result = ops.reshape(result, [1 if a in axes else n for a, n in enumerate(x.shape)])
    return Tensor(result)


def _over(kind: type[ops.Reduction], x: Node, axes: tuple[int, ...]) -> Node:
    return kind(axes)(x) if axes else x


def _summand(x: Operand, dtype: DTypeLike) -> Node:
    """`x` in the dtype of its total: narrow integers are widened unless the caller objects."""
    node = node_of(x)
    if dtype is None:
        dtype = {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}.get(
            node.dtype.kind, node.dtype
        )
    return ops.cast(node, dtypes.as_dtype(dtype))


def _total(kind: type[ops.Reduction]) -> Reducer:
    def reducer(x: Node, axes: tuple[int, ...]) -> Node:
        if x.dtype == dtypes.bool_:
            return _any(x, axes) if kind is ops.Sum else _all(x, axes)
        return ops.cast(_over(kind, widened(x), axes), x.dtype)

    return reducer


@at_once
def sum(
    x: Operand, /, *, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The sum. Integers and bools add up in 64 bits, and half floats in float32."""
    return _reduce("sum", _total(ops.Sum), _summand(x, dtype), axis, keepdims)


@at_once
def prod(
    x: Operand, /, *, axis: Axes = None, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The product, in the same dtype as `sum`."""
    return _reduce("prod", _total(ops.Prod), _summand(x, dtype), axis, keepdims)


def _extremum(kind: type[ops.Extremum]) -> Reducer:
    def reducer(x: Node, axes: tuple[int, ...]) -> Node:
        numbers = ops.cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
        return ops.cast(_over(kind, numbers, axes), x.dtype)

    return reducer


@at_once
def max(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element. NaN wins, and ties share the gradient."""
    return _reduce("max", _extremum(ops.Max), node_of(x), axis, keepdims)


@at_once
def min(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element. NaN wins, and ties share the gradient."""
    return _reduce("min", _extremum(ops.Min), node_of(x), axis, keepdims)


def _count(x: Node, axes: tuple[int, ...]) -> Dim:
    return product(x.shape[axis] for axis in axes)


def _mean(x: Node, axes: tuple[int, ...]) -> Node:
    return ops.cast(operators.divide(_over(ops.Sum, widened(x), axes), _count(x, axes)), x.dtype)


@at_once
def mean(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean."""
    return _reduce("mean", _mean, floating(x), axis, keepdims)


def _variance(name: str, x: Node, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    def reducer(x: Node, axes: tuple[int, ...]) -> Node:
        deviation = ops.subtract(x, ops.broadcast(_mean(x, axes), x.shape, axes))
        squares, count = _over(ops.Sum, ops.multiply(deviation, deviation), axes), _count(x, axes)
        if isinstance(count, int):
            return operators.divide(squares, builtins.max(count - float(correction), 0))
        freedom = operators.subtract(node_of(count, x.dtype), float(correction))
        return operators.divide(squares, operators.maximum(freedom, 0))

    return _reduce(name, reducer, widened(x), axis, keepdims)


def var(
    x: Operand, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The sum of squared deviations from the mean, divided by the count less `correction`."""
    node = floating(x)
    return _variance("var", node, axis, correction, keepdims).astype(node.dtype)


def std(
    x: Operand, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`. Where that is 0, so is the gradient."""
    node = floating(x)
    return root(_variance("std", node, axis, correction, keepdims)).astype(node.dtype)


def root(squares: Tensor) -> Tensor:
    """The root of a sum of squares. At 0 the gradient is 0, where that of `sqrt` gives 0 × inf."""
    flat = squares == 0
    return where(flat, 0, sqrt(where(flat, 1, squares)))


def _count_true(x: Node, axes: tuple[int, ...]) -> Node:
    return _over(ops.Sum, ops.cast(x, dtypes.int64), axes)


def _any(x: Node, axes: tuple[int, ...]) -> Node:
    if bounds(_count(x, axes))[0] > 0:
        return _extremum(ops.Max)(x, axes)
    return ops.cast(_count_true(x, axes), dtypes.bool_)  # an empty axis has no maximum


def _all(x: Node, axes: tuple[int, ...]) -> Node:
    return ops.Not()(_any(ops.Not()(x), axes))


@at_once
def any(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return _reduce("any", _any, node_of(x, dtypes.bool_), axis, keepdims)


@at_once
def all(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return _reduce("all", _all, node_of(x, dtypes.bool_), axis, keepdims)


def count_nonzero(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return _reduce("count_nonzero", _count_true, node_of(x, dtypes.bool_), axis, keepdims)


def _position(
    name: str, kind: type[ops.Extremum], x: Operand, axis: int | None, keepdims: bool
) -> Tensor:
    def reducer(x: Node, axes: tuple[int, ...]) -> Node:
        if _count(x, axes) == 0:
            raise ShapeError(f"{name}: {x.type} has no elements to choose from along {axes}")
        x = ops.reshape(x, (x.type.size,)) if axis is None else x
        along = 0 if axis is None else axes[0]
        chosen = ops.equal(x, ops.broadcast(_extremum(kind)(x, (along,)), x.shape, [along]))
        if dtypes.is_float(x.dtype):
            chosen = ops.Or()(chosen, ops.not_equal(x, x))
        narrow = bounds(x.shape[along])[1] < 2**31  # twice as many fit into a vector
        places = counter(x.shape, along, dtypes.int32 if narrow else dtypes.int64)
        first = ops.Min((along,))(operators.where(chosen, places, x.shape[along]))
        return ops.cast(first, dtypes.int64)

    node = node_of(x)
    along = None if axis is None else as_axis(name, axis, node.rank)
    return _reduce(name, reducer, node, along, keepdims)


def argmax(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN."""
    return _position("argmax", ops.Max, x, axis, keepdims)


def argmin(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN."""
    return _position("argmin", ops.Min, x, axis, keepdims)


def _cumulative(
    name: str, kind: type[ops.Running], x: Node, axis: int | None, initial: int | None
) -> Tensor:
    x = ops.reshape(x, x.shape or (1,))
    if axis is None and x.rank > 1:
        raise ShapeError(f"{name}: say which axis of {x.type} to run along")
    along = as_axis(name, axis or 0, x.rank)
    numbers = ops.cast(x, dtypes.int64) if x.dtype == dtypes.bool_ else widened(x)
    result = ops.cast(kind(along)(numbers), x.dtype)
    if initial is not None:
        first = ops.full(with_size(x.shape, along, 1), initial, x.dtype)
        result = ops.Concat(along)(first, result)
    return Tensor(result)


def cumulative_sum(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sum, with a 0 in front if `include_initial`."""
    check_flags("cumulative_sum", include_initial=include_initial)
    initial = 0 if include_initial else None
    return _cumulative("cumulative_sum", ops.RunningSum, _summand(x, dtype), axis, initial)


def cumulative_prod(
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike = None,
    include_initial: bool = False,
) -> Tensor:
    """The running product, with a 1 in front if `include_initial`."""
    check_flags("cumulative_prod", include_initial=include_initial)
    initial = 1 if include_initial else None
    return _cumulative("cumulative_prod", ops.RunningProduct, _summand(x, dtype), axis, initial)


def diff(
    x: Operand,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tensor:
    """Each element less the one before, `n` times over, once the ends have been added."""
    node = node_of(x)
    along = as_axis("diff", axis, node.rank)
    if n < 0:
        raise ValueError(f"diff: n cannot be negative, but is {n}")
    if n == 0:
        return Tensor(node)
    if prepend is not None or append is not None:
        parts = promoted(*(part for part in (prepend, node, append) if part is not None))
        edge = with_size(node.shape, along, 1)
        node = ops.Concat(along)(*(p if p.rank else ops.broadcast_to(p, edge) for p in parts))
    result, lead = Tensor(node), (slice(None),) * along
    for _ in range(n):
        later, earlier = result[*lead, 1:], result[*lead, :-1]
        result = later != earlier if node.dtype == dtypes.bool_ else later - earlier
    return result
