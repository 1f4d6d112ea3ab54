"""Cutting a piece out of an axis, and making an axis from pieces."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorweld._core.dtypes import Array
from tensorweld._core.errors import ExtentError, ShapeError
from tensorweld._core.index import (
    Dim,
    Shape,
    known,
    maximum,
    total,
)
from tensorweld._graph.node import Node, Op, Requirement, Sizes, Tangents, Type
from tensorweld._ops.base import Linear, check_axes, check_same_dtype
from tensorweld._ops.broadcasting import all_mapped, full_like
from tensorweld._ops.views import View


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
