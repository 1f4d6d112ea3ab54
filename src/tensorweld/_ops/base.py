"""What several families of primitives share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._graph.node import Node, Op, Sizes, Tangents, Type


@dataclass(frozen=True)
class Linear(Op):
    """Linear in its first input, so it is its own derivative. Further inputs are integers."""

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and self(tangents[0], *node.inputs[1:])


@dataclass(frozen=True)
class Reduction(Op):
    """Combine the elements along `axes`, which leave the shape. Their order is not defined."""

    combine: ClassVar[str]
    function: ClassVar[np.ufunc]
    axes: tuple[int, ...]

    def infer(self, *inputs: Type) -> Type:
        (x,) = inputs
        check_axes(self.name, self.axes, x)
        return Type(x.dtype, tuple(n for axis, n in enumerate(x.shape) if axis not in self.axes))

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        result = self.function.reduce(inputs[0], self.axes, exact_dtype(node.dtype))
        return np.asarray(result).astype(node.dtype)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return replace(self, axes=shifted(self.axes))(inputs[0])


def exact_dtype(dtype: DType) -> DType:
    """What the reference accumulates in: an oracle should err less than what it checks."""
    return dtypes.float64 if dtypes.is_float(dtype) else dtype


def check_axes(name: str, axes: Sequence[int], x: Type) -> None:
    if stray := [axis for axis in axes if not 0 <= axis < x.rank]:
        raise ShapeError(f"{name}: {x} has no axis {stray[0]}; choose from {list(range(x.rank))}")
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name}: axes {tuple(axes)} name one axis twice")


def check_same_dtype(name: str, inputs: Sequence[Type]) -> None:
    if any(x.dtype != inputs[0].dtype for x in inputs):
        raise DTypeError(f"{name}: the operands must have one dtype, but are {list(inputs)}")


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes, once a mapped axis stands in front."""
    return tuple(axis + 1 for axis in axes)


@dataclass(frozen=True)
class Sequential(Op):
    """Goes through each line of its operands in an order of its own, and so is never fused."""
