"""A program with loops, branches or sorts in it, as steps over named memory.

Between those lie straight stretches, each an ordinary program. A *pointer* is a buffer that has no
memory of its own: it is a row of a stack, or one of the two places between which a carry moves.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from tensorweld._core.dtypes import int32
from tensorweld._core.index import Dim
from tensorweld._graph.node import Node
from tensorweld._graph.program import Program
from tensorweld._stages.expression import Buffer

_Step = TypeVar("_Step")


@dataclass(frozen=True, eq=False)
class Straight:
    """A loop runs it `trips` times, of which None is many, on the same `steady` inputs."""

    program: Program
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steady: frozenset[Buffer] = frozenset()
    trips: Dim | None = 1


@dataclass(frozen=True, eq=False)
class Pass:
    """A sequential primitive. A sort has no `inputs`, and works in its `output`."""

    node: Node
    inputs: tuple[Buffer, ...]
    output: Buffer


@dataclass(frozen=True, eq=False)
class Point:
    pointer: Buffer
    base: Buffer
    offset: Dim = 0  # in bytes


@dataclass(frozen=True, eq=False)
class Swap:
    first: Buffer
    second: Buffer


@dataclass(frozen=True, eq=False)
class Repeat(Generic[_Step]):
    """So many times, or for as long as a buffer holds true."""

    limit: Dim | Buffer
    body: Sequence[_Step]


@dataclass(frozen=True, eq=False)
class Choose(Generic[_Step]):
    selector: Buffer
    branches: Sequence[Sequence[_Step]]


PACKED = Buffer("packed", int32, (), "external")  # 0 until the packs that outlast a call are made

Flow: TypeAlias = "Straight | Pass | Point | Swap | Repeat[Flow] | Choose[Flow]"


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    """Every step, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from flattened(step.body)
        elif isinstance(step, Choose):
            yield from flattened(x for branch in step.branches for x in branch)
