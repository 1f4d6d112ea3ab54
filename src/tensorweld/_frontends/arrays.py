"""Compositions that several front ends need."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends.sizes import Dim, at_least, greatest, least, same


def is_float(dtype: Any) -> bool:
    return tw.isdtype(dtype, "real floating")


def widened(x: Tensor) -> Tensor:
    """16-bit floats as float32, in which a composition should work."""
    return x.astype(tw.float32) if x.itemsize == 2 and is_float(x.dtype) else x


def extreme(dtype: Any, lowest: bool) -> Any:
    if is_float(dtype):
        return -math.inf if lowest else math.inf
    if dtype == tw.bool:
        return not lowest
    return int(tw.iinfo(dtype).min if lowest else tw.iinfo(dtype).max)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along `axis` of a tensor of that `rank`."""
    return x.reshape(x.size, *[1] * (rank - 1 - axis % rank))


def positions(shape: Sequence[Dim], axis: int) -> Tensor:
    return along(tw.arange(shape[axis]), axis, len(shape))


def cut(x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    """`count` elements that are known to lie inside."""
    if same(count, 0):
        start, count, step = 0, 0, 1
    if step < 0:
        return tw.flip(cut(x, axis, start + (count - 1) * step, count, -step), axis=axis)
    stop = start + (count - 1) * step + 1
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)]


