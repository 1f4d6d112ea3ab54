"""Sorting and searching along the last axis. Zeros are equal, and NaN is the largest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._core.index import Dim, bounds, known
from tensorweld._graph.node import Node, Op, Requirement, Sizes, Tangents, Type
from tensorweld._ops.base import Sequential, check_axes, check_same_dtype
from tensorweld._ops.broadcasting import all_mapped
from tensorweld._ops.indexing import Gather
from tensorweld._ops.views import move_axis

_LONGEST = 2**31 - 1  # a position shares 64 bits with its key


def _comparable(x: Array) -> Array:
    return x.astype(np.float32) if dtypes.is_half(x.dtype) else x


def _order(x: Array, descending: bool) -> Array:
    if not descending:
        return np.argsort(_comparable(x), kind="stable")
    backwards = _order(np.flip(x, -1), False)
    return np.asarray(x.shape[-1] - 1 - np.flip(backwards, -1))


@dataclass(frozen=True)
class Ordering(Op):
    """Equal elements keep their order."""

    descending: bool

    def infer(self, *inputs: Type) -> Type:
        check_axes(self.name, [inputs[0].rank - 1], inputs[0])
        for margin, message, error in self.requirements(*inputs):
            if bounds(margin)[1] < 0:
                raise error(message)
        return inputs[0]

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        (x,) = inputs
        return [Requirement(_LONGEST - x.shape[-1], f"{x} has over {_LONGEST:,} elements to sort")]

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return self(inputs[0])


@dataclass(frozen=True)
class Order(Ordering):
    """The positions of the `count` elements that come first."""

    name = "order"
    count: Dim

    def infer(self, *inputs: Type) -> Type:
        return Type(dtypes.int32, (*super().infer(*inputs).shape[:-1], self.count))

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        size = inputs[0].shape[-1]
        message = f"cannot take the top {self.count} of {size} elements"
        own = [Requirement(margin, message) for margin in (self.count, size - self.count)]
        return [*super().requirements(*inputs), *own]

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return _order(inputs[0], self.descending)[..., : known(self.count, sizes)].astype(
            node.dtype
        )


class Sort(Ordering):
    name = "sort"

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.take_along_axis(inputs[0], _order(inputs[0], self.descending), -1)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        order = Order(self.descending, node.shape[-1])(node.inputs[0])
        return tangents[0] and Gather(node.rank - 1)(tangents[0], order)


@dataclass(frozen=True)
class SortKeys(Sequential):
    """What a CPU makes of the others: signed integers, or floats without NaN, ascending.

    Only the first `count` of each line are defined, and zeros of either sign may change places.
    """

    name = "sort_keys"
    count: Dim

    def infer(self, *inputs: Type) -> Type:
        (x,) = inputs
        if x.dtype.itemsize < 4 or dtypes.kind(x.dtype) not in "if":
            raise DTypeError(f"{self.name} takes signed numbers of 32 bits or more, not {x}")
        return x

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.sort(inputs[0])

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return self(inputs[0])


@dataclass(frozen=True)
class Search(Op):
    """`(lines, queries)`: how many elements of a sorted line are below each of its queries.

    If `right`, equal ones count too. The lines' other axes are the first of the queries.
    """

    name = "search"
    right: bool

    def infer(self, *inputs: Type) -> Type:
        lines, queries = inputs
        check_same_dtype(self.name, inputs)
        if not lines.rank or lines.shape[:-1] != queries.shape[: lines.rank - 1]:
            raise ShapeError(f"{self.name}: {lines} has no line for each of {queries}")
        return Type(dtypes.int64, queries.shape)

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        lines, queries = map(_comparable, inputs)
        result = np.empty(queries.shape, node.dtype)
        for line in np.ndindex(lines.shape[:-1]):
            side = "right" if self.right else "left"
            result[line] = np.searchsorted(lines[line], queries[line], side)  # type: ignore[call-overload]
        return result

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        if mapped[0]:
            return self(*all_mapped(inputs, mapped))
        shared = inputs[0].rank - 1
        return move_axis(self(inputs[0], move_axis(inputs[1], 0, shared)), shared, 0)
