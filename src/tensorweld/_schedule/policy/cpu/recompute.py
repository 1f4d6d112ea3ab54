"""What to compute again: the bytes that would be kept are weighed against the work that is redone.

The choice has the least `memory × work ** _WORK_WEIGHT`, where memory is the most that is ever
kept between two regions. So it depends on no shape, and on size only until the caches are full.
"""

from __future__ import annotations

import itertools
import math

from tensorweld._schedule.apply.cpu.recompute import RecomputeQuestion
from tensorweld._schedule.choices import Recompute
from tensorweld._schedule.policy.costs import usual, work
from tensorweld._schedule.policy.cpu.units import LAST_CACHE
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.expression import Buffer

_WORK_WEIGHT = 7  # one percent more work must save seven of memory, since people come for speed
_LEAST_SAVING = 1.25  # times less memory, to be worth further kernels at all
# What to try as the worth of a byte, against the program's own ratio of work to memory.
_PRICES = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 1, 2, 4)


def choose_recompute(question: RecomputeQuestion, target: CpuTarget) -> Recompute:
    ledger = _Ledger(question)
    memory, boundary = ledger.peak(set())
    if memory <= LAST_CACHE:
        return Recompute()
    whole = sum(work(stage) for group in question.groups for stage in group.stages)

    def expense(remade: set[Buffer]) -> float:
        held: float
        held, redone = ledger.peak(remade)[0], ledger.redone(remade)
        held = (held + LAST_CACHE) * (_LEAST_SAVING if remade else 1)
        return math.log(held) + _WORK_WEIGHT * math.log(whole + redone)

    tries = [ledger.cheaper(boundary, price * whole / memory) for price in _PRICES]
    best = min([set(), *tries], key=expense)
    return Recompute(tuple(n for n, buffer in enumerate(question.buffers) if buffer in best))


class _Ledger:
    def __init__(self, question: RecomputeQuestion) -> None:
        self.question = question
        self.bytes = {buffer: usual(buffer.bytes) for buffer in question.buffers}
        self.groups = {x: {place.group for place in question.users[x]} for x in question.buffers}
        self._recipes: dict[Buffer, tuple[int, list[Buffer]] | None] = {}

    def recipe(self, buffer: Buffer) -> tuple[int, list[Buffer]] | None:
        """The work of making `buffer` again, and the scratch buffers that it takes."""
        question = self.question
        if buffer not in self._recipes:
            self._recipes[buffer] = None
            if question.can_remake(buffer):
                makers = [question.maker(place, [buffer]) for place in question.writers[buffer]]
                read = dict.fromkeys(load.buffer for stage in makers for load in stage.loads)
                self._recipes[buffer] = sum(map(work, makers)), [x for x in read if x in self.bytes]
        return self._recipes[buffer]

    def cheaper(self, boundary: int, price: float) -> set[Buffer]:
        """Of what is kept across `boundary`, that which costs less to remake, with its makings."""
        remade: set[Buffer] = set()
        costs: dict[Buffer, float] = {}  # of having a buffer in a later group, beyond those paid
        needs: dict[Buffer, list[Buffer]] = {}
        for buffer, groups in self.groups.items():
            keeping, kept_anyway = price * self.bytes[buffer], min(groups) < boundary <= max(groups)
            costs[buffer] = 0 if kept_anyway else keeping
            if min(groups) >= boundary or not (recipe := self.recipe(buffer)):
                continue
            making = recipe[0] + sum(costs.get(x, math.inf) for x in recipe[1])
            if making * max(len(groups) - 1, 1) < keeping:
                costs[buffer], needs[buffer] = making, recipe[1]
                if kept_anyway:
                    remade.add(buffer)
        for buffer in reversed(needs):
            if buffer in remade:
                remade.update(x for x in needs[buffer] if x in needs)
        return remade

    def _wanted(self, remade: set[Buffer]) -> dict[Buffer, set[int]]:
        """The groups that use each buffer, if only to make another."""
        wanted = {buffer: set(groups) for buffer, groups in self.groups.items()}
        for buffer in reversed(wanted):
            if buffer in remade and (recipe := self.recipe(buffer)):
                for part in recipe[1]:
                    wanted[part] |= wanted[buffer]
        return wanted

    def peak(self, remade: set[Buffer]) -> tuple[int, int]:
        """The most bytes that are kept between two groups, and the number of the second."""
        changes = [0] * (len(self.question.groups) + 1)
        for buffer, groups in self._wanted(remade).items():
            if buffer not in remade:
                changes[min(groups) + 1] += self.bytes[buffer]
                changes[max(groups) + 1] -= self.bytes[buffer]
        held = list(itertools.accumulate(changes))
        return max(held), held.index(max(held))

    def redone(self, remade: set[Buffer]) -> int:
        wanted = self._wanted(remade)
        return sum(y[0] * (len(wanted[x]) - 1) for x in remade if (y := self.recipe(x)))
