"""The CPU pipeline, from a program to LLVM assembly, and a report of what it made."""

from __future__ import annotations

from tensorweld._backends.cpu.driver import Driver
from tensorweld._backends.cpu.host import Processor
from tensorweld._core.index import known
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Report
from tensorweld._schedule.apply.cpu.scheduler import schedule
from tensorweld._schedule.memory import plan_memory
from tensorweld._schedule.report import describe
from tensorweld._schedule.steps import Target
from tensorweld._stages.normalise import NormalProgram
from tensorweld._stages.pipeline import build_stages


class Compilation:
    def __init__(
        self, program: NormalProgram, processor: Processor, target: Target, share_memory: bool
    ) -> None:
        self._symbols, self._processor, self._threads = program.symbols, processor, target.threads
        self._lowered = build_stages(program)
        self._steps = schedule(self._lowered.stages, [x for _, x in self._lowered.checks], target)
        self._memory = plan_memory(self._steps, share_memory)

    def driver(self, timed: bool = False) -> Driver:
        return Driver(
            self._lowered, self._symbols, self._steps, self._memory, self._processor, timed
        )

    def report(self, sizes: Sizes) -> Report:
        driver = self.driver()
        sources = {
            kernel: driver.module.sources[name] for kernel, (name, _) in driver.functions.items()
        }
        held = {"scratch": 0, "workspace": 0}
        for slot in self._memory.slots:
            held[slot.role] += known(slot.bytes, sizes) * (self._threads if slot.per_thread else 1)
        kernels = describe(self._steps, sources, [x for _, x in self._lowered.checks], sizes)
        return Report(tuple(kernels), held["scratch"], held["workspace"])
