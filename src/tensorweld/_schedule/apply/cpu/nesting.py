"""Schedule each straight stretch of a program, and set the steps into its loops and branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tensorweld._schedule.apply.cpu.repetition import Repetition
from tensorweld._schedule.apply.cpu.routines import routine_regions
from tensorweld._schedule.apply.cpu.scheduler import schedule
from tensorweld._schedule.chooser import Chooser
from tensorweld._schedule.steps import Step, Verify, kernels_of
from tensorweld._stages.expression import Buffer
from tensorweld._stages.flow import PACKED, Choose, Flow, Pass, Repeat, Straight
from tensorweld._stages.nested import NestedProgram
from tensorweld._stages.normalise import Check, NormalProgram
from tensorweld._stages.pipeline import build_stages


@dataclass
class Scheduled:
    """What a stretch takes for its inputs and outputs lies in the `homes` of those buffers."""

    steps: list[Step]
    arrays: list[Buffer]  # the inputs, the constant tables, the `kept`, and the undonated outputs
    inputs: list[Buffer]
    checks: list[tuple[Check, Buffer]] = field(default_factory=list)
    homes: dict[Buffer, Buffer] = field(default_factory=dict)
    kept: list[Buffer] = field(default_factory=list)  # from call to call; the first is a flag


def schedule_program(program: NormalProgram, threads: int, chooser: Chooser) -> Scheduled:
    first_call: list[Step] = []
    if isinstance(program, NestedProgram):
        whole = _Nesting(program, threads, chooser, first_call).whole
    else:
        lowered = build_stages(program)
        steady = _steady(program, lowered.inputs)
        calls = Repetition(None, steady, first_call, of_calls=True) if steady else None
        steps = schedule(lowered.stages, [x for _, x in lowered.checks], threads, chooser, calls)
        arrays = list(dict.fromkeys([*lowered.inputs, *lowered.outputs]))
        whole = Scheduled(steps, arrays, lowered.inputs, lowered.checks)
    if first_call:
        _keep(whole, first_call, len(program.inputs) + len(program.tables))
    return whole


def _steady(program: NormalProgram, inputs: Sequence[Buffer]) -> frozenset[Buffer]:
    return frozenset(inputs[len(program.inputs) - program.steady : len(program.inputs)])


def _keep(whole: Scheduled, first_call: list[Step], place: int) -> None:
    """Those steps run until the caller sets the flag, and write into arrays of the caller's."""
    written = dict.fromkeys(x for kernel in kernels_of(first_call) for x in kernel.stage.written)
    homes = {x: Buffer(x.name, x.dtype, x.shape, "external") for x in written}
    whole.homes |= homes
    whole.kept = [PACKED, *homes.values()]
    whole.arrays[place:place] = whole.kept
    whole.steps.insert(0, Choose(whole.kept[0], [first_call, []]))


class _Nesting:
    def __init__(
        self, program: NestedProgram, threads: int, chooser: Chooser, first_call: list[Step]
    ) -> None:
        self.parts, self.threads, self.chooser = program.parts, threads, chooser
        self.tables = {x: Buffer("table", x.dtype, x.shape, "external") for x in program.tables}
        steps, inputs, outputs = program.outline
        arrays = list(dict.fromkeys([*inputs, *self.tables.values(), *outputs]))
        self.whole = Scheduled([], arrays, inputs)
        self.first_call, self.steady = first_call, _steady(program, inputs)
        self.whole.steps = list(self._steps(steps, []))

    def _steps(self, flow: Sequence[Flow], beforehand: list[Step]) -> Iterator[Step]:
        """What need be done only once for the loop around them is added to `beforehand`."""
        for step in flow:
            if isinstance(step, Straight):
                yield from self._straight(step, beforehand)
            elif isinstance(step, Pass):
                yield from routine_regions(step, self.chooser)
            elif isinstance(step, Repeat):
                once: list[Step] = []
                body = list(self._steps(step.body, once))
                yield from (*once, Repeat(step.limit, body))
            elif isinstance(step, Choose):
                yield Choose(step.selector, [list(self._steps(x, [])) for x in step.branches])
            else:
                yield step

    def _straight(self, step: Straight, beforehand: list[Step]) -> Iterator[Step]:
        program, whole = self.parts[step], self.whole
        lowered = build_stages(program)
        homes = [*step.inputs, *map(self.tables.__getitem__, program.tables), *step.outputs]
        whole.homes |= dict(zip([*lowered.inputs, *lowered.outputs], homes, strict=True))
        steady = frozenset(x for x in lowered.inputs if whole.homes[x] in step.steady)
        repetition = Repetition(step.trips, steady, beforehand) if steady else None
        if not steady:
            steady = frozenset(x for x in lowered.inputs if whole.homes[x] in self.steady)
            repetition = Repetition(None, steady, self.first_call, True) if steady else None
        first, checks = len(whole.checks), [buffer for _, buffer in lowered.checks]
        whole.checks += lowered.checks
        for x in schedule(lowered.stages, checks, self.threads, self.chooser, repetition):
            yield replace(x, number=first + x.number) if isinstance(x, Verify) else x
