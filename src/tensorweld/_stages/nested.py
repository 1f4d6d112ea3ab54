"""A program that is more than one straight stretch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorweld._core.caching import cached_property
from tensorweld._graph.body import with_inner
from tensorweld._graph.node import Node
from tensorweld._graph.program import Program
from tensorweld._graph.walk import ordered
from tensorweld._stages.blocks import Setting, block
from tensorweld._stages.expression import Buffer
from tensorweld._stages.flow import Flow, Straight, flattened
from tensorweld._stages.normalise import NormalProgram, normalise
from tensorweld._stages.stretches import is_barrier


class Outline(NamedTuple):
    steps: Sequence[Flow]
    inputs: list[Buffer]
    outputs: list[Buffer]  # a donated output has its input's

    @property
    def straights(self) -> list[Straight]:
        return [step for step in flattened(self.steps) if isinstance(step, Straight)]


def is_nested(program: Program) -> bool:
    return any(map(is_barrier, program.nodes))


def outline(program: Program) -> Outline:
    inputs = [Buffer(f"in{n}", x.dtype, x.shape, "external") for n, x in enumerate(program.inputs)]
    outputs = [
        Buffer(f"out{n}", x.dtype, x.shape, "external") for n, x in enumerate(program.outputs)
    ]
    for output, given in program.donations:
        outputs[output] = inputs[given]
    setting = Setting(precious=set(inputs), expendable=program.expendable)
    steps = block(program.outputs, dict(zip(program.inputs, inputs, strict=True)), outputs, setting)
    return Outline(steps, inputs, outputs)


@dataclass(frozen=True)
class NestedProgram(NormalProgram):
    """Its `outputs` are as they were given, and its `checks` are those of all its `parts`."""

    outline: Outline = field(kw_only=True)
    parts: Mapping[Straight, NormalProgram] = field(kw_only=True)

    @property
    def roots(self) -> list[Node]:
        return list(self.outputs)

    @cached_property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(with_inner(ordered(self.outputs))))

    @cached_property
    def tables(self) -> list[Node]:
        return list(dict.fromkeys(x for part in self.parts.values() for x in part.tables))


def prepared(program: Program) -> NormalProgram:
    """`normalise`, for any program."""
    if not is_nested(program):
        return normalise(program)
    whole = outline(program)
    parts = {step: normalise(step.program) for step in whole.straights}
    checks = tuple(check for part in parts.values() for check in part.checks)
    settings = program.inputs, program.outputs, program.donations, checks
    return NestedProgram(
        *settings, expendable=program.expendable, steady=program.steady, outline=whole, parts=parts
    )
