"""A program whose schedule can change: to one that a search finds, or to one that was stored."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from tensorweld._backends import cache
from tensorweld._core.dtypes import Array
from tensorweld._core.overwrites import on_copies
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Bound, Report, Runner
from tensorweld._schedule.choices import Choices
from tensorweld._schedule.policy.search import Candidate, Target, search


class Scheduled(Protocol):
    """A program with one schedule. It is compiled when first needed."""

    @property
    def target(self) -> Target: ...

    @property
    def key(self) -> object:
        """All that its speed depends on, besides the compiler's source."""

    @property
    def choices(self) -> str: ...

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]: ...

    def report(self, sizes: Sizes) -> Report: ...

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]: ...


_S = TypeVar("_S", bound=Scheduled)
Build = Callable[[Choices | None], Candidate]


class TunableRunner(Runner, Generic[_S]):
    """With `seconds`, it searches for that long on its first call's arguments."""

    def __init__(self, model: _S, seconds: float) -> None:
        self._model = self._current = model
        self._pending = seconds

    @abstractmethod
    def _with(self, choices: Choices) -> _S: ...

    @abstractmethod
    def _candidates(self, arrays: Sequence[Array], sizes: Sizes) -> Build:
        """They run on copies of what is donated."""

    def _fitting(self, sizes: Sizes) -> _S:
        return self._current

    def _bound(self, sizes: Sizes, last: Sequence[Array]) -> Bound:
        return super().bound(sizes, last)

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        if self._pending:
            self.tune(arrays, sizes, self._pending)
        return self._fitting(sizes)(arrays, sizes)

    def bound(self, sizes: Sizes, last: Sequence[Array]) -> Bound:
        if not self._pending:
            return self._bound(sizes, last)

        tuned: list[Bound] = []

        def run(arrays: list[Array]) -> list[Array]:
            if not tuned:
                if self._pending:
                    self.tune([*arrays, *last], sizes, self._pending)
                tuned.append(self._bound(sizes, last))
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
        # The model's own code is likely to have been made already.
        runner = model if not given.searched and choices == model.choices else self._with(given)
        if runner.choices != given.to_json():
            return False
        self._current, self._pending = runner, 0
        return True

    def tune(self, arrays: Sequence[Array], sizes: Sizes, seconds: float) -> None:
        def find() -> bytes:
            with on_copies():
                build = self._candidates(arrays, sizes)
                return search(build, self._model.target, seconds).to_json().encode()

        self._take(cache.cached(self._key(sizes, seconds), find))

    def _take(self, found: bytes) -> None:
        self._current, self._pending = self._with(Choices.from_json(found.decode())), 0

    def _key(self, sizes: Sizes, seconds: float) -> object:
        scales = sorted((symbol.name, size.bit_length()) for symbol, size in sizes.items())
        return "tuned", self._model.key, scales, float(seconds)

    def _known(self, sizes: Sizes) -> _S:
        """What a call would run, unless it must search first."""
        if self._pending and (found := cache.stored(self._key(sizes, self._pending))):
            self._take(found)
        return self._fitting(sizes)
