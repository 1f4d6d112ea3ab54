"""New tensors, random ones among them. What torch leaves unset is 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends.arrays import is_float, widened
from tensorweld._frontends.sizes import Dim, greatest
from tensorweld._frontends.torch.operators.elementwise import typed, working
from tensorweld._frontends.torch.operators.table import operator


@operator("full")
def full(shape: Sequence[Dim], value: Any, *, dtype: Any) -> Tensor:
    return tw.broadcast_to(typed(value, dtype), tuple(shape))


@operator("full_like fill.Scalar fill.Tensor")
def full_like(x: Tensor, value: Any, *, dtype: Any) -> Tensor:
    return full(x.shape, value, dtype=dtype)


@operator("scalar_tensor")
def scalar(value: Any, *, dtype: Any) -> Tensor:
    return typed(value, dtype)


@operator("empty.memory_format empty_strided empty_permuted _efficientzerotensor")
def empty(shape: Sequence[Dim], *layout: Any, dtype: Any) -> Tensor:
    return full(shape, 0, dtype=dtype)


@operator("new_empty_strided")
def new_empty(x: Tensor, shape: Sequence[Dim], strides: Any, *, dtype: Any) -> Tensor:
    return full(shape, 0, dtype=dtype)


@operator("arange.start_step")
def arange(start: Any, end: Any, step: Any, *, dtype: Any) -> Tensor:
    if any(isinstance(x, float | Tensor) for x in (start, end, step)):
        if is_float(dtype):
            return tw.arange(start, end, step, dtype=tw.float64)
        start, end, step = map(int, (start, end, step))
    span, stride = (end - start, step) if step > 0 else (start - end, -step)
    return iota(greatest((span + stride - 1) // stride, 0), start=start, step=step)


@operator("iota", "prims")
def iota(length: Dim, *, start: Dim, step: Dim) -> Tensor:
    return tw.arange(length) * step + start


@operator("rand")
def uniform(shape: Sequence[Dim], *, dtype: Any, key: Tensor) -> Tensor:
    return tw.random.uniform(key, tuple(shape), dtype)


@operator("randn")
def normal(shape: Sequence[Dim], *, dtype: Any, key: Tensor) -> Tensor:
    return tw.random.normal(key, tuple(shape), working(dtype))


@operator("rand_like")
def uniform_like(x: Tensor, *, dtype: Any, key: Tensor) -> Tensor:
    return uniform(x.shape, dtype=dtype, key=key)


@operator("randn_like")
def normal_like(x: Tensor, *, dtype: Any, key: Tensor) -> Tensor:
    return normal(x.shape, dtype=dtype, key=key)


@operator("bernoulli bernoulli.p")
def bernoulli(x: Tensor, chance: Any = None, *, key: Tensor) -> Tensor:
    return tw.random.uniform(key, x.shape, tw.float32) < (widened(x) if chance is None else chance)


@operator("native_dropout")
def dropout(x: Tensor, chance: float, train: bool | None, *, key: Tensor) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, tw.ones(x.shape, dtype=tw.bool)
    kept = tw.random.uniform(key, x.shape, tw.float32) >= chance
    return widened(x) * kept * (1 / (1 - chance) if chance < 1 else 0), kept
