"""How a search builds and times schedules on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorweld._backends.cpu import native
from tensorweld._backends.cpu.compile import Compilation
from tensorweld._backends.cpu.runner import CpuRunner, Loaded, kept_arrays, machine_code, timed_call
from tensorweld._backends.tuning import Build, TunableRunner
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Bound
from tensorweld._schedule.choices import Choices
from tensorweld._schedule.policy.parts import parts_of_steps
from tensorweld._schedule.policy.search import Candidate, Timer
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.normalise import NormalProgram


class TunableCpuRunner(TunableRunner[CpuRunner]):
    def __init__(self, program: NormalProgram, target: CpuTarget, seconds: float = 0) -> None:
        super().__init__(CpuRunner(program, target), seconds)

    def _with(self, choices: Choices) -> CpuRunner:
        return CpuRunner(self._model.program, self._model.target, choices)

    def _fitting(self, sizes: Sizes) -> CpuRunner:
        return self._current.fitting(sizes)

    def _bound(self, sizes: Sizes, last: Sequence[Array]) -> Bound:
        return self._fitting(sizes).bound(sizes, last)

    def _candidates(self, arrays: Sequence[Array], sizes: Sizes) -> Build:
        return partial(self._candidate, self._model.with_donations_copied(arrays), sizes)

    def _candidate(self, arrays: list[Array], sizes: Sizes, given: Choices | None) -> Candidate:
        model = self._model.fitting(sizes)
        compilation = Compilation(model.program, model.target, given or model.given)

        def timer(with_clocks: bool) -> Timer:
            """The many schedules that lose stay out of the cache."""
            library = native.load(machine_code(compilation, with_clocks), ["run", "measure"])
            loaded = Loaded("", library, kept_arrays(compilation.kept))
            return partial(timed_call, model.call(loaded, sizes, workers=model.workers), arrays)

        memory, threads = compilation.memory, model.target.threads
        held = sum(memory.held(role, sizes, threads) for role in ("scratch", "workspace"))
        chooser = compilation.chooser
        parts, held = parts_of_steps(compilation.steps, chooser), held + sum(compilation.kept)
        return Candidate(chooser.choices, chooser.questions, parts, held, timer)