def clamped_run(size: Dim, start: Dim, stop: Dim, step: int) -> tuple[Dim, Dim]:
    """The first position and the count of a slice whose ends may be negative or lie outside."""
    start, stop = (end if at_least(end, 0) else end + size for end in (start, stop))
    last = size if step > 0 else size - 1
    start = least(greatest(start, 0), last)
    stop = least(greatest(stop, 0 if step > 0 else -1), last)
    span = stop - start if step > 0 else start - stop
    return start, greatest((span + abs(step) - 1) // abs(step), 0)


def pieces(x: Tensor, axis: int, counts: Sequence[Dim]) -> list[Tensor]:
    if not same(sum(counts), x.shape[axis]):
        raise tw.ShapeError(f"parts of {[*counts]} do not make up axis {axis} of shape {x.shape}")
    return [cut(x, axis, sum(counts[:n]), count) for n, count in enumerate(counts)]


def padded(
    x: Tensor, margins: Sequence[tuple[Dim, Dim]], mode: str = "constant", value: Any = 0
) -> Tensor:
    """`pad` of the last axes, where a negative margin cuts off."""
    widths = {}
    for axis, (before, after) in enumerate(margins, x.ndim - len(margins)):
        start, end = greatest(-before, 0), greatest(-after, 0)
        if mode != "constant" or at_least(x.shape[axis], start + end):
            x = cut(x, axis, start, x.shape[axis] - start - end)
            widths[axis] = before + start, after + end
        else:  # all that is left is padding
            widths[axis] = x.shape[axis] + before + after, 0
            x = cut(x, axis, 0, 0)
    return tw.pad(x, widths, mode, constant_values=value)


def transposed(
    function: Callable[[Tensor], Tensor], shape: Sequence[Dim], cotangent: Tensor
) -> Tensor:
    """The transpose of a linear `function` of tensors of that `shape`."""
    if not is_float(cotangent.dtype):  # their derivatives are all 0
        raise tw.DTypeError(f"this operation takes floats, not {cotangent.dtype}")
    result: Tensor = tw.vjp(function, tw.zeros(shape, dtype=cotangent.dtype))[1](cotangent)[0]
    return result


def cut_quotient(x: Tensor, y: Tensor) -> Tensor:
    """Of integers, rounded towards zero."""
    return (x + tw.where((x < 0) != (y < 0), y - tw.sign(y), 0)) // y


def cut_remainder(x: Tensor, y: Tensor) -> Tensor:
    """With the sign of `x`, as C's."""
    if is_float(x.dtype):
        return tw.copysign(abs(x) % abs(y), x)
    return x - cut_quotient(x, y) * y


def extremum(x: Tensor, axes: Sequence[int], keepdims: bool, largest: bool) -> Tensor:
    """Of nothing, it is the least or the greatest number."""
    if any(same(x.shape[axis], 0) for axis in axes):
        shape = x.sum(tuple(axes), keepdims=keepdims).shape
        return tw.full(shape, extreme(x.dtype, lowest=largest), dtype=x.dtype)
    return (tw.max if largest else tw.min)(x, axis=tuple(axes), keepdims=keepdims)


def best(x: Tensor, count: Dim, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The `count` largest or smallest elements, and their positions. Of equals, the first."""
    if largest:
        return tw.top_k(x, count, axis=axis)
    order = cut(tw.argsort(x, axis=axis), axis, 0, count)
    return tw.take_along_axis(x, order, axis=axis), order


def within(x: Tensor, like: Tensor, axis: int) -> Tensor:
    """`x`, cut to the shape of `like` on every other axis."""
    for other in range(x.ndim):
        x = x if other == axis % x.ndim else cut(x, other, 0, like.shape[other])
    return x


def checked(ids: Tensor, size: Dim, negative: bool = True) -> Tensor:
    """Positions from the front. One outside raises when it is computed, as may a `negative` one."""
    table = tw.arange(size)
    return tw.take(table, ids) if negative else tw.nn.embedding(ids, table[:, None])[..., 0]


def scattered(x: Tensor, indices: Sequence[Tensor], rows: Tensor, combine: str) -> Tensor:
    """`x` with `rows` set, or combined by add, max, min or mean, at `x[*indices]`."""
    lead, row = x.shape[: len(indices)], x.shape[len(indices) :]
    ids = indices[0] if len(indices) == 1 else tw.asarray(0)
    for each, size in zip(indices, lead, strict=True) if len(indices) != 1 else ():
        ids = ids * size + checked(each, size)
    table = x.reshape(math.prod(lead), *row)
    if combine == "set":
        table[ids] = rows
    elif combine == "mean":
        wide = widened(table) if is_float(x.dtype) else table.astype(tw.int64)
        total = tw.scatter_add(wide, ids, rows.astype(wide.dtype))
        count = tw.scatter_add(tw.ones(table.shape[:1], dtype=wide.dtype), ids, 1)
        table = (tw.divide if is_float(x.dtype) else tw.floor_divide)(
            total, along(count, 0, table.ndim)
        )
    else:
        scatter = {"add": tw.scatter_add, "max": tw.scatter_max, "min": tw.scatter_min}[combine]
        if x.dtype == tw.bool:
            table, rows = table.astype(tw.int32), rows.astype(tw.int32)
        table = scatter(table, ids, rows)
    return table.reshape(x.shape).astype(x.dtype)


def scattered_along(x: Tensor, axis: int, ids: Tensor, rows: Tensor, combine: str) -> Tensor:
    """`scattered`, to where `take_along_axis` would read."""
    indices = [
        ids if other == axis % x.ndim else positions(ids.shape, other) for other in range(x.ndim)
    ]
    return scattered(x, indices, rows, combine)


def resampled(x: Tensor, axis: int, sources: np.ndarray, weights: np.ndarray | None) -> Tensor:
    """Along `axis`, the elements at `sources`, or with `weights` each row's mixture."""
    if weights is None:
        factor = max(len(sources) // max(x.shape[axis], 1), 1)
        is_regular = np.array_equal(sources, np.arange(x.shape[axis]).repeat(factor))
        return tw.repeat(x, factor, axis=axis) if is_regular else tw.take(x, sources, axis=axis)
    total = tw.asarray(0, dtype=x.dtype)
    for ids, shares in zip(sources.T, weights.T, strict=True):
        share = along(tw.asarray(shares, dtype=x.dtype), axis, x.ndim)
        total = total + tw.take(x, ids, axis=axis) * share
    return total
