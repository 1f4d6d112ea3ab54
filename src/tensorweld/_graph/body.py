"""Graphs inside graphs: what loops, branches and checkpoints have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, TypeAlias

from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array, bool_
from tensorweld._core.errors import GraphError
from tensorweld._graph.node import Node, Op, Sizes, Type
from tensorweld._graph.walk import ordered, replace


@dataclass(frozen=True)
class Argument(Op):
    """Known by its position alone, so that bodies which do the same are made of the same nodes."""

    name = "argument"
    position: int
    type: Type

    def label(self) -> str:
        return f"argument {self.position}"

    def infer(self, *inputs: Type) -> Type:
        return self.type


@dataclass(frozen=True)
class Body:
    """`outputs` as a function of arguments of these `types`. It reads nothing else."""

    types: tuple[Type, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def arguments(self) -> list[Node]:
        return [Argument(position, x)() for position, x in enumerate(self.types)]

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.outputs)

    @cached_property
    def reads(self) -> list[int]:
        """For each output, a bit for each argument that it depends on."""
        return dependence(self.outputs, self.arguments)

    def applied(self, operands: Sequence[Node]) -> list[Node]:
        return replace(self.outputs, dict(zip(self.arguments, operands, strict=True)))


Apply: TypeAlias = Callable[[Body, Sequence[Array]], list[Array]]


@dataclass(frozen=True)
class Call(Op):
    """Runs bodies. Its node stands for several values, each of which a `Result` picks out."""

    bodies: tuple[Body, ...]

    @property
    def operands(self) -> tuple[Type, ...]:
        raise NotImplementedError

    @property
    def results(self) -> tuple[Type, ...]:
        raise NotImplementedError

    @property
    def reads(self) -> list[int]:
        """For each result, a bit for each input that it depends on."""
        raise NotImplementedError

    def run(self, inputs: Sequence[Array], sizes: Sizes, apply: Apply) -> list[Array]:
        """What it means, in NumPy."""
        raise NotImplementedError

    def label(self) -> str:
        return self.name

    def infer(self, *inputs: Type) -> Type:
        if inputs != self.operands:
            raise GraphError(f"{self.name} takes {list(self.operands)}, not {list(inputs)}")
        return Type(bool_, ())

    def place(self, *devices: str | None) -> str | None:
        return super().place(*devices, *(x.device for body in self.bodies for x in body.outputs))


@dataclass(frozen=True)
class Result(Op):
    name = "result"
    position: int
    type: Type

    def label(self) -> str:
        return f"result {self.position}"

    def infer(self, *inputs: Type) -> Type:
        return self.type

    def evaluate(self, node: Node, inputs: Sequence[Any], sizes: Sizes) -> Array:
        return inputs[0][self.position]  # type: ignore[no-any-return]


def results_of(op: Call, inputs: Sequence[Node]) -> list[Node]:
    call = op(*inputs)
    return [Result(position, x)(call) for position, x in enumerate(op.results)]


def bodies_of(node: Node) -> tuple[Body, ...]:
    return node.op.bodies if isinstance(node.op, Call) else ()


def type_text(node: Node) -> str:
    op = node.op
    return f"({', '.join(map(str, op.results))})" if isinstance(op, Call) else str(node.type)


def with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    """The `nodes`, each after all the nodes of its bodies, however deep."""
    for node in nodes:
        for body in bodies_of(node):
            yield from with_inner(body.nodes)
        yield node


def set_bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def dependence(roots: Sequence[Node], sources: Sequence[Node]) -> list[int]:
    """For each root, a bit for each of the `sources` that it is computed from."""
    given = {x: 1 << position for position, x in enumerate(sources)}
    masks = dict(given)
    for node in ordered(roots, stop=given):
        if node not in given:
            masks[node] = reduce(or_, (masks[x] for x in inputs_read(node)), 0)
    return [masks[root] for root in roots]


def inputs_read(node: Node) -> Sequence[Node]:
    """A result reads only some of the inputs of its call."""
    if not isinstance(node.op, Result):
        return node.inputs
    (call,) = node.inputs
    assert isinstance(call.op, Call)
    return [call.inputs[n] for n in set_bits(call.op.reads[node.op.position])]


def rebuild_inside(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """Like `rebuild`, and in every body too. `change` must keep types."""
    return each_body(roots, lambda outputs: rebuild_inside(outputs, change), change)


def each_body(
    roots: Sequence[Node],
    change: Callable[[Sequence[Node]], Sequence[Node]],
    then: Callable[[Node], Node] = lambda node: node,
) -> list[Node]:
    """Give the outputs of each outermost body to `change`, and every node to `then`."""
    new: dict[Node, Node] = {}
    changed: dict[Body, Body] = {}
    for node in ordered(roots):
        inputs = [new[x] for x in node.inputs]
        for body in (x for x in bodies_of(node) if x not in changed):
            changed[body] = Body(body.types, tuple(change(body.outputs)))
        bodies = tuple(map(changed.__getitem__, bodies_of(node)))
        if bodies == bodies_of(node):
            new[node] = then(node.with_inputs(inputs))
        else:
            new[node] = then(dataclasses.replace(node.op, bodies=bodies)(*inputs))  # type: ignore[call-arg]
    return [new[root] for root in roots]
