"""Layer, RMS and batch normalisation. Statistics of 16-bit inputs are taken in float32."""

from __future__ import annotations

import math
from typing import Any

from tensorweld._core import dtypes
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._core.index import product
from tensorweld._flags import check_flags
from tensorweld._tensor.creation import asarray, ones, zeros
from tensorweld._tensor.elementwise import rsqrt, stop_gradient, where
from tensorweld._tensor.operands import Operand, as_axis, floating, node_of, widened
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._convolution import Sizes
from tensorweld.nn._module import Module
from tensorweld.nn._parameters import float_dtype, per_axis, whole


def layer_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """`x` with mean 0 and variance 1, times `weight` plus `bias`.

    The statistics are over the last axes, as many as `weight` or `bias` has, and otherwise one.
    """
    return _normalised("layer_norm", x, weight, bias, eps, centred=True)


def rms_norm(x: Operand, weight: Operand | None = None, eps: float = 1e-6) -> Tensor:
    """`x` over the root of its mean square, times `weight`. The axes are `layer_norm`'s."""
    return _normalised("rms_norm", x, weight, None, eps, centred=False)


def _normalised(
    name: str, x: Operand, weight: Operand | None, bias: Operand | None, eps: float, centred: bool
) -> Tensor:
    node = floating(x)
    given = [asarray(each) for each in (weight, bias) if each is not None]
    count = given[0].ndim if given else 1
    if not 0 < count <= node.rank or any(each.shape != node.shape[-count:] for each in given):
        wanted = " and ".join(str(each.shape) for each in given) or "an axis"
        raise ShapeError(f"{name}: the input {node.type} must end in {wanted}")
    wide, axes = Tensor(widened(node)), tuple(range(-count, 0))
    if centred:
        wide = wide - wide.mean(axes, keepdims=True)
    y = (wide * _scale((wide * wide).mean(axes, keepdims=True), eps)).astype(node.dtype)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _scale(variance: Tensor, eps: float) -> Tensor:
    """Squares that overflow give NaN. A scale of 0 would pass for a result."""
    variance = Tensor(widened(variance._node))
    return rsqrt(where(variance == math.inf, math.nan, variance) + eps)


def _shape(layer: str, shape: Sizes) -> tuple[int, ...]:
    return per_axis(layer, "shape", shape, len(shape) if isinstance(shape, list | tuple) else 1)


class LayerNorm(Module):
    """`layer_norm` over last axes of this `shape`, with a learnt weight and bias."""

    def __init__(
        self, shape: Sizes, eps: float = 1e-5, bias: bool = True, *, dtype: Any = dtypes.float32
    ) -> None:
        check_flags("LayerNorm", bias=bias)
        shape, dtype = _shape("LayerNorm", shape), float_dtype("LayerNorm", dtype)
        self.weight, self.eps = ones(shape, dtype=dtype), eps
        self.bias = zeros(shape, dtype=dtype) if bias else None

    def __call__(self, x: Operand) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm` over last axes of this `shape`, with a learnt weight."""

    def __init__(self, shape: Sizes, eps: float = 1e-6, *, dtype: Any = dtypes.float32) -> None:
        self.weight = ones(_shape("RMSNorm", shape), dtype=float_dtype("RMSNorm", dtype))
        self.eps = eps

    def __call__(self, x: Operand) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class BatchNorm(Module):
    """Normalises each of the `channels` along `axis`, over all the other axes.

    In training it uses the batch's statistics, and moves `running_mean` and `running_var` by
    `momentum` towards them; after `eval()` it uses those. A transform works on a copy of its
    arguments, so return the module to keep the running statistics, as `optim.step` does.
    """

    buffers = ("running_mean", "running_var")

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        axis: int = 1,
        dtype: Any = dtypes.float32,
    ) -> None:
        size, dtype = whole("BatchNorm", "channels", channels), float_dtype("BatchNorm", dtype)
        if not 0 <= momentum <= 1:
            raise InputError(f"BatchNorm: momentum must be from 0 to 1, not {momentum!r}")
        self.weight, self.bias = ones(size, dtype=dtype), zeros(size, dtype=dtype)
        self.running_mean, self.running_var = zeros(size, dtype=dtype), ones(size, dtype=dtype)
        self.eps, self.momentum, self.axis = eps, momentum, axis

    def __call__(self, x: Operand) -> Tensor:
        node = floating(x)
        along = as_axis("BatchNorm", self.axis, node.rank)
        if (node.shape[along],) != self.weight.shape:
            raise ShapeError(
                f"BatchNorm: axis {along} of {node.type} must have {self.weight.size} channels"
            )
        wide, shape = Tensor(widened(node)), (-1, *[1] * (node.rank - along - 1))
        if self.training:
            others = tuple(axis for axis in range(node.rank) if axis != along)
            mean = wide.mean(others)
            variance = ((wide - mean.reshape(shape)) ** 2).mean(others)
            self._track(mean, variance, product(node.shape[axis] for axis in others))
        else:
            mean, variance = stop_gradient(self.running_mean), stop_gradient(self.running_var)
        y = (wide - mean.reshape(shape)) * _scale(variance, self.eps).reshape(shape)
        return y.astype(node.dtype) * self.weight.reshape(shape) + self.bias.reshape(shape)

    def _track(self, mean: Tensor, variance: Tensor, count: Any) -> None:
        if count in (0, 1):
            raise ShapeError("BatchNorm: training needs more than one value in each channel")
        if not self.momentum:
            return

        def moved(old: Tensor, new: Tensor) -> Tensor:
            new = (1 - self.momentum) * Tensor(widened(node_of(old))) + self.momentum * new
            if not isinstance(count, int):  # at run time, too few values leave it as it was
                new = where(Tensor(node_of(count)) > 1, new, old)
            return stop_gradient(new).astype(old.dtype)

        self.running_mean = moved(self.running_mean, mean)
        self.running_var = moved(self.running_var, variance * count / (count - 1))
