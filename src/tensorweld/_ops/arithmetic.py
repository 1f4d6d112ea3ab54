"""Elementwise arithmetic whose results are exact or correctly rounded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tensorweld._core.dtypes import Array, is_float
from tensorweld._graph.node import Node, Op, Sizes, Tangents
from tensorweld._ops.broadcasting import full_like
from tensorweld._ops.elementwise import (
    And,
    Elementwise,
    Or,
    cast,
    equal,
    less,
    less_equal,
    where,
    widened,
)
from tensorweld._ops.elementwise import not_equal as differ


def add_tangents(*tangents: Node | None) -> Node | None:
    present = [tangent for tangent in tangents if tangent]
    return reduce(add, present) if present else None


def along(tangent: Node, slope: Node) -> Node:
    """`tangent` times a `widened` slope, which may not fit 16 bits where the product does."""
    return cast(multiply(widened(tangent), slope), tangent.dtype)


class Add(Elementwise):
    name, function, kinds, commutative = "add", np.add, "iuf", True

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return add_tangents(*tangents)

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return cotangent, cotangent


class Subtract(Elementwise):
    name, function, kinds = "subtract", np.subtract, "iuf"

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        first, second = tangents
        return self(first, second) if first and second else first or (second and negative(second))

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return cotangent, negative(cotangent)


class Negative(Elementwise):
    name, function, kinds = "negative", np.negative, "iuf"

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and self(tangents[0])

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (self(cotangent),)


class Multiply(Elementwise):
    name, function, kinds, commutative = "multiply", np.multiply, "iuf", True

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, y), (dx, dy) = node.inputs, tangents
        return add_tangents(dx and self(dx, y), dy and self(dy, x))

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        x, y = node.inputs
        if all(linear):
            return Op.transpose(self, node, cotangent, linear)
        return (self(cotangent, y), None) if linear[0] else (None, self(cotangent, x))


class Divide(Elementwise):
    name, function, kinds, cost = "divide", np.divide, "f", 10

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        y, (dx, dy) = node.inputs[1], tangents
        return add_tangents(
            dx and self(dx, y), dy and along(dy, negative(self(widened(node), widened(y))))
        )

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        if linear[1]:
            return Op.transpose(self, node, cotangent, linear)
        return self(cotangent, node.inputs[1]), None


@dataclass(frozen=True)
class Stepped(Elementwise):
    """Constant between its jumps, so its derivative is zero."""

    kinds = "f"

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return None


class Floor(Stepped):
    name, function = "floor", np.floor


class Ceil(Stepped):
    name, function = "ceil", np.ceil


class Trunc(Stepped):
    name, function = "trunc", np.trunc


class Round(Stepped):
    """To the nearest whole number; halves go to the even one."""

    name, function = "round", np.rint


class FloorDivide(Stepped):
    name, function, kinds, cost = "floor_divide", np.floor_divide, "iuf", 40


class Remainder(Elementwise):
    """With the sign of the divisor, as in Python."""

    name, function, kinds, cost = "remainder", np.remainder, "iuf", 40

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        dx, dy = tangents
        return add_tangents(dx, dy and multiply(dy, negative(FloorDivide()(*node.inputs))))


class Abs(Elementwise):
    name, function, kinds = "abs", np.abs, "iuf"

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x,), (dx,) = node.inputs, tangents
        return dx and where(less_equal(full_like(x, 0), x), dx, negative(dx))


class Sqrt(Elementwise):
    name, function, kinds, cost = "sqrt", np.sqrt, "f", 12

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and multiply(tangents[0], divide(full_like(node, 0.5), node))


@dataclass(frozen=True)
class Extreme(Elementwise):
    """The operand that beats the other. NaN beats everything, and a tie gives the second."""

    cost = 3

    def beats(self, x: Node, y: Node) -> Node:
        raise NotImplementedError

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        x, y = inputs  # np.maximum picks between 0.0 and -0.0 differently on each processor
        return np.where(type(self).function(x, y) | (x != x), x, y)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        one, half, zero = (full_like(node, value) for value in (1, 0.5, 0))
        tied = where(equal(*node.inputs), half, one)
        pairs = zip(node.inputs, tangents, strict=True)
        return add_tangents(
            *(t and multiply(t, where(equal(x, node), tied, zero)) for x, t in pairs)
        )

    def decompose(self, node: Node) -> Node | None:
        x, y = node.inputs
        wins = self.beats(x, y)
        return where(Or()(wins, differ(x, x)) if is_float(x.dtype) else wins, x, y)


class Maximum(Extreme):
    name, function = "maximum", np.greater

    def beats(self, x: Node, y: Node) -> Node:
        return less(y, x)


class Minimum(Extreme):
    name, function = "minimum", np.less

    def beats(self, x: Node, y: Node) -> Node:
        return less(x, y)


@dataclass(frozen=True)
class Rectify(Elementwise):
    """Clamp to between zero and `limit`, with a gradient of 0 at both kinks. NaN passes."""

    name, kinds, cost = "rectify", "f", 2
    limit: float | None = None

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        x = np.where(inputs[0] < 0, np.zeros((), node.dtype), inputs[0])
        if self.limit is None:
            return x
        limit = np.asarray(self.limit, node.dtype)
        return np.where(x > limit, limit, x)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        # Asking the result, not the input, lets the backward pass keep one tensor for both.
        inside = less(full_like(node, 0), node)
        if self.limit is not None:
            inside = And()(inside, less(node, full_like(node, self.limit)))
        return tangents[0] and where(inside, tangents[0], full_like(node, 0))

    def decompose(self, node: Node) -> Node | None:
        x, zero = node.inputs[0], full_like(node, 0)
        x = where(less(x, zero), zero, x)
        if self.limit is None:
            return x
        limit = full_like(node, self.limit)
        return where(less(limit, x), limit, x)


add, subtract, multiply, divide, negative = Add(), Subtract(), Multiply(), Divide(), Negative()
