"""A program whose schedule can change: to one that a search finds, or to one that was stored."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorweld._backends import cache
from tensorweld._backends.cpu import native
from tensorweld._backends.cpu.compile import Compilation
from tensorweld._backends.cpu.runner import CpuRunner, Loaded, kept_arrays, machine_code, timed_call
from tensorweld._core.dtypes import Array
from tensorweld._core.overwrites import on_copies
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Bound, Report, Runner
from tensorweld._schedule.choices import Choices
from tensorweld._schedule.policy.search import Candidate, Timer, search
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.normalise import NormalProgram


class TunableRunner(Runner):
    """With `seconds`, it searches for that long on its first call's arguments."""

    def __init__(self, program: NormalProgram, target: CpuTarget, seconds: float = 0) -> None:
        self._model = self._current = CpuRunner(program, target)
        self._pending = seconds

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        if self._pending:
            self.tune(arrays, sizes, self._pending)
        return self._current.fitting(sizes)(arrays, sizes)

    def bound(self, sizes: Sizes, last: Sequence[Array]) -> Bound:
        if not self._pending:
            return self._current.fitting(sizes).bound(sizes, last)

        tuned: list[Bound] = []

        def run(arrays: list[Array]) -> list[Array]:
            if not tuned:
                if self._pending:
                    self.tune([*arrays, *last], sizes, self._pending)
                tuned.append(self._current.fitting(sizes).bound(sizes, last))
            return tuned[0](arrays)

        return run

    def report(self, sizes: Sizes) -> Report:
        return self._known(sizes).report(sizes)

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        return self._known(sizes).profile(arrays, sizes)

    def choices(self) -> str:
        return self._current.choices

    def adopt(self, choices: str) -> bool:
        given, model = Choices.from_json(choices), self._model
        if given.target != str(model.target):
            return False
        # The model's own code is likely to be in the cache.
        runner = model if not given.searched and choices == model.choices else self._with(given)
        if runner.choices != given.to_json():
            return False
        self._current, self._pending = runner, 0
        return True

    def tune(self, arrays: Sequence[Array], sizes: Sizes, seconds: float) -> None:
        def find() -> bytes:
            build = partial(self._candidate, self._model.with_donations_copied(arrays), sizes)
            with on_copies():
                return search(build, self._model.target, seconds).to_json().encode()

        found = cache.cached(self._key(sizes, seconds), find)
        self._current, self._pending = self._with(Choices.from_json(found.decode())), 0

    def _with(self, choices: Choices) -> CpuRunner:
        return CpuRunner(self._model.program, self._model.target, choices)

    def _key(self, sizes: Sizes, seconds: float) -> object:
        scales = sorted((symbol.name, size.bit_length()) for symbol, size in sizes.items())
        return "tuned", self._model.key, scales, float(seconds)

    def _known(self, sizes: Sizes) -> CpuRunner:
        """What a call would run, unless it must search first."""
        if self._pending and (found := cache.stored(self._key(sizes, self._pending))):
            self._current, self._pending = self._with(Choices.from_json(found.decode())), 0
        return self._current.fitting(sizes)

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
        return Candidate(
            compilation.chooser, compilation.steps, held + sum(compilation.kept), timer
        )
