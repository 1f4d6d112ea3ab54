"""Statistics that are composed of reductions, sorts and scatters."""

from __future__ import annotations

import math

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, InputError, ShapeError, TraceError
from tensorweld._core.index import Dim, bounds, maximum, product
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._tensor import statistics
from tensorweld._tensor.elementwise import exp, isfinite, isnan, log, stop_gradient, where
from tensorweld._tensor.manipulation import stack
from tensorweld._tensor.operands import (
    Axes,
    Operand,
    as_axes,
    as_dim,
    floating,
    node_of,
    widened,
    with_size,
)
from tensorweld._tensor.subscripts import index_node
from tensorweld._tensor.tensor import Tensor


def _never_empty(x: Node, axis: int, filler: float) -> Node:
    """`x`, with `filler` appended if the axis could be empty."""
    if bounds(x.shape[axis])[0] > 0:
        return x
    return ops.Concat(axis)(x, ops.full(with_size(x.shape, axis, 1), filler, x.dtype))


def _reduced(result: Tensor, x: Node, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    sizes = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
    return result.reshape(sizes).astype(x.dtype)


def logsumexp(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow.

    Of no elements, or of `-inf` alone, it is `-inf` and its gradient is 0.
    """
    check_flags("logsumexp", keepdims=keepdims)
    node = floating(x)
    axes, wide = as_axes("logsumexp", axis, node.rank), Tensor(widened(node))
    padded = stop_gradient(wide)._node
    for along in axes:
        padded = _never_empty(padded, along, -math.inf)
    top = statistics.max(padded, axis=axes, keepdims=True)
    top = where(isfinite(top), top, 0)
    total = statistics.sum(exp(wide - top), axis=axes, keepdims=True)
    nothing = total == 0
    result = where(nothing, -math.inf, log(where(nothing, 1, total)) + top)
    return _reduced(result, node, axes, keepdims)


def median(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two. NaN wins, and no elements give NaN."""
    check_flags("median", keepdims=keepdims)
    node = floating(x)
    axes = as_axes("median", axis, node.rank)
    kept = [other for other in range(node.rank) if other not in axes]
    count = product(node.shape[along] for along in axes)
    lines = ops.transpose(widened(node), [*kept, *axes])
    lines = ops.Sort(False)(ops.reshape(lines, (*lines.shape[: len(kept)], count)))
    ranked, last = Tensor(_never_empty(lines, len(kept), math.nan)), maximum(count - 1, 0)
    low, high, largest = (ranked[..., node_of(place)] for place in (last // 2, count // 2, last))
    middle = where(count % 2, low, (low + high) / 2)  # a lone element must not overflow
    return _reduced(where(isnan(largest), math.nan, middle), node, axes, keepdims)


def bincount(
    x: Operand, /, weights: Operand | None = None, minlength: int = 0, *, length: Dim | None = None
) -> Tensor:
    """How often 0, 1, 2 and so on stand in the vector `x`, or the sums of their `weights`.

    The result reaches to the largest value, and has at least `minlength` elements. If `x` is
    traced, give a `length` instead; values beyond it are left out. Negative values raise.
    Weights add up in the dtype of `sum`.
    """
    node = index_node(x)
    if dtypes.is_float(node.dtype):
        raise DTypeError(f"bincount counts integers, not {node.type}")
    amounts = ops.full(node.shape, 1, dtypes.int64) if weights is None else node_of(weights)
    if node.rank != 1 or amounts.shape != node.shape:
        given = node.type if weights is None else f"{node.type} and {amounts.type}"
        raise ShapeError(f"bincount takes a vector, and weights as long as it, not {given}")
    for name, size in (("minlength", minlength), ("length", length)):
        if size is not None and bounds(as_dim(size))[1] < 0:
            raise ShapeError(f"bincount: {name} cannot be negative, but is {size}")
    ids = Tensor(node if node.dtype == dtypes.uint64 else ops.cast(node, dtypes.int64))
    bins = maximum(_bins_needed(ids), as_dim(minlength)) if length is None else as_dim(length)
    inside = ids < bins
    checked = ops.CheckIndex(0, maximum(bins, 1), "bincount")(where(inside, ids, 0)._node)
    slots = where(inside, ops.cast(checked, dtypes.int64), -1)._node
    amounts = statistics.sum(amounts, axis=())._node
    empty = widened(ops.full((bins,), 0, amounts.dtype))
    return Tensor(ops.ScatterAdd(masked=True)(empty, slots, widened(amounts))).astype(amounts.dtype)


def _bins_needed(ids: Tensor) -> int:
    if ids.size == 0:
        return 0
    try:
        least, most = stack([ids.min(), ids.max()]).tolist()
    except TraceError as error:
        raise TraceError(
            f"bincount needs length= here, since its shape would depend on the data. ({error})"
        ) from None
    if least < 0:
        raise InputError(f"bincount cannot count negative values, such as {least}")
    return int(most) + 1
