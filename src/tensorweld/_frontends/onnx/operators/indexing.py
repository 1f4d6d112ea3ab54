"""Reading and writing by index."""

from __future__ import annotations

import math
from typing import Literal

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends import arrays, values
from tensorweld._frontends.onnx.graphs import dimensions
from tensorweld._frontends.onnx.operators.shapes import axis_of
from tensorweld._frontends.onnx.operators.table import operator

Combine = Literal["none", "add", "max", "min", "mean"]


@operator("Gather")
def gather(x: Tensor, ids: Tensor, *, axis: int) -> Tensor:
    if not ids.ndim and (known := values.at_hand(ids)) is not None:
        return x[(slice(None),) * axis_of(axis, x.ndim) + (known.item(),)]
    return tw.gather(x, ids, axis)


@operator("GatherElements")
def gather_elements(x: Tensor, ids: Tensor, *, axis: int) -> Tensor:
    return tw.take_along_axis(arrays.within(x, ids, axis_of(axis, x.ndim)), ids, axis=axis)


@operator("GatherND")
def gather_tuples(x: Tensor, ids: Tensor, *, batch_dims: int = 0) -> Tensor:
    shared = [arrays.positions(ids.shape[:-1], axis) for axis in range(batch_dims)]
    return x[*shared, *tw.unstack(ids, axis=-1)]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, ids: Tensor, rows: Tensor, *, axis: int, reduction: Combine = "none"
) -> Tensor:
    combine = "set" if reduction == "none" else reduction
    return arrays.scattered_along(x, axis_of(axis, x.ndim), ids, rows, combine)


@operator("ScatterND")
def scatter_tuples(x: Tensor, ids: Tensor, rows: Tensor, *, reduction: Combine = "none") -> Tensor:
    indices = tw.unstack(ids, axis=-1) or [tw.zeros(ids.shape[:-1], dtype=tw.int64)]
    table = x if ids.shape[-1] else x[None]
    combine = "set" if reduction == "none" else reduction
    return arrays.scattered(table, indices, rows, combine).reshape(x.shape)


@operator("TensorScatter")
def write_cache(
    cache: Tensor,
    rows: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Tensor:
    cache, rows = (tw.moveaxis(x, axis, 1) for x in (cache, rows))
    places = tw.arange(rows.shape[1]) + (0 if starts is None else starts[:, None])
    places = places % cache.shape[1] if mode == "circular" else places
    written = arrays.scattered(cache, [arrays.positions(rows.shape[:2], 0), places], rows, "set")
    return tw.moveaxis(written, 1, axis)


@operator("OneHot")
def one_hot(ids: Tensor, depth: Tensor, choices: Tensor, *, axis: int) -> Tensor:
    (count,), ids = dimensions(depth.astype(tw.int64)), tw.expand_dims(ids.astype(tw.int64), axis)
    is_hot = tw.where(ids < 0, ids + count, ids) == arrays.along(tw.arange(count), axis, ids.ndim)
    return tw.where(is_hot, choices[1], choices[0])


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    time, ends = arrays.positions(x.shape, time_axis), arrays.along(lengths, batch_axis, x.ndim)
    sources = tw.where(time < ends, ends - 1 - time, time)
    return tw.take_along_axis(x, tw.broadcast_to(sources, x.shape), axis=time_axis)


@operator("TopK")
def top_k(
    x: Tensor, k: Tensor, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    return tuple(arrays.best(x, dimensions(k)[0], axis, bool(largest)))


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    ids: Tensor,
    shape: Tensor | None = None,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    count = len(kernel_shape)
    strides, pads = strides or [1] * count, pads or [0] * 2 * count
    image = [
        (size - 1) * strides[n] + kernel_shape[n] - pads[n] - pads[count + n]
        for n, size in enumerate(x.shape[2:])
    ]
    sizes = [*x.shape[:2], *image] if shape is None else dimensions(shape)
    flat = tw.zeros(math.prod(sizes), dtype=x.dtype)
    return arrays.scattered(flat, [ids], x, "set").reshape(sizes)
