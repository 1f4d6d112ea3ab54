"""Patterns over the graph. A match is the set of nodes that the pattern's names stand for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Node, Op
from tensorweld._ops import Constant, ToDevice, View

Captures: TypeAlias = dict[str, Node]
Uses: TypeAlias = Callable[[Node], int]
Kinds: TypeAlias = type[Op] | tuple[type[Op], ...]

_DEEPEST_CONSTANT = 6  # folding leaves at most two wrappers; the bound keeps matching O(1)


def uniform(x: Node) -> Array | None:
    """The one constant that fills `x`, seen through views and device moves."""
    for _ in range(_DEEPEST_CONSTANT):
        if isinstance(x.op, Constant):
            return x.op.array.reshape(()) if len(x.op.bits) == x.dtype.itemsize else None
        if not isinstance(x.op, (View, ToDevice)):
            break
        x = x.inputs[0]
    return None


def is_filled_with(x: Node, number: float) -> bool:
    """A float zero matches only with its sign, and NaN matches NaN."""
    found = uniform(x)
    if found is None:
        return False
    item = found.item()
    if isinstance(item, float) and item == number == 0:
        return math.copysign(1, item) == math.copysign(1, number)
    return bool(item == number or (item != item and number != number))


class Pattern:
    def matches(self, node: Node, captures: Captures, uses: Uses) -> Iterator[Captures]:
        """Each way in which `node` fits, as an extension of `captures`."""
        raise NotImplementedError

    def kinds(self) -> Kinds:
        """The operations that can stand at the top of a match."""
        return Op


@dataclass(frozen=True)
class _Capture(Pattern):
    name: str
    inner: Pattern | None

    def matches(self, node: Node, captures: Captures, uses: Uses) -> Iterator[Captures]:
        if captures.get(self.name, node) is node:
            captures = {**captures, self.name: node}
            yield from self.inner.matches(node, captures, uses) if self.inner else [captures]

    def kinds(self) -> Kinds:
        return self.inner.kinds() if self.inner else Op


@dataclass(frozen=True)
class _Operation(Pattern):
    op: Kinds
    operands: tuple[Pattern, ...]

    def matches(self, node: Node, captures: Captures, uses: Uses) -> Iterator[Captures]:
        if not isinstance(node.op, self.op):
            return
        if not self.operands:
            yield captures
        elif len(self.operands) == len(node.inputs):
            yield from _match_all(self.operands, node.inputs, captures, uses)
            if node.op.commutative and node.inputs[0] is not node.inputs[1]:
                yield from _match_all(self.operands, node.inputs[::-1], captures, uses)

    def kinds(self) -> Kinds:
        return self.op


@dataclass(frozen=True)
class _Guarded(Pattern):
    inner: Pattern | None
    test: Callable[[Node, Uses], bool]

    def matches(self, node: Node, captures: Captures, uses: Uses) -> Iterator[Captures]:
        for found in self.inner.matches(node, captures, uses) if self.inner else [captures]:
            if self.test(node, uses):
                yield found

    def kinds(self) -> Kinds:
        return self.inner.kinds() if self.inner else Op


@dataclass(frozen=True)
class _Either(Pattern):
    choices: tuple[Pattern, ...]

    def matches(self, node: Node, captures: Captures, uses: Uses) -> Iterator[Captures]:
        for choice in self.choices:
            yield from choice.matches(node, captures, uses)

    def kinds(self) -> Kinds:
        each = [choice.kinds() for choice in self.choices]
        return tuple(op for kinds in each for op in (kinds if type(kinds) is tuple else [kinds]))  # type: ignore[misc]


def _match_all(
    patterns: Sequence[Pattern], nodes: Sequence[Node], captures: Captures, uses: Uses
) -> Iterator[Captures]:
    for found in patterns[0].matches(nodes[0], captures, uses):
        if len(patterns) == 1:
            yield found
        else:
            yield from _match_all(patterns[1:], nodes[1:], found, uses)


def _pattern(spec: Pattern | str) -> Pattern:
    return _Capture(spec, None) if isinstance(spec, str) else spec


def of(op: Kinds, *operands: Pattern | str) -> Pattern:
    """An operation on these operands, in either order if it commutes; with none given, on any.

    A string captures its operand under that name. A name used twice must be one node.
    """
    return _Operation(op, tuple(map(_pattern, operands)))


def named(name: str, inner: Pattern) -> Pattern:
    return _Capture(name, inner)


def value(number: float) -> Pattern:
    return _Guarded(None, lambda node, _: is_filled_with(node, number))


def such_that(inner: Pattern | str, predicate: Callable[[Node], bool]) -> Pattern:
    return _Guarded(_pattern(inner), lambda node, _: predicate(node))


def used_once(inner: Pattern | str) -> Pattern:
    """Nothing else reads the node, and it is no output, so replacing its reader removes it."""
    return _Guarded(_pattern(inner), lambda node, uses: uses(node) == 1)


def either(*choices: Pattern) -> Pattern:
    return _Either(choices)
