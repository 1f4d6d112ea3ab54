"""Multiply narrow numbers by dot instructions, which take several neighbouring terms at once.

Each operand is first copied into words of 32 bits that hold those terms. What is left is a product
of words with a shorter sum, which is blocked and packed like any other.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import reduce as fold
from typing import NamedTuple

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import DType, int8, int32, uint8, uint32
from tensorweld._core.index import Dim, Var, ceiling_divide, minimum, ravel, variables
from tensorweld._schedule.apply.cpu.blocks import Setting
from tensorweld._schedule.apply.cpu.packing import longest
from tensorweld._schedule.choices import Dots, Dotted
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._schedule.steps import Local
from tensorweld._schedule.target import DOTS
from tensorweld._stages.canonical import form
from tensorweld._stages.expression import (
    Apply,
    Buffer,
    Load,
    Reduce,
    Rewriter,
    Value,
    apply,
    holds,
    lookups,
    number,
    read_by,
    reduce,
    walk,
)
from tensorweld._stages.stage import Stage, Store, stride

_SIGN = 128  # added to an int8, it makes a uint8


@dataclass(frozen=True, eq=False)
class DotsQuestion(StageQuestion[Dots]):
    kind = Dots

    setting: Setting

    @property
    def key(self) -> Hashable:
        return form(self.stage), self.setting.key(self.stage)

    @cached_property
    def options(self) -> list[Dotted]:
        stage = self.stage
        return [
            Dotted(n, position, kind, swapped)
            for n, total in enumerate(() if stage.in_order else stage.reductions)
            if _can_copy(stage, total)
            for position, axis in enumerate(total.axes)
            for kind, dot in DOTS.items()
            for swapped in (False, True)
            if total.dtype == dot.result and axis.high >= dot.terms
            if all(map(_fits, self.operands(total, swapped), (dot.left, dot.right)))
        ]

    @staticmethod
    def operands(total: Reduce, swapped: bool) -> list[Value]:
        return [x.operands[0] for x in total.body.operands][:: -1 if swapped else 1]

    def is_settled(self, value: Value) -> bool:
        """Whether one copy of it could serve every tile."""
        read = read_by(value)
        sizes = (variables(x.extent) for x in value.variables if isinstance(x, Var))
        used = value.variables.union(*sizes)
        return read <= self.setting.settled and not any(isinstance(x, Local) for x in used)

    def allows(self, choice: Dots) -> bool:
        once = len({x.total for x in choice.products}) == len(choice.products)
        return once and set(choice.products) <= set(self.options)


def _can_copy(stage: Stage, total: Reduce) -> bool:
    """Whether it sums products of widened numbers, which are known before its loops begin."""
    body = total.body
    if not (total.combine == "add" and isinstance(body, Apply) and body.name == "multiply"):
        return False
    if not all(isinstance(x, Apply) and x.name == "cast" for x in body.operands):
        return False
    extents = [x.extent for x in (*stage.axes, *total.axes) if x in body.variables]
    if any(lookups(x) or any(isinstance(y, Var) for y in variables(x)) for x in extents):
        return False
    everywhere = all(x.variables.issuperset(total.axes) for x in body.operands)
    return everywhere and stage.written.isdisjoint(read_by(body))


def _fits(value: Value, element: DType) -> bool:
    if dtypes.is_float(value.dtype) or dtypes.is_float(element):
        return value.dtype == element
    return np.can_cast(value.dtype, element) or is_shifted(value, element)


def is_shifted(value: Value, element: DType) -> bool:
    """Whether it is made unsigned first, which is put right afterwards."""
    return (value.dtype, element) == (int8, uint8)


class Worded(NamedTuple):
    stage: Stage
    copies: dict[Buffer, Stage]  # what it now reads; those that are `per_thread` serve one tile


def in_words(stage: Stage, setting: Setting, chooser: Chooser) -> Worded:
    question = DotsQuestion(stage, setting)
    if not question.options:
        return Worded(stage, {})
    copier = _Copier(question)
    products = chooser.ask(question).products
    changes = {stage.reductions[x.total]: copier.dotted(x) for x in products}
    return Worded(stage.rewritten(Rewriter(changes)), copier.copies)


class _Copier:
    def __init__(self, question: DotsQuestion) -> None:
        self.question = question
        self.copies: dict[Buffer, Stage] = {}

    def dotted(self, how: Dotted) -> Value:
        total, dot = self.question.stage.reductions[how.total], DOTS[how.kind]
        axis, (left, right) = total.axes[how.axis], self.question.operands(total, how.swapped)
        word = Var(axis.name + "w", ceiling_divide(axis.extent, dot.terms))
        words = (
            self._kept(_word(x, element, axis, word), _in_memory_order(x, axis, word))
            for x, element in ((left, dot.left), (right, dot.right))
        )
        summed = [word if x is axis else x for x in total.axes]
        result = reduce("add", summed, apply(how.kind, total.dtype, *words))
        if not is_shifted(left, dot.left):
            return result
        column = reduce("add", total.axes, apply("cast", int32, right))
        excess = apply("multiply", int32, column, number(_SIGN, int32))
        axes = [x for x in self.question.stage.axes if x in excess.variables]
        return apply("subtract", int32, result, self._kept(excess, axes))

    def _kept(self, value: Value, axes: list[Var]) -> Load:
        shape = tuple(longest(axis.extent) for axis in axes)
        inner = (x.body for x in walk([value]) if isinstance(x, Reduce))
        shared = all(map(self.question.is_settled, (value, *inner)))
        buffer = Buffer(f"words{len(self.copies)}", value.dtype, shape, "workspace", not shared)
        offset = ravel([axis.index for axis in axes], shape)
        self.copies[buffer] = Stage("pack", tuple(axes), (Store(buffer, offset, value),))
        return Load(buffer, offset)


def _in_memory_order(value: Value, axis: Var, word: Var) -> list[Var]:
    loads = [x for x in walk([value]) if isinstance(x, Load)]

    def distance(along: Var) -> tuple[int, str]:
        return max((abs(stride(x.offset, along) or 0) for x in loads), default=0), along.name

    found = sorted((x for x in value.variables if isinstance(x, Var)), key=distance, reverse=True)
    return [word if x is axis else x for x in found]


def _word(value: Value, element: DType, axis: Var, word: Var) -> Value:
    """Neighbouring terms along `axis`, the first in the low bits. Zeros fill the last word."""
    if is_shifted(value, element):
        value = apply("xor", uint8, apply("bitcast", uint8, value), number(_SIGN, uint8))
    bits = apply("bitcast", dtypes.unsigned_like(element), apply("cast", element, value))
    terms = uint32.itemsize // element.itemsize

    def parts() -> Iterator[Value]:
        for n in range(terms):
            position: Dim = word.index * terms + n
            is_whole = axis.extent % terms == 0 or n == 0
            inside = position if is_whole else minimum(position, axis.extent - 1)
            part = apply("cast", uint32, Rewriter({axis: inside}).value(bits))
            if not is_whole:
                present = holds(axis.extent - 1 - position)
                part = apply("where", uint32, present, part, number(0, uint32))
            yield apply("shift_left", uint32, part, number(8 * element.itemsize * n, uint32))

    return fold(lambda x, y: apply("or", uint32, x, y), parts())
