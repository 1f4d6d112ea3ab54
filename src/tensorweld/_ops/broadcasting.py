"""Repeating along axes, and adding up along them. Each is the other's transpose."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import (
    Dim,
    Shape,
)
from tensorweld._graph.node import Node, Sizes, Tangents, Type
from tensorweld._ops.base import Linear, Reduction, check_axes, shifted
from tensorweld._ops.leaves import Constant, constant
from tensorweld._ops.views import View, reshape


@dataclass(frozen=True)
class Broadcast(View):
    """Repeat the input along `axes` of `shape`. Without those axes, `shape` is the input's."""

    name = "broadcast"
    shape: Shape
    axes: tuple[int, ...]

    def caption(self) -> str:
        return f"broadcast<axes={self.axes}>"

    def infer(self, *inputs: Type) -> Type:
        result = Type(inputs[0].dtype, self.shape)
        check_axes(self.name, self.axes, result)
        if self.source(self.shape, result) != inputs[0].shape:
            raise ShapeError(f"broadcast: {inputs[0]} with new axes {self.axes} is not {result}")
        return result

    def source(self, index: Shape, x: Type) -> Shape:
        return tuple(i for axis, i in enumerate(index) if axis not in self.axes)

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.broadcast_to(np.expand_dims(inputs[0], self.axes), node.type.sized(sizes))

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (Sum(self.axes)(cotangent),)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return broadcast(inputs[0], (inputs[0].shape[0], *self.shape), shifted(self.axes))


class Sum(Reduction, Linear):
    name, combine, function = "sum", "add", np.add

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (broadcast(cotangent, node.inputs[0].shape, self.axes),)


def broadcast(x: Node, shape: Sequence[Dim], axes: Iterable[int]) -> Node:
    axes = tuple(sorted(axes))
    return Broadcast(tuple(shape), axes)(x) if axes else x


def broadcast_to(x: Node, shape: Sequence[Dim]) -> Node:
    """NumPy's broadcasting: axes align at the end, and those of size 1 stretch."""
    if x.shape == tuple(shape):
        return x
    lead = len(shape) - x.rank
    if lead < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[lead:], strict=True)):
        raise ShapeError(f"{x.type} cannot be broadcast to shape {tuple(shape)}")
    axes = [a for a in range(len(shape)) if a < lead or x.shape[a - lead] != shape[a]]
    return broadcast(reshape(x, [n for a, n in enumerate(shape) if a not in axes]), shape, axes)


def full(shape: Sequence[Dim], value: Any, dtype: DType) -> Node:
    return broadcast_to(constant(value, dtype), shape)


def full_like(x: Node, value: Any) -> Node:
    return full(x.shape, value, x.dtype)


def uniform_value(x: Node) -> Array | None:
    """The one constant that fills `x`, if that can be seen without evaluating anything."""
    while isinstance(x.op, View):
        x = x.inputs[0]
    return x.op.array.reshape(()) if isinstance(x.op, Constant) and x.type.size == 1 else None


def all_mapped(inputs: Sequence[Node], mapped: Sequence[bool]) -> list[Node]:
    """Give the mapped axis to the inputs that lack it."""
    size = inputs[list(mapped).index(True)].shape[0]
    pairs = zip(inputs, mapped, strict=True)
    return [x if has_axis else broadcast(x, (size, *x.shape), [0]) for x, has_axis in pairs]
