"""How a search builds and times schedules on a GPU, of straight programs and of nested ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensorweld._backends.gpu.device import Gpu
from tensorweld._backends.gpu.nested import NestedRunner
from tensorweld._backends.gpu.runner import GpuRunner, on_device
from tensorweld._backends.tuning import Build, TunableRunner
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Program, Report
from tensorweld._schedule.choices import Choices
from tensorweld._schedule.policy.parts import joined
from tensorweld._schedule.policy.search import Candidate, Timer
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.nested import is_nested, prepared
from tensorweld._stages.normalise import NormalProgram


class _Scheduled:
    """A site names a question by its content, so one `Choices` serves all stretches."""

    def __init__(
        self, program: Program, gpu: Gpu, target: GpuTarget, given: Choices | None = None
    ) -> None:
        self.program, self.gpu, self.target, self._given = program, gpu, target, given
        kind = NestedRunner if is_nested(program) else GpuRunner
        self.runner = runner = kind(program, gpu, target, given)
        self.stretches = runner.stretches if isinstance(runner, NestedRunner) else [runner]

    @property
    def key(self) -> object:
        # A set's order differs from process to process.
        facts = vars(self.target).values()
        spelled = [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in facts]
        return prepared(self.program).fingerprint(), self.gpu.description, spelled

    @property
    def made(self) -> Choices:
        each = (x.compilation.chooser.choices.by_site for x in self.stretches)
        by_site = {site: choice for found in each for site, choice in found.items()}
        return Choices(str(self.target), by_site, bool(self._given and self._given.searched))

    @property
    def choices(self) -> str:
        return self.made.to_json()

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> list[Any]:
        return self.runner(arrays, sizes)

    def report(self, sizes: Sizes) -> Report:
        return self.runner.report(sizes)

    def profile(self, arrays: Sequence[Any], sizes: Sizes) -> list[float]:
        return self.runner.profile(arrays, sizes)


class TunableGpuRunner(TunableRunner[_Scheduled]):
    def __init__(
        self, program: Program, gpu: Gpu, fast_math: bool, deterministic: bool, seconds: float
    ) -> None:
        tensor_cores = bool(fast_math) and gpu.has_tensor_cores
        self._target = replace(gpu.target, tensor_cores=tensor_cores, deterministic=deterministic)
        super().__init__(_Scheduled(program, gpu, self._target), seconds)

    @property
    def _program(self) -> NormalProgram:
        """Of a straight program, what its `Compilation` is made of."""
        (only,) = self._model.stretches
        return only.program

    def _with(self, choices: Choices) -> _Scheduled:
        return _Scheduled(self._model.program, self._model.gpu, self._target, choices)

    def _candidates(self, arrays: Sequence[Any], sizes: Sizes) -> Build:
        model = self._model
        copies = on_device(model.gpu, arrays, {given for _, given in model.program.donations})

        def build(given: Choices | None) -> Candidate:
            found = self._with(given) if given else model
            if not given:  # timed calls read no index checks, and bad ids would mislead them
                found(copies, sizes)
            stretches = found.stretches
            asked = (x.compilation.chooser.questions for x in stretches)
            questions = {site: question for some in asked for site, question in some.items()}
            parts = joined([x.parts(sizes, str(n)) for n, x in enumerate(stretches)])
            held = max((x.held(sizes) for x in stretches), default=0)

            def timer(with_clocks: bool) -> Timer:
                return partial(found.runner.timed, copies, sizes, with_clocks)

            return Candidate(found.made, questions, parts, held, timer)

        return build
