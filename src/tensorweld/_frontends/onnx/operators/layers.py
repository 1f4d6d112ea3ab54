"""Products and normalisations."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import along, padded, widened
from tensorweld._frontends.onnx.errors import ModelError
from tensorweld._frontends.onnx.operators.shapes import axis_of
from tensorweld._frontends.onnx.operators.table import operator

operator("MatMul")(partial(tw.matmul))


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    y = widened(a.mT if transA and a.ndim > 1 else a) @ widened(b.mT if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else widened(c) * beta)
    return y.astype(a.dtype)


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return tw.einsum(equation, *inputs).astype(inputs[0].dtype)


def _moments(x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    mean = x.mean(tuple(axes), keepdims=True)
    return mean, tw.square(x - mean).mean(tuple(axes), keepdims=True)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: Any,
) -> tuple[Tensor, ...]:
    wide = widened(x)
    mean, variance = _moments(wide, range(axis_of(axis, x.ndim), x.ndim))
    inverse = tw.rsqrt(variance + epsilon)
    y = (wide - mean) * inverse * scale
    y = y if bias is None else y + bias
    return y.astype(x.dtype), *(z.astype(stash_type or tw.float32) for z in (mean, inverse))


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: Literal[1] = 1,
    version: int,
    outputs: int,
) -> tuple[Tensor, ...]:
    if version < 14 and outputs > 1:
        raise ModelError("training is supported from operator set 14 on")
    wide, rank, kept = (
        widened(x).reshape(x.shape if x.ndim > 1 else (x.size, 1)),
        max(x.ndim, 2),
        (mean, variance),
    )
    if training_mode:
        mean, variance = (y.ravel() for y in _moments(wide, [0, *range(2, rank)]))
    factor = widened(scale) * tw.rsqrt(widened(variance) + epsilon)
    y = (wide - along(mean, 1, rank)) * along(factor, 1, rank) + along(bias, 1, rank)
    pairs = zip(kept, (mean, variance), strict=True)
    running = ((old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs)
    return y.astype(x.dtype).reshape(x.shape), *running


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    mean, variance = _moments(widened(x), range(2, x.ndim))
    factor = tw.rsqrt(variance + epsilon) * along(scale, 1, x.ndim)
    return ((x - mean) * factor + along(bias, 1, x.ndim)).astype(x.dtype)


@operator("LRN")
def local_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    squares = padded(tw.moveaxis(tw.square(widened(x)), 1, -1), [((size - 1) // 2, size // 2)])
    totals = tw.moveaxis(nn.windows(squares, size).sum(-1), -1, 1)
    return (x / (bias + alpha / size * totals) ** beta).astype(x.dtype)


@operator("LpNormalization")
def unit_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    length = (abs(widened(x)) ** p).sum(axis, keepdims=True) ** (1 / p)
    return tw.where(length == 0, 0, x / length).astype(x.dtype)
