"""Views: each element of the result is one element of an input, so nothing need be copied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld._core.dtypes import Array
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import (
    Dim,
    Shape,
    bounds,
    product,
    ravel,
    unravel,
)
from tensorweld._graph.node import Node, Sizes, Tangents, Type
from tensorweld._ops.base import Linear, shifted


@dataclass(frozen=True)
class View(Linear):
    def source(self, index: Shape, x: Type) -> Shape:
        """Which element of the input stands at `index` of the result."""
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(View):
    name = "reshape"
    shape: Shape

    def caption(self) -> str:
        return self.name

    def infer(self, *inputs: Type) -> Type:
        if product(self.shape) != inputs[0].size or any(bounds(n)[1] < 0 for n in self.shape):
            raise ShapeError(f"reshape: {inputs[0]} does not hold shape {self.shape}")
        return Type(inputs[0].dtype, self.shape)

    def source(self, index: Shape, x: Type) -> Shape:
        result: list[Dim] = []
        for mine, theirs in self.groups(x):
            result += unravel(ravel(index[mine], self.shape[mine]), x.shape[theirs])
        return tuple(result)

    def groups(self, x: Type) -> list[tuple[slice, slice]]:
        """Runs of the result's axes, each with the run of input axes that holds the same data."""
        ends = {product(x.shape[:axis]): axis for axis in range(x.rank + 1)}
        groups, mine, theirs = [], 0, 0
        for axis in range(1, len(self.shape)):
            end = ends.get(product(self.shape[:axis]), 0)
            if end > theirs and x.size != 0:
                groups.append((slice(mine, axis), slice(theirs, end)))
                mine, theirs = axis, end
        return [*groups, (slice(mine, None), slice(theirs, None))]

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return inputs[0].reshape(node.type.sized(sizes))

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (reshape(cotangent, node.inputs[0].shape),)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return reshape(inputs[0], (inputs[0].shape[0], *self.shape))


@dataclass(frozen=True)
class Transpose(View):
    """Axis `i` of the result is axis `order[i]` of the input."""

    name = "transpose"
    order: tuple[int, ...]

    def infer(self, *inputs: Type) -> Type:
        (x,) = inputs
        if sorted(self.order) != list(range(x.rank)):
            raise ShapeError(f"transpose: {self.order} is no ordering of the axes of {x}")
        return Type(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def source(self, index: Shape, x: Type) -> Shape:
        return tuple(index[self.order.index(axis)] for axis in range(x.rank))

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return inputs[0].transpose(self.order)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (transpose(cotangent, [self.order.index(axis) for axis in range(node.rank)]),)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return transpose(inputs[0], (0, *shifted(self.order)))


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def transpose(x: Node, order: Sequence[int]) -> Node:
    return x if list(order) == list(range(x.rank)) else Transpose(tuple(order))(x)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)
