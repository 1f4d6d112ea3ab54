"""Search: a policy that times neighbours of the cost model's choices, within a budget of seconds.

One compilation tries a neighbour for every busy kernel at once, since each has a clock of its own.
Whatever is compared runs in turns, and the winner must beat the model as a whole before it is kept.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from tensorweld._core.caching import cached_property
from tensorweld._core.errors import DTypeError
from tensorweld._core.progress import working
from tensorweld._schedule.choices import Choice, Choices
from tensorweld._schedule.chooser import Question
from tensorweld._schedule.policy import neighbours
from tensorweld._schedule.policy.gpu import neighbours as gpu_neighbours
from tensorweld._schedule.policy.parts import Parts
from tensorweld._schedule.target import CpuTarget, GpuTarget

_BUSY_SHARE = 0.01  # of a call's time; less could gain nothing that can be measured
_PART_GAIN, _WHOLE_GAIN = 0.97, 0.98  # a ratio of times above these is noise
# Standard deviations by which more than half of the turns must favour a change, so that luck seldom
# decides: for a part, and for a whole call, which has the last word.
_PART_LEAD, _WHOLE_LEAD = 1.3, 2.0
_TURNS = (5, 41)  # the fewest, and the most that are worth their time
_TURN_SECONDS = 0.004  # shorter calls are repeated, so that the clock's grain does not show
_TRIAL_SHARE, _LAST_SHARE = 1 / 40, 1 / 10  # of the budget, for the turns of a trial and at the end
_HOPELESS = 2  # times slower in every part, after which further turns would change nothing
_MEMORY = (1.5, 4 << 20)  # times the model's bytes, and so many more, that a schedule may take
# The shares of the budget by which the search leaves whole groups, and then tiles. A change to
# those makes other kernels, and so comes before the kernels are searched.
_GROUPS_UNTIL, _TILES_UNTIL = 0.2, 0.4
_WHOLE = ""  # stands for a call's time among the times of its parts
_SPENT = " "  # and for the time that measuring it takes, which on a GPU is far longer

Target: TypeAlias = CpuTarget | GpuTarget
Timer: TypeAlias = Callable[[], tuple[float, list[float]]]  # a call's seconds, and its clocks'
Changes: TypeAlias = dict[str, tuple[str, Choice]]  # for the part that it should speed up


@dataclass(frozen=True, eq=False)
class Candidate:
    choices: Choices
    questions: Mapping[str, Question[Any]]
    parts: Parts
    bytes: int
    compile: Callable[[bool], Timer]  # with clocks or without

    @cached_property
    def timer(self) -> Timer:
        return self.compile(True)


class _Verdict(NamedTuple):
    ratios: dict[str, list[float]]  # of the challenger's times to the holder's
    seconds: dict[str, float]  # the holder's

    def gains(self, part: str) -> bool:
        ratios = self.ratios.get(part, [])
        lead, gain = (_WHOLE_LEAD, _WHOLE_GAIN) if part == _WHOLE else (_PART_LEAD, _PART_GAIN)
        ahead = 2 * sum(x < 1 for x in ratios) - len(ratios) >= lead * math.sqrt(len(ratios))
        return len(ratios) >= _TURNS[0] and ahead and statistics.median(ratios) < gain


def search(build: Callable[[Choices | None], Candidate], target: Target, seconds: float) -> Choices:
    """The fastest choices that were found. The model's are run however short the time."""
    with working("searching for a faster schedule") as work:
        found = _Search(build, target, seconds)
        for number, _ in enumerate(found.trials(), 1):
            work.detail = f"{number} tried"
        return replace(found.confirmed().choices, searched=True)


