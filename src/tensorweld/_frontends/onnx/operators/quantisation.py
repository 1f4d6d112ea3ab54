"""Integers that stand for floats."""

from __future__ import annotations

from typing import Any

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends.arrays import along, cut, widened
from tensorweld._frontends.onnx.operators.shapes import axis_of
from tensorweld._frontends.onnx.operators.sliding import Automatic, Numbers, convolve
from tensorweld._frontends.onnx.operators.table import operator
from tensorweld._frontends.sliding import with_bias


def _spread(setting: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point: one for all, one for each place along `axis`, or for each block."""
    if setting.size == 1:
        return setting.reshape(())
    if block:
        return cut(tw.repeat(setting, block, axis=axis), axis, 0, x.shape[axis])
    return along(setting, axis_of(axis, x.ndim), x.ndim) if setting.ndim == 1 else setting


def _centred(x: Tensor, zero: Tensor | None, axis: int, block: int = 0) -> Tensor:
    wide = x.astype(tw.int32)
    return wide if zero is None else wide - _spread(zero, x, axis, block).astype(tw.int32)


def _rounded(x: Tensor, zero: Tensor) -> Tensor:
    return (tw.round(x) + zero.astype(x.dtype)).astype(zero.dtype)  # which saturates


@operator("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
    precision: Any = None,
    saturate: int = 1,
) -> Tensor:
    zero = tw.zeros((), dtype=output_dtype or tw.uint8) if zero is None else zero
    dtype = precision or (scale.dtype if scale.dtype.kind != "i" else tw.float32)
    scaled = x.astype(dtype) / _spread(scale, x, axis, block_size).astype(dtype)
    return _rounded(widened(scaled), _spread(zero, x, axis, block_size))


@operator("DequantizeLinear")
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
) -> Tensor:
    y = _centred(x, zero, axis, block_size).astype(tw.float32) * _spread(scale, x, axis, block_size)
    return y.astype(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear")
def quantise_by_range(x: Tensor) -> tuple[Tensor, ...]:
    low, high = tw.minimum(x.min(), 0), tw.maximum(x.max(), 0)
    scale = tw.where(high == low, 1, (high - low) / 255)
    zero = tw.round(-low / scale).astype(tw.uint8)
    return _rounded(x / scale, zero), scale, zero


@operator("MatMulInteger")
def multiply(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    # The differences fit 16 bits, which dot instructions take.
    left, right = (_centred(*x).astype(tw.int16) for x in ((a, a_zero, -2), (b, b_zero, -1)))
    return tw.matmul(left, right, dtype=tw.int32)


@operator("QLinearMatMul")
def multiply_scaled(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    y = multiply(a, b, a_zero, b_zero).astype(tw.float32)
    factor = _spread(widened(a_scale), y, -2) * _spread(widened(b_scale), y, -1)
    return _rounded(y * (factor / _spread(scale, y, -2)), _spread(zero, y, -2))


@operator("ConvInteger", "QLinearConv")
def convolve_integers(
    *inputs: Any,
    group: int,
    auto_pad: Automatic,
    pads: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    kernel_shape: Numbers = None,
) -> Tensor:
    def total(x: Tensor, weight: Tensor, x_zero: Any = None, weight_zero: Any = None) -> Tensor:
        operands = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
        return convolve(
            *operands,
            group=group,
            auto_pad=auto_pad,
            pads=pads,
            strides=strides,
            dilations=dilations,
        )

    if len(inputs) <= 4:
        return total(*inputs)
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    y = with_bias(total(x, weight, x_zero, weight_zero), next(iter(bias), None)).astype(tw.float32)
    factor = x_scale.reshape(()) * _spread(weight_scale, y, 1) / scale.reshape(())
    return _rounded(y * factor, zero.reshape(()))
