"""Sliding windows. Convolution and pooling are contractions and reductions of this view."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import Shape, bounds
from tensorweld._graph.node import Node, Requirement, Sizes, Tangents, Type
from tensorweld._ops.base import Linear, check_axes, shifted
from tensorweld._ops.views import View


@dataclass(frozen=True)
class Windows(View):
    """Each of `axes` comes to count windows, and an axis within the window is added at the end.

    A window takes `sizes` elements that are `dilations` apart, and starts `strides` after the last.
    """

    name = "windows"
    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def infer(self, *inputs: Type) -> Type:
        (x,) = inputs
        check_axes(self.name, self.axes, x)
        settings = (self.sizes, self.strides, self.dilations)
        if any(len(part) != len(self.axes) or min(part, default=1) < 1 for part in settings):
            raise ShapeError(f"{self.label()} needs a positive size, stride and dilation per axis")
        shape = list(x.shape)
        for axis, stride, room in zip(self.axes, self.strides, self.requirements(x), strict=True):
            if bounds(room.margin)[1] < 0:
                raise ShapeError(room.message)
            shape[axis] = room.margin // stride + 1
        return Type(x.dtype, (*shape, *self.sizes))

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        (x,) = inputs
        for axis, size, dilation in zip(self.axes, self.sizes, self.dilations, strict=True):
            span = (size - 1) * dilation + 1
            message = f"a window of {span} elements does not fit into axis {axis} of {x}"
            yield Requirement(x.shape[axis] - span, message)

    def source(self, index: Shape, x: Type) -> Shape:
        result = list(index[: x.rank])
        for n, axis in enumerate(self.axes):
            result[axis] = index[axis] * self.strides[n] + index[x.rank + n] * self.dilations[n]
        return tuple(result)

    def at(self, x: Array, shape: Sequence[int], within: Sequence[int]) -> Array:
        """A view of the element at `within` of every window."""
        index = [slice(None)] * x.ndim
        for n, axis in enumerate(self.axes):
            start, stride = within[n] * self.dilations[n], self.strides[n]
            index[axis] = slice(start, start + (shape[axis] - 1) * stride + 1, stride)
        return x[tuple(index)]

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        result = np.empty(node.type.sized(sizes), node.dtype)
        for within in np.ndindex(self.sizes):
            result[..., *within] = self.at(inputs[0], result.shape, within)
        return result

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (Fold(self, node.inputs[0].shape)(cotangent),)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return replace(self, axes=shifted(self.axes))(inputs[0])


@dataclass(frozen=True)
class Fold(Linear):
    """Put `windows` back into a tensor of `shape`, adding where they overlap."""

    name = "fold"
    windows: Windows
    shape: Shape

    def infer(self, *inputs: Type) -> Type:
        result = Type(inputs[0].dtype, self.shape)
        if self.windows.infer(result) != inputs[0] or result.dtype == dtypes.bool_:
            raise ShapeError(f"fold: {inputs[0]} is not numbers in {self.windows} of {result}")
        return result

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        return self.windows.requirements(Type(inputs[0].dtype, self.shape))

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        exact = np.float64 if dtypes.is_float(node.dtype) else node.dtype
        result = np.zeros(node.type.sized(sizes), exact)
        for within in np.ndindex(self.windows.sizes):
            self.windows.at(result, inputs[0].shape, within)[...] += inputs[0][..., *within]
        return result.astype(node.dtype)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (self.windows(cotangent),)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        windows = replace(self.windows, axes=shifted(self.windows.axes))
        return Fold(windows, (inputs[0].shape[0], *self.shape))(inputs[0])