class _Search:
    def __init__(
        self, build: Callable[[Choices | None], Candidate], target: Target, seconds: float
    ) -> None:
        self.build, self.target, self.budget = build, target, seconds
        self.start = time.perf_counter()
        self.model = self.best = build(None)
        self.model.timer()  # touches the memory
        self.compiling = time.perf_counter() - self.start
        self.seconds = _times(self.model, self.model.timer, 1)
        self.tried: set[tuple[str, Choice]] = set()

    def has_time(self, share: float) -> bool:
        """For one more trial and its winners' compilation, and then for the last comparison."""
        fewest, spent = 2 * (_TURNS[0] + 1) * self.seconds[_SPENT], time.perf_counter() - self.start
        turns = sum(max(fewest, part * self.budget) for part in (_TRIAL_SHARE, _LAST_SHARE))
        return spent < share * self.budget and spent + turns + 4 * self.compiling < self.budget

    def trials(self) -> Iterator[None]:
        plans = [
            (_GROUPS_UNTIL, self._group_changes),
            (_TILES_UNTIL, self._tile_changes),
            (1.0, self._kernel_changes),
        ]
        for share, propose in plans:
            while self.has_time(share) and (changes := propose()):
                self.tried.update(changes.values())
                # The machine has less memory than it may take, or lacks the atomics that it needs.
                with contextlib.suppress(MemoryError, DTypeError):
                    self._try(changes)
                yield

    def confirmed(self) -> Candidate:
        """The best, if it also wins without clocks, in turns that had no part in choosing it."""
        if self.best is not self.model:
            pair = [(x, x.compile(False)) for x in (self.model, self.best)]
            if self._compare(pair, [_WHOLE], _LAST_SHARE).gains(_WHOLE):
                return self.best
        return self.model

    def _busy(self, parts: Sequence[str]) -> list[str]:
        least = _BUSY_SHARE * self.seconds[_WHOLE]
        found = (part for part in dict.fromkeys(parts) if self.seconds.get(part, 0) > least)
        return sorted(found, key=lambda part: -self.seconds[part])

    def _neighbours(self, site: str) -> Iterator[Choice]:
        question, choice = self.best.questions[site], self.best.choices.by_site[site]
        if isinstance(self.target, GpuTarget):
            return gpu_neighbours.neighbours(question, choice, self.target)
        return neighbours.neighbours(question, choice, self.target)

    def _untried(self, sites: Sequence[str]) -> tuple[str, Choice] | None:
        """The sites take turns, each with its most promising neighbour first."""
        near = (zip(itertools.repeat(x), self._neighbours(x)) for x in dict.fromkeys(sites))
        mixed = itertools.chain.from_iterable(itertools.zip_longest(*near))
        return next((change for change in mixed if change and change not in self.tried), None)

    def _group_changes(self) -> Changes:
        groups, others = self.best.parts.groups, self.best.parts.others
        busy = [site for part in self._busy(list(groups)) for site in groups[part]]
        change = self._untried([*reversed(busy), *others])
        return {_WHOLE: change} if change else {}

    def _tile_changes(self) -> Changes:
        found = {site: self._untried([site]) for site in self._busy(self.best.parts.tiles)}
        return {site: change for site, change in found.items() if change}

    def _kernel_changes(self) -> Changes:
        sites = self.best.parts.kernels
        changes: Changes = {}
        for part in self._busy(list(sites)):
            taken = {site for site, _ in changes.values()}
            if change := self._untried([x for x in sites[part] if x not in taken]):
                changes[part] = change
        return changes

    def _changed(self, changes: Mapping[str, tuple[str, Choice]]) -> Candidate:
        # What is being replaced has been timed too.
        self.tried.update((site, self.best.choices.by_site[site]) for site, _ in changes.values())
        return self.build(self.best.choices.changed(dict(changes.values())))

    def _try(self, changes: Changes) -> None:
        challenger, (factor, more) = self._changed(changes), _MEMORY
        if challenger.bytes > factor * self.model.bytes + more:
            return
        # Where work has moved from one part to another, only the whole can tell what was gained.
        moved = challenger.parts.outline != self.best.parts.outline
        judges = {part: _WHOLE if moved else part for part in changes}
        pair = [(x, x.timer) for x in (self.best, challenger)]
        verdict = self._compare(pair, list(dict.fromkeys(judges.values())))
        self.seconds = verdict.seconds
        winners = {part: change for part, change in changes.items() if verdict.gains(judges[part])}
        if winners:
            self.best = challenger if winners == changes else self._changed(winners)
            self.seconds = _times(self.best, self.best.timer, 1)

    def _compare(
        self,
        pair: Sequence[tuple[Candidate, Timer]],
        parts: Sequence[str],
        share: float = _TRIAL_SHARE,
    ) -> _Verdict:
        """The second against the first."""
        whole, (fewest, most) = self.seconds[_SPENT], _TURNS
        calls = max(1, round(_TURN_SECONDS / whole))
        turns = round(share * self.budget / (2 * calls * whole))
        pair[1][1]()
        ratios: dict[str, list[float]] = defaultdict(list)
        for turn in range(max(min(turns, most), fewest)):
            order = (0, 1) if turn % 2 else (1, 0)
            found = {n: _times(*pair[n], calls) for n in order}
            for part in parts:
                ratios[part].append(
                    found[1].get(part, 0) / found[0][part] if found[0].get(part) else 1
                )
            if all(min(x) > _HOPELESS for x in ratios.values()):
                break
        return _Verdict(ratios, found[0])


def _times(candidate: Candidate, timer: Timer, calls: int) -> dict[str, float]:
    """The seconds of the whole and of each part, in the median one of so many calls."""
    start = time.perf_counter()
    whole, clocks = sorted(timer() for _ in range(calls))[calls // 2]
    spent = max((time.perf_counter() - start) / calls, whole)
    found: dict[str, float] = defaultdict(float, {_WHOLE: whole, _SPENT: spent})
    for part, seconds in zip(candidate.parts.clocks, clocks, strict=False):
        found[part] += seconds
    return found
