"""What several families of primitives share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._graph.node import Node, Op, Tangents, Type


@dataclass(frozen=True)
class Linear(Op):
    """Linear in its first input, so it is its own derivative. Further inputs are integers."""

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and self(tangents[0], *node.inputs[1:])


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
