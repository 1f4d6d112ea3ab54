"""Convolutions, pools and sampling, over one to three axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends import grids
from tensorweld._frontends.arrays import along, scattered_along, transposed, widened
from tensorweld._frontends.sizes import Dim, fixed
from tensorweld._frontends.sliding import (
    Sliding,
    convolved,
    max_pooled,
    mean_pooled,
    spread,
    unpooled,
    with_bias,
)
from tensorweld._frontends.torch.operators.table import operator

Numbers = Sequence[Dim]


def _each(numbers: Numbers | int, count: int) -> list[int]:
    given = [numbers] if isinstance(numbers, int) else [*map(fixed, numbers)]
    return given * count if len(given) == 1 else given


def _sliding(count: int, size: Numbers, stride: Numbers, pad: Numbers, gap: Any) -> Sliding:
    sizes, strides, pads, gaps = (_each(x, count) for x in (size, stride or size, pad, gap))
    return Sliding(sizes, strides, gaps, [(x, x) for x in pads])


@operator("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Numbers,
    pad: Numbers,
    gap: Numbers,
    is_transposed: bool,
    extra: Numbers,
    groups: Dim,
) -> Tensor:
    x, weight, count = widened(x), widened(weight), weight.ndim - 2
    sliding = _sliding(count, weight.shape[2:], stride, pad, gap)
    if not is_transposed:
        return with_bias(convolved(x, weight, sliding, fixed(groups)), bias)
    axes = x.shape[2:], sliding.strides, sliding.spans, sliding.margins, _each(extra, count)
    image = [
        (size - 1) * step + span - sum(margin) + more
        for size, step, span, margin, more in zip(*axes, strict=True)
    ]
    return with_bias(spread(x, weight, sliding, fixed(groups), image), bias)


@operator("convolution_backward")
def convolution_gradients(
    y: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *settings: Any
) -> tuple[Tensor, ...]:
    y, settings = widened(y), settings[:-1]
    return (
        transposed(lambda x: convolution(x, weight, None, *settings), x.shape, y),
        transposed(lambda weight: convolution(x, weight, None, *settings), weight.shape, y),
        y.sum((0, *range(2, y.ndim))),
    )


def _linear(names: tuple[str, str], function: Callable[..., Tensor]) -> None:
    operator(names[0])(function)
    operator(names[1])(
        lambda y, x, *settings: transposed(lambda x: function(x, *settings), x.shape, widened(y))
    )


def _pools(count: int) -> None:
    def windows(x: Tensor, *settings: Any) -> Sliding:
        sliding = _sliding(count, *settings[:-1])
        return sliding.rounded_up(x.shape) if settings[-1] else sliding

    def average(
        x: Tensor, size: Any, stride: Any, pad: Any, up: bool, padded: bool, divisor: int | None
    ) -> Tensor:
        sliding = windows(x, size, stride, pad, 1, up)
        if divisor is not None:
            return sliding.windows(widened(x)).sum(sliding.within) / divisor
        return mean_pooled(x, sliding, [(n * padded, n * padded) for n in _each(pad, count)])

    _linear((f"avg_pool{count}d", f"avg_pool{count}d_backward"), average)
    operator(f"max_pool{count}d_with_indices")(
        lambda x, *settings: max_pooled(x, windows(x, *settings))
    )
    operator(f"max_pool{count}d_with_indices_backward")(
        lambda y, x, *rest: unpooled(widened(y), rest[-1], windows(x, *rest[:-1]), x.shape)
    )


def _adaptive_windows(size: Dim, count: Dim) -> tuple[np.ndarray, np.ndarray]:
    """The positions in each window, filled up with its last, and which of them count."""
    size, count = fixed(size), fixed(count)
    numbers = np.arange(count)[:, None]
    starts, stops = numbers * size // max(count, 1), -(-(numbers + 1) * size // max(count, 1))
    places = starts + np.arange((stops - starts).max(initial=1))
    return np.minimum(places, stops - 1), places < stops


def _adaptive_average(x: Tensor, counts: Numbers) -> Tensor:
    x = widened(x)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        lead, size, rest = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if fixed(count) and size % count == 0:
            x = x.reshape(*lead, count, size // count, *rest).mean(axis + 1)
            continue
        places, real = _adaptive_windows(size, count)
        mask = tw.asarray(real).reshape(*real.shape, *[1] * len(rest))
        total = tw.where(mask, tw.take(x, places, axis=axis), 0).sum(axis + 1)
        x = total / along(tw.asarray(real.sum(1), dtype=x.dtype), axis, x.ndim)
    return x


def _adaptive_maximum(x: Tensor, counts: Numbers) -> tuple[Tensor, Tensor]:
    lead, image, rank = x.shape[: -len(counts)], x.shape[-len(counts) :], len(counts)
    places = np.zeros((), np.int64)
    for axis, (size, count) in enumerate(zip(image, counts, strict=True)):
        line = _adaptive_windows(size, count)[0]
        others = [n for n in range(2 * rank) if n % rank != axis]
        places = places * fixed(size) + np.expand_dims(line, others)
    ids = tw.asarray(places.reshape(*places.shape[:rank], math.prod(places.shape[rank:])))
    windows = tw.take(x.reshape(*lead, math.prod(image)), ids, axis=-1)
    first = windows.argmax(-1, keepdims=True)
    return windows.max(-1), tw.take_along_axis(tw.broadcast_to(ids, windows.shape), first)[..., 0]


def _adaptive_pools(count: int) -> None:
    def maximum_gradient(y: Tensor, x: Tensor, chosen: Tensor) -> Tensor:
        zeros, y, chosen = (
            each.reshape(*x.shape[:-count], math.prod(each.shape[-count:]))
            for each in (tw.zeros_like(widened(x)), widened(y), chosen)
        )
        return scattered_along(zeros, -1, chosen, y, "add").reshape(x.shape)

    operator(f"_adaptive_avg_pool{count}d")(_adaptive_average)
    operator(f"_adaptive_avg_pool{count}d_backward")(
        lambda y, x: transposed(
            lambda x: _adaptive_average(x, y.shape[-count:]), x.shape, widened(y)
        )
    )
    operator(f"adaptive_max_pool{count}d")(_adaptive_maximum)
    operator(f"adaptive_max_pool{count}d_backward")(maximum_gradient)


for _count in (2, 3):
    _pools(_count)
    _adaptive_pools(_count)


@operator("grid_sampler_2d grid_sampler_3d")
def sampled(x: Tensor, grid: Tensor, mode: int, outside: int, corners: bool) -> Tensor:
    modes, rules = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return grids.sampled(x, grid, modes[mode], rules[outside], corners)


@operator("grid_sampler_2d_backward grid_sampler_3d_backward")
def sampled_gradients(y: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> Any:
    return tw.vjp(lambda x, grid: sampled(x, grid, *settings[:-1]), x, grid)[1](y)
