"""Running totals along an axis. Each element is computed from the one before, as in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._graph.node import Node, Op, Sizes, Tangents, Type
from tensorweld._ops.arithmetic import add_tangents, multiply
from tensorweld._ops.base import Linear, Sequential, check_axes, check_same_dtype
from tensorweld._ops.broadcasting import all_mapped, full
from tensorweld._ops.pieces import Concat, Slice


@dataclass(frozen=True)
class Running(Sequential):
    """The first element of the result is that of the last operand."""

    axis: int

    def infer(self, *inputs: Type) -> Type:
        x = inputs[0]
        check_axes(self.name, [self.axis], x)
        check_same_dtype(self.name, inputs)
        if x.dtype == dtypes.bool_ or dtypes.is_half(x.dtype):
            raise DTypeError(f"{self.name} takes integers or floats of 32 bits or more, not {x}")
        if any(other != x for other in inputs):
            raise ShapeError(f"{self.name}: the operands must have one shape, not {list(inputs)}")
        return x

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return replace(self, axis=self.axis + 1)(*all_mapped(inputs, mapped))

    def flipped(self, x: Node) -> Node:
        size = x.shape[self.axis]
        return Slice(self.axis, size - 1, size, -1)(x)

    def delayed(self, x: Node, first: int) -> Node:
        """Each element moved one place on, with `first` before them."""
        shape = [1 if axis == self.axis else size for axis, size in enumerate(x.shape)]
        longer = Concat(self.axis)(full(shape, first, x.dtype), x)
        return Slice(self.axis, 0, x.shape[self.axis])(longer)


class RunningSum(Running, Linear):
    name = "running_sum"

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.cumsum(inputs[0], self.axis, node.dtype)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (self.flipped(self(self.flipped(cotangent))),)


class RunningProduct(Running):
    name = "running_product"

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.cumprod(inputs[0], self.axis, node.dtype)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x,), (dx,) = node.inputs, tangents  # dividing by x would fail at a zero
        return dx and Recurrence(self.axis)(x, multiply(dx, self.delayed(node, 1)))


class Recurrence(Running):
    """`(factors, terms)`: each element is the one before times its factor, plus its term."""

    name = "recurrence"

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        result = inputs[1].copy()
        factors, lines = (np.moveaxis(x, self.axis, 0) for x in (inputs[0], result))
        for n in range(1, len(lines)):
            lines[n] += lines[n - 1] * factors[n]
        return result

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        by_factors = tangents[0] and multiply(tangents[0], self.delayed(node, 0))
        terms = add_tangents(by_factors, tangents[1])
        return terms and self(node.inputs[0], terms)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        if linear[0]:
            return Op.transpose(self, node, cotangent, linear)
        factors = self.delayed(self.flipped(node.inputs[0]), 1)
        return None, self.flipped(self(factors, self.flipped(cotangent)))
