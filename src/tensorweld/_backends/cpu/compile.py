"""The CPU pipeline, from a program to LLVM assembly, and a report of what it made."""

from __future__ import annotations

from dataclasses import replace

from tensorweld._backends.cpu.driver import Driver
from tensorweld._backends.cpu.host import Processor
from tensorweld._core.index import known
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Report
from tensorweld._schedule.apply.cpu.nesting import schedule_program
from tensorweld._schedule.choices import Choices
from tensorweld._schedule.chooser import Chooser, Policy
from tensorweld._schedule.memory import plan_steps
from tensorweld._schedule.policy.cpu.model import model
from tensorweld._schedule.report import describe_choices, describe_steps
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.normalise import NormalProgram


class Compilation:
    """What `given` leaves open is chosen by `policy`, which is the cost model by default."""

    def __init__(
        self,
        program: NormalProgram,
        target: CpuTarget,
        given: Choices | None = None,
        policy: Policy | None = None,
        share_memory: bool = True,
    ) -> None:
        self.program, self.target = program, target
        self.chooser = Chooser(target, policy or model(target), given)
        self._scheduled = scheduled = schedule_program(program, target.threads, self.chooser)
        self.steps, self._checks = scheduled.steps, [buffer for _, buffer in scheduled.checks]
        self.choices = replace(self.chooser.choices, searched=bool(given and given.searched))
        self.memory = plan_steps(self.steps, scheduled.homes, share_memory)
        self.kept = [known(buffer.bytes, {}) for buffer in scheduled.kept]

    def driver(self, processor: Processor, timed: bool = False, embedded: bool = False) -> Driver:
        return Driver(self.program, self._scheduled, self.memory, processor, timed, embedded)

    def report(self, processor: Processor, sizes: Sizes) -> Report:
        driver = self.driver(processor)
        sources = {x: driver.module.sources[name] for x, (name, _) in driver.functions.items()}
        kernels = describe_steps(self.steps, sources, self._checks, sizes)
        held = [self.memory.held(x, sizes, self.target.threads) for x in ("scratch", "workspace")]
        held[1] += sum(self.kept)
        usual = model(self.target) if self.choices.searched else None
        return Report(tuple(kernels), *held, choices=describe_choices(self.chooser, usual))
