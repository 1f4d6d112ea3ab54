"""Powers and transcendental functions. Back ends compute them to within a documented error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld._core.dtypes import Array, is_float
from tensorweld._graph.node import Node, Sizes, Tangents
from tensorweld._ops.arithmetic import (
    Sqrt,
    add,
    add_tangents,
    along,
    divide,
    multiply,
    negative,
    subtract,
)
from tensorweld._ops.broadcasting import full_like
from tensorweld._ops.elementwise import And, Elementwise, equal, where, widened


@dataclass(frozen=True)
class Smooth(Elementwise):
    """A function of one float, differentiated through its `slope` at x, where its value is y."""

    kinds, cost = "f", 20

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        raise NotImplementedError

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        x, y = widened(node.inputs[0]), widened(node)
        return tangents[0] and along(tangents[0], self.slope(x, y, full_like(y, 1)))


class Exp(Smooth):
    name, function = "exp", np.exp

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return y


class Expm1(Smooth):
    name, function = "expm1", np.expm1

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return Exp()(x)


class Log(Smooth):
    name, function = "log", np.log

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(one, x)


class Log2(Smooth):
    name, function = "log2", np.log2

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(full_like(x, 1 / math.log(2)), x)


class Log10(Smooth):
    name, function = "log10", np.log10

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(full_like(x, 1 / math.log(10)), x)


class Log1p(Smooth):
    name, function = "log1p", np.log1p

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(one, add(one, x))


class Sigmoid(Smooth):
    """A primitive because the derivative of its formula is NaN where `exp` overflows."""

    name = "sigmoid"

    @staticmethod
    def function(x: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-x)))

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return multiply(y, subtract(one, y))


class Erf(Smooth):
    name, function = "erf", np.vectorize(math.erf, otypes=[float])

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return multiply(full_like(x, 2 / math.sqrt(math.pi)), Exp()(negative(multiply(x, x))))


class Sin(Smooth):
    name, function = "sin", np.sin

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return Cos()(x)


class Cos(Smooth):
    name, function = "cos", np.cos

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return negative(Sin()(x))


class Tan(Smooth):
    name, function = "tan", np.tan

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return add(one, multiply(y, y))


class Asin(Smooth):
    name, function = "asin", np.arcsin

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(one, Sqrt()(_one_minus_square(x, one)))


class Acos(Smooth):
    name, function = "acos", np.arccos

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return negative(Asin().slope(x, y, one))


class Atan(Smooth):
    name, function = "atan", np.arctan

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(one, add(one, multiply(x, x)))


class Sinh(Smooth):
    name, function = "sinh", np.sinh

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return Cosh()(x)


class Cosh(Smooth):
    name, function = "cosh", np.cosh

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return Sinh()(x)


class Tanh(Smooth):
    name, function = "tanh", np.tanh

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return _one_minus_square(y, one)


class Asinh(Smooth):
    name, function = "asinh", np.arcsinh

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(one, Hypot()(x, one))


class Acosh(Smooth):
    name, function = "acosh", np.arccosh

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(one, multiply(Sqrt()(subtract(x, one)), Sqrt()(add(x, one))))


class Atanh(Smooth):
    name, function = "atanh", np.arctanh

    def slope(self, x: Node, y: Node, one: Node) -> Node:
        return divide(one, _one_minus_square(x, one))


class Hypot(Elementwise):
    name, function, kinds, cost = "hypot", np.hypot, "f", 40

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        pairs = zip(node.inputs, tangents, strict=True)
        return add_tangents(*(t and multiply(t, divide(x, _or_one(node))) for x, t in pairs))


class Atan2(Elementwise):
    name, function, kinds, cost = "atan2", np.arctan2, "f", 40

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        y, x = map(widened, node.inputs)
        length = _or_one(Hypot()(x, y))  # divided by twice, since its square may not fit
        slopes = (divide(divide(side, length), length) for side in (x, negative(y)))
        pairs = zip(tangents, slopes, strict=True)
        return add_tangents(*(t and along(t, slope) for t, slope in pairs))


class Power(Elementwise):
    """Where NumPy refuses a negative power of an integer, this cuts it towards zero."""

    name, function, kinds, cost = "power", np.power, "iuf", 40

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        if is_float(node.dtype):
            # Copies, since NumPy takes sqrt for a broadcast 0.5, which differs at -0.0 and -inf.
            whole = [np.array(x, order="C").ravel() for x in inputs]
            return super().evaluate(node, whole, sizes).reshape(inputs[0].shape)
        x, y = inputs
        vanishes = (y < 0) & (x != 1) & (x != -1)
        return np.where(vanishes, 0, np.power(x, np.where(y < 0, y & 1, y))).astype(node.dtype)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, y), (dx, dy) = map(widened, node.inputs), tangents
        zero, one = full_like(x, 0), full_like(x, 1)
        # x**0 is flat even at 0, and 0**y is flat in y; the formulas alone give NaN there.
        lowered = where(And()(equal(x, zero), equal(y, zero)), one, subtract(y, one))
        logarithm = Log()(where(equal(x, zero), one, x))
        return add_tangents(
            dx and along(dx, multiply(y, self(x, lowered))),
            dy and along(dy, multiply(logarithm, widened(node))),
        )


def _or_one(length: Node) -> Node:
    """A divisor that makes the gradient 0 at the origin."""
    return where(equal(length, full_like(length, 0)), full_like(length, 1), length)


def _one_minus_square(x: Node, one: Node) -> Node:
    return multiply(subtract(one, x), add(one, x))  # keeps its digits near ±1
