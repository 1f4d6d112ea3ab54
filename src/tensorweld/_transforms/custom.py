"""The operations that carry a user's own derivative through a graph.

They stand here and not among the primitives because their rules are whole graphs, which only the
transforms can batch. No back end sees them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld._core.dtypes import Array
from tensorweld._graph.body import rebuild_inside, with_inner
from tensorweld._graph.node import Node, Op, Sizes, Type
from tensorweld._graph.walk import ordered
from tensorweld._ops import all_mapped, parameter
from tensorweld._transforms.batch import batch

# From the primal values and the (co)tangents that are given, to those that follow from them.
Rule: TypeAlias = Callable[[Sequence[Node], Sequence[Node | None]], Sequence[Node | None]]


@dataclass(frozen=True)
class Custom(Op):
    """`(result, *operands)`: passes on result number `position` of the function `title`.

    `rule` gives the tangents of all that function's results from those of the operands. The
    result itself must have no tangent: it is computed from operands whose gradient is stopped.
    """

    name = "custom"
    title: str
    position: int
    rule: Rule

    def label(self) -> str:
        return f"custom {self.title!r}"

    def infer(self, *inputs: Type) -> Type:
        return inputs[0]

    def place(self, *devices: str | None) -> str | None:
        return devices[0]

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return inputs[0]

    def decompose(self, node: Node) -> Node | None:
        return node.inputs[0]

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        rule = _Mapped(self.rule, tuple(mapped[1:]), backwards=False)
        return Custom(self.title, self.position, rule)(all_mapped(inputs, mapped)[0], *inputs[1:])


@dataclass(frozen=True)
class Pullback(Op):
    """`(*residuals, *tangents)`: one result of a linear map of which only the transpose is known.

    `rule` gives the cotangent of each tangent from the `kept` residuals and the cotangents of all
    the results, whose types are `results`. Differentiation removes every such node that it makes.
    """

    name = "pullback"
    title: str
    position: int
    rule: Rule
    kept: int
    results: tuple[Type, ...]

    def label(self) -> str:
        return f"pullback {self.title!r}"

    def infer(self, *inputs: Type) -> Type:
        return self.results[self.position]

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        size, kept = inputs[list(mapped).index(True)].shape[0], self.kept
        rule = _Mapped(self.rule, tuple(mapped[:kept]), backwards=True)
        results = tuple(Type(x.dtype, (size, *x.shape)) for x in self.results)
        tangents = all_mapped(inputs, mapped)[kept:]
        return Pullback(self.title, self.position, rule, kept, results)(*inputs[:kept], *tangents)


@dataclass(frozen=True)
class _Mapped:
    """A rule over a leading axis, which all its results and the `mapped` primal values have.

    A tangent has the axis if its primal value does. Cotangents always have it.
    """

    rule: Rule
    mapped: tuple[bool, ...]
    backwards: bool

    def __call__(self, primals: Sequence[Node], given: Sequence[Node | None]) -> list[Node | None]:
        stacks: dict[Node, Node] = {}

        def single(x: Node, has_axis: bool) -> Node:
            if not has_axis:
                return x
            example = parameter("an example under vmap", Type(x.dtype, x.shape[1:]), x.device)
            stacks[example] = x
            return example

        flags = [True] * len(given) if self.backwards else self.mapped
        results = self.rule(
            [single(x, flag) for x, flag in zip(primals, self.mapped, strict=True)],
            [x and single(x, flag) for x, flag in zip(given, flags, strict=True)],
        )
        size = next(iter(stacks.values())).shape[0]
        batched = iter(batch([x for x in results if x], stacks, size))
        return [x and next(batched) for x in results]


def without_markers(roots: Sequence[Node]) -> list[Node]:
    """The same values, once no more derivatives will be taken."""
    if not any(isinstance(node.op, Custom) for node in with_inner(ordered(roots))):
        return list(roots)
    return rebuild_inside(roots, lambda x: x.inputs[0] if isinstance(x.op, Custom) else x)
