"""Pooling and upsampling over the last one or two axes."""

from __future__ import annotations

from typing import ClassVar, Literal

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._graph.node import Node
from tensorweld._tensor import statistics
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.manipulation import concat, pad
from tensorweld._tensor.operands import Operand, floating, node_of, widened, with_size
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._convolution import Sizes
from tensorweld.nn._module import Module
from tensorweld.nn._parameters import per_axis

Mode = Literal["nearest", "linear"]


def max_pool1d(x: Operand, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
    """The greatest of each window of the last axis. `stride` is `size` by default."""
    return _pool("max", 1, x, size, stride, padding)


def max_pool2d(x: Operand, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
    """The greatest of each window of the last two axes. Tied elements share the gradient."""
    return _pool("max", 2, x, size, stride, padding)


def avg_pool1d(x: Operand, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
    """The mean of each window of the last axis. Padding counts as zeros."""
    return _pool("avg", 1, x, size, stride, padding)


def avg_pool2d(x: Operand, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
    """The mean of each window of the last two axes. Padding counts as zeros."""
    return _pool("avg", 2, x, size, stride, padding)


def _last_axes(name: str, x: Node, axes: int) -> tuple[int, ...]:
    if x.rank < axes:
        raise ShapeError(f"{name} needs {axes} or more axes, not {x.type}")
    return tuple(range(x.rank - axes, x.rank))


def _pool(
    kind: str, axes: int, x: Operand, size: Sizes, stride: Sizes | None, padding: Sizes
) -> Tensor:
    name, node = f"{kind}_pool{axes}d", node_of(x)
    spatial, sizes = _last_axes(name, node, axes), per_axis(name, "size", size, axes)
    strides = sizes if stride is None else per_axis(name, "stride", stride, axes)
    margins = per_axis(name, "padding", padding, axes, 0)
    if any(2 * margin > extent for margin, extent in zip(margins, sizes, strict=True)):
        raise InputError(f"{name}: padding {padding} is more than half of the size, {size}")
    filler = dtypes.extremes(node.dtype)[0] if kind == "max" else 0
    padded = pad(node, dict(zip(spatial, margins, strict=True)), constant_values=filler)
    windows = Tensor(ops.Windows(spatial, sizes, strides, (1,) * axes)(padded._node))
    reduce = statistics.max if kind == "max" else statistics.mean
    return reduce(windows, axis=tuple(range(-axes, 0)))


def upsample1d(x: Operand, scale: Sizes, mode: Mode = "nearest") -> Tensor:
    """The last axis, a whole number of times as long. See `upsample2d`."""
    return _upsample(1, x, scale, mode)


def upsample2d(x: Operand, scale: Sizes, mode: Mode = "nearest") -> Tensor:
    """The last two axes, each a whole number of times as long.

    `"linear"` interpolates between the centres of elements, as torch's `align_corners=False`.
    """
    return _upsample(2, x, scale, mode)


def _upsample(axes: int, x: Operand, scale: Sizes, mode: Mode) -> Tensor:
    name = f"upsample{axes}d"
    if mode not in ("nearest", "linear"):
        raise InputError(f"{name}: mode must be 'nearest' or 'linear', not {mode!r}")
    node = node_of(x) if mode == "nearest" else floating(x)
    spatial, dtype = _last_axes(name, node, axes), node.dtype
    node = widened(node)  # the gradient adds up along one axis after the other
    for axis, factor in zip(spatial, per_axis(name, "scale", scale, axes), strict=True):
        fine = _repeated if mode == "nearest" else _interpolated
        shape = with_size(node.shape, axis, node.shape[axis] * factor)
        node = ops.reshape(fine(node, axis, factor), shape)
    return Tensor(ops.cast(node, dtype))


def _repeated(x: Node, axis: int, factor: int) -> Node:
    return ops.broadcast(x, with_size(x.shape, axis, x.shape[axis], factor), [axis + 1])


def _interpolated(x: Node, axis: int, factor: int) -> Node:
    """The new elements, along an axis after `axis`. Each leans towards its nearer neighbour."""
    offsets = (np.arange(factor) + 0.5) / factor - 0.5
    edged, parts = pad(x, {axis: 1}, "edge")._node, []
    for start, shares in ((0, -offsets[offsets < 0]), (2, offsets[offsets >= 0])):
        neighbour = ops.Slice(axis, start, x.shape[axis])(edged)
        own, other = (Tensor(_repeated(v, axis, len(shares))) for v in (x, neighbour))
        share = asarray(shares.reshape(-1, *[1] * (x.rank - axis - 1)), dtype=x.dtype)
        parts.append(own * (1 - share) + other * share)
    return concat(parts, axis=axis + 1)._node


class _Pool(Module):
    _form: ClassVar[tuple[str, int]]

    def __init__(self, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        self.size, self.stride, self.padding = size, stride, padding

    def __call__(self, x: Operand) -> Tensor:
        return _pool(*self._form, x, self.size, self.stride, self.padding)


class MaxPool1d(_Pool):
    """`max_pool1d` as a layer."""

    _form = "max", 1


class MaxPool2d(_Pool):
    """`max_pool2d` as a layer."""

    _form = "max", 2


class AvgPool1d(_Pool):
    """`avg_pool1d` as a layer."""

    _form = "avg", 1


class AvgPool2d(_Pool):
    """`avg_pool2d` as a layer."""

    _form = "avg", 2


class _Upsample(Module):
    _axes: ClassVar[int]

    def __init__(self, scale: Sizes, mode: Mode = "nearest") -> None:
        self.scale, self.mode = scale, mode

    def __call__(self, x: Operand) -> Tensor:
        return _upsample(self._axes, x, self.scale, self.mode)


class Upsample1d(_Upsample):
    """`upsample1d` as a layer."""

    _axes = 1


class Upsample2d(_Upsample):
    """`upsample2d` as a layer."""

    _axes = 2
