"""Views: each element of the result is one element of an input, so nothing need be copied."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import ExtentError, ShapeError
from tensorweld._core.index import (
    Dim,
    Shape,
    bounds,
    known,
    maximum,
    product,
    ravel,
    total,
    unravel,
)
from tensorweld._graph.node import Node, Op, Requirement, Sizes, Tangents, Type
from tensorweld._ops.base import Linear, check_axes, check_same_dtype, shifted
from tensorweld._ops.leaves import Constant, constant


@dataclass(frozen=True)
class View(Linear):
    def source(self, index: Shape, x: Type) -> Shape:
        """Which element of the input stands at `index` of the result."""
        raise NotImplementedError


class Piece(NamedTuple):
    """Where no entry of `margins` is negative, the result is input `operand` at `source`."""

    margins: Shape
    operand: int
    source: Shape


@dataclass(frozen=True)
class Piecewise(Op):
    def pieces(self, index: Shape, *inputs: Type) -> list[Piece]:
        """The first piece that holds gives the element. Where none does, it is zero."""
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
        from tensorweld._ops.reductions import Sum  # each is the other's transpose

        return (Sum(self.axes)(cotangent),)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return broadcast(inputs[0], (inputs[0].shape[0], *self.shape), shifted(self.axes))


@dataclass(frozen=True)
class Slice(View):
    """`size` elements of one axis: `start`, `start + step` and so on. `step` may be negative."""

    name = "slice"
    axis: int
    start: Dim
    size: Dim
    step: int = 1

    def infer(self, *inputs: Type) -> Type:
        (x,) = inputs
        check_axes(self.name, [self.axis], x)
        _refuse_broken(self.requirements(x))
        return Type(x.dtype, _with(x.shape, self.axis, self.size))

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        if self.size == 0:
            return []
        ends = (self.start, self.start + (self.size - 1) * self.step)
        low, high = ends if self.step > 0 else ends[::-1]
        message = f"{self.label()} reaches outside {inputs[0]}"
        margins = (self.size, low, inputs[0].shape[self.axis] - 1 - high)
        return [Requirement(margin, message, ExtentError) for margin in margins]

    def source(self, index: Shape, x: Type) -> Shape:
        return _with(index, self.axis, self.start + index[self.axis] * self.step)

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        tail = inputs[0].swapaxes(0, self.axis)[known(self.start, sizes) :: self.step]
        return tail[: known(self.size, sizes)].swapaxes(0, self.axis)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        start, size = self.start, node.inputs[0].shape[self.axis]
        if self.step < 0:
            cotangent = Slice(self.axis, self.size - 1, self.size, -1)(cotangent)
            start = start + (self.size - 1) * self.step
        return (Pad(self.axis, start, size, abs(self.step))(cotangent),)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return Slice(self.axis + 1, self.start, self.size, self.step)(inputs[0])


@dataclass(frozen=True)
class Pad(Linear, Piecewise):
    """Set the input into `size` zeros along one axis, at `start`, `start + step` and so on."""

    name = "pad"
    axis: int
    start: Dim
    size: Dim
    step: int = 1

    def inverse(self, x: Type) -> Slice:
        return Slice(self.axis, self.start, x.shape[self.axis], self.step)

    def infer(self, *inputs: Type) -> Type:
        (x,) = inputs
        check_axes(self.name, [self.axis], x)
        _refuse_broken(self.requirements(x))
        return Type(x.dtype, _with(x.shape, self.axis, self.size))

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        (x,) = inputs
        result = Type(x.dtype, _with(x.shape, self.axis, self.size))
        margins = [self.size, *(needed.margin for needed in self.inverse(x).requirements(result))]
        return [Requirement(margin, f"{x} does not fit into {self.label()}") for margin in margins]

    def pieces(self, index: Shape, *inputs: Type) -> list[Piece]:
        offset, length = index[self.axis] - self.start, inputs[0].shape[self.axis]
        margins = (offset, (length - 1) * self.step - offset, -(offset % self.step))
        return [Piece(margins, 0, _with(index, self.axis, offset // self.step))]

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        result = np.zeros(node.type.sized(sizes), node.dtype)
        self.inverse(node.inputs[0].type).evaluate(node, [result], sizes)[...] = inputs[0]
        return result

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (self.inverse(node.inputs[0].type)(cotangent),)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return Pad(self.axis + 1, self.start, self.size, self.step)(inputs[0])


@dataclass(frozen=True)
class Concat(Piecewise):
    name = "concat"
    axis: int

    def infer(self, *inputs: Type) -> Type:
        check_same_dtype(self.name, inputs)
        for x in inputs:
            check_axes(self.name, [self.axis], x)
            if _with(x.shape, self.axis, 0) != _with(inputs[0].shape, self.axis, 0):
                raise ShapeError(
                    f"concat: {inputs[0]} and {x} must agree on every axis but {self.axis}"
                )
        size = total(x.shape[self.axis] for x in inputs)
        return Type(inputs[0].dtype, _with(inputs[0].shape, self.axis, size))

    def slices(self, *inputs: Type) -> list[Slice]:
        """Where each input lies in the result."""
        result: list[Slice] = []
        for x in inputs:
            start = result[-1].start + result[-1].size if result else 0
            result.append(Slice(self.axis, start, x.shape[self.axis]))
        return result

    def pieces(self, index: Shape, *inputs: Type) -> list[Piece]:
        result = []
        for operand, part in enumerate(self.slices(*inputs)):
            offset = index[self.axis] - part.start
            margins = (part.size - 1 - offset,) if operand < len(inputs) - 1 else ()
            result.append(Piece(margins, operand, _with(index, self.axis, offset)))
        return result

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.concatenate(inputs, self.axis)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return self(*(t or full_like(x, 0) for t, x in zip(tangents, node.inputs, strict=True)))

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return [part(cotangent) for part in self.slices(*(x.type for x in node.inputs))]

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return Concat(self.axis + 1)(*all_mapped(inputs, mapped))


def _with(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _refuse_broken(requirements: Iterable[Requirement]) -> None:
    for requirement in requirements:
        if maximum(requirement.margin, -1) == -1:
            raise requirement.error(requirement.message)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def transpose(x: Node, order: Sequence[int]) -> Node:
    return x if list(order) == list(range(x.rank)) else Transpose(tuple(order))(x)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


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
