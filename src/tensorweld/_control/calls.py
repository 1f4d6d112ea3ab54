"""The operations that run bodies."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array
from tensorweld._core.index import Dim, known
from tensorweld._graph.body import Apply, Body, Call, set_bits
from tensorweld._graph.node import Sizes, Type

SELECTOR = Type(dtypes.int32, ())


@dataclass(frozen=True)
class Loop(Call):
    """`(*carries, *sequences, *constants)` to the last carries, and a stack of each further output.

    The body takes the carries, a row of each sequence and the constants. It runs `length` times,
    or if that is None, for as long as the first carry is true.
    """

    name = "loop"
    carries: int
    sequences: int
    length: Dim | None
    reverse: bool = False

    @property
    def body(self) -> Body:
        return self.bodies[0]

    def label(self) -> str:
        if self.length is None:
            return f"while<carries={self.carries}>"
        settings = f"length={self.length}, carries={self.carries}, sequences={self.sequences}"
        return f"scan<{settings}{', reverse' * self.reverse}>"

    def _stacked(self, row: Type) -> Type:
        assert self.length is not None
        return Type(row.dtype, (self.length, *row.shape))

    @cached_property
    def operands(self) -> tuple[Type, ...]:
        rows = range(self.carries, self.carries + self.sequences)
        return tuple(self._stacked(x) if n in rows else x for n, x in enumerate(self.body.types))

    @cached_property
    def results(self) -> tuple[Type, ...]:
        rows = self.body.outputs[self.carries :]
        return (*self.body.types[: self.carries], *(self._stacked(x.type) for x in rows))

    @cached_property
    def reads(self) -> list[int]:
        direct, carried = self.body.reads, (1 << self.carries) - 1
        found = []
        for position, mask in enumerate(direct):
            mask |= (position < self.carries) << position | (self.length is None)
            done = 0
            while waiting := mask & carried & ~done:
                done |= waiting
                mask = reduce(or_, (direct[n] for n in set_bits(waiting)), mask)
            found.append(mask)
        return found

    def run(self, inputs: Sequence[Array], sizes: Sizes, apply: Apply) -> list[Array]:
        end = self.carries + self.sequences
        carries, sequences = list(inputs[: self.carries]), inputs[self.carries : end]
        stacks = [np.empty(x.sized(sizes), x.dtype) for x in self.results[self.carries :]]
        if self.length is None:
            steps = itertools.takewhile(lambda _: carries[0], itertools.count())
        else:
            steps = iter(range(known(self.length, sizes))[:: -1 if self.reverse else 1])  # type: ignore[assignment]
        for step in steps:
            outputs = apply(
                self.body, [*carries, *(x[step, ...] for x in sequences), *inputs[end:]]
            )
            carries = outputs[: self.carries]
            for stack, row in zip(stacks, outputs[self.carries :], strict=True):
                stack[step] = row
        return [*carries, *stacks]


@dataclass(frozen=True)
class Branch(Call):
    """`(*arguments, selector)`: what the body at `selector` gives, which must name one."""

    name = "branch"

    @property
    def operands(self) -> tuple[Type, ...]:
        return (*self.bodies[0].types, SELECTOR)

    @cached_property
    def results(self) -> tuple[Type, ...]:
        return tuple(x.type for x in self.bodies[0].outputs)

    @cached_property
    def reads(self) -> list[int]:
        selector = 1 << len(self.bodies[0].types)
        return [reduce(or_, x, selector) for x in zip(*(x.reads for x in self.bodies), strict=True)]

    def run(self, inputs: Sequence[Array], sizes: Sizes, apply: Apply) -> list[Array]:
        return apply(self.bodies[int(inputs[-1])], inputs[:-1])


@dataclass(frozen=True)
class Checkpoint(Call):
    """What its body gives. A gradient keeps none of the body's values, and makes them again.

    The call that `recomputes` them stays apart from its surroundings, which would share them.
    """

    name = "checkpoint"
    recomputes: bool = False

    def label(self) -> str:
        return self.name + "<recomputes>" * self.recomputes

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.bodies[0].types

    @cached_property
    def results(self) -> tuple[Type, ...]:
        return tuple(x.type for x in self.bodies[0].outputs)

    @property
    def reads(self) -> list[int]:
        return self.bodies[0].reads

    def run(self, inputs: Sequence[Array], sizes: Sizes, apply: Apply) -> list[Array]:
        return apply(self.bodies[0], inputs)
