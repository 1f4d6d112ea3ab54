"""Products and extremes over axes, and the contraction of two tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._core.index import Dim, product
from tensorweld._graph.node import Node, Op, Requirement, Sizes, Tangents, Type
from tensorweld._ops.arithmetic import add, add_tangents, divide, multiply
from tensorweld._ops.base import Reduction, check_same_dtype, exact_dtype
from tensorweld._ops.broadcasting import Sum, broadcast, full_like
from tensorweld._ops.elementwise import cast, equal, where, widened
from tensorweld._ops.pieces import Concat, Slice
from tensorweld._ops.views import reshape, transpose


class Prod(Reduction):
    name, combine, function = "prod", "multiply", np.multiply

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x,), (dx,) = node.inputs, tangents
        count = product(x.shape[axis] for axis in self.axes)
        if dx is None or count == 0:
            return None
        if not isinstance(count, int):
            return Sum(self.axes)(multiply(dx, self._others(x)))
        # Multiply halves together, with the product rule. Dividing would fail at a zero.
        order = [*self.axes, *(axis for axis in range(x.rank) if axis not in self.axes)]
        x, dx = (reshape(transpose(v, order), (count, *node.shape)) for v in (x, dx))
        while count > 1:
            half, odd = divmod(count, 2)
            low, high, last = Slice(0, 0, half), Slice(0, half, half), Slice(0, 2 * half, odd)
            paired = add(multiply(low(dx), high(x)), multiply(high(dx), low(x)))
            x, dx = Concat(0)(multiply(low(x), high(x)), last(x)), Concat(0)(paired, last(dx))
            count = half + odd
        return reshape(dx, node.shape)

    def _others(self, x: Node) -> Node:
        """The product of all the other elements, along an axis too unknown to halve."""
        zero = full_like(x, 0)
        is_zero = cast(equal(x, zero), x.dtype)
        safe = add(x, is_zero)
        zeros = broadcast(Sum(self.axes)(is_zero), x.shape, self.axes)
        rest = divide(broadcast(self(safe), x.shape, self.axes), safe)
        return where(equal(zeros, is_zero), rest, zero)


@dataclass(frozen=True)
class Extremum(Reduction):
    """NaN wins. Tied elements share the gradient equally."""

    def infer(self, *inputs: Type) -> Type:
        result = super().infer(*inputs)
        for requirement in self.requirements(*inputs):
            if requirement.margin == -1:
                raise ShapeError(requirement.message)
        return result

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        message = f"{self.name}: {inputs[0]} has no elements to choose from along {self.axes}"
        return [Requirement(inputs[0].shape[axis] - 1, message) for axis in self.axes]

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x,), (dx,) = node.inputs, tangents
        if dx is None:
            return None
        dx, total = widened(dx), Sum(self.axes)  # 16 bits cannot count the ties
        chosen = cast(equal(x, broadcast(node, x.shape, self.axes)), dx.dtype)
        return cast(divide(total(multiply(dx, chosen)), total(chosen)), x.dtype)


class Max(Extremum):
    name, combine, function = "max", "maximum", np.maximum


class Min(Extremum):
    name, combine, function = "min", "minimum", np.minimum


@dataclass(frozen=True)
class Contract(Op):
    """An einsum of two operands, with numbers for letters.

    A label stands at most once in each of `left`, `right` and `out`, and in at least two of
    them. That keeps the transpose of a contraction a contraction.
    """

    name = "contract"
    left: tuple[int, ...]
    right: tuple[int, ...]
    out: tuple[int, ...]

    @property
    def summed(self) -> tuple[int, ...]:
        return tuple(label for label in self.left if label not in self.out)

    def label(self) -> str:
        parts = ("".join(chr(97 + n) for n in part) for part in (self.left, self.right, self.out))
        return "contract<{},{}->{}>".format(*parts)

    def extents(self, x: Type, y: Type) -> dict[int, Dim]:
        return dict(zip(self.left + self.right, x.shape + y.shape, strict=True))

    def infer(self, *inputs: Type) -> Type:
        x, y = inputs
        check_same_dtype(self.name, inputs)
        if x.dtype == dtypes.bool_:
            raise DTypeError(f"{self.name} takes numbers, not {x}; convert with astype")
        parts = (self.left, self.right, self.out)
        labels = self.left + self.right + self.out
        if any(len(set(p)) < len(p) for p in parts) or any(labels.count(n) < 2 for n in labels):
            raise ShapeError(f"{self.label()} repeats a label or uses one only once")
        if (x.rank, y.rank) != (len(self.left), len(self.right)):
            raise ShapeError(f"{self.label()} does not have the ranks of {x} and {y}")
        extents = self.extents(x, y)
        if tuple(extents[label] for label in self.left) != x.shape:
            raise ShapeError(f"{self.label()}: the shared axes of {x} and {y} differ in size")
        return Type(x.dtype, tuple(extents[label] for label in self.out))

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        # Through matmul, since einsum takes short cuts that lose a NaN.
        shared = [n for n in self.out if n in self.left and n in self.right]
        rows = [n for n in self.left if n not in self.right]
        columns = [n for n in self.right if n not in self.left]
        extents = self.extents(*(Type(x.dtype, x.shape) for x in inputs))

        def stacked(x: Array, labels: tuple[int, ...], *groups: Sequence[int]) -> Array:
            x = x.transpose([labels.index(n) for group in groups for n in group])
            shape = [int(product(extents[n] for n in group)) for group in groups]
            return x.astype(exact_dtype(node.dtype)).reshape(shape)

        x = stacked(inputs[0], self.left, shared, rows, self.summed)
        y = stacked(inputs[1], self.right, shared, self.summed, columns)
        order = shared + rows + columns
        result = (x * y if x.shape[2] == 1 else x @ y).reshape([int(extents[n]) for n in order])
        return np.asarray(result.transpose([order.index(n) for n in self.out]), node.dtype)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        (x, y), (dx, dy) = node.inputs, tangents
        return add_tangents(dx and self(dx, y), dy and self(x, dy))

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        x, y = node.inputs
        if all(linear):
            return super().transpose(node, cotangent, linear)
        if linear[0]:
            return contract(cotangent, self.out, y, self.right, self.left), None
        return None, contract(x, self.left, cotangent, self.out, self.right)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        left, right = ((-1,) * has_axis for has_axis in mapped)
        return contract(inputs[0], left + self.left, inputs[1], right + self.right, (-1, *self.out))


def contract(
    x: Node, left: Sequence[int], y: Node, right: Sequence[int], out: Sequence[int]
) -> Node:
    """A `Contract` with its labels renumbered, so that equal products are one node."""
    numbers = {label: n for n, label in enumerate(dict.fromkeys([*left, *right, *out]))}
    return Contract(*(tuple(numbers[label] for label in part) for part in (left, right, out)))(x, y)
