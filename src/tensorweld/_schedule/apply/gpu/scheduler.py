"""From stages to launches."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._schedule.apply.gpu.bundles import bundled
from tensorweld._schedule.apply.gpu.chains import chains_of, cheapest_cut
from tensorweld._schedule.apply.gpu.ends import with_ends
from tensorweld._schedule.apply.gpu.fixed_order import in_fixed_order
from tensorweld._schedule.apply.gpu.grouping import GroupingQuestion, ordering
from tensorweld._schedule.apply.gpu.holding import chained
from tensorweld._schedule.apply.gpu.mapping import Mapper
from tensorweld._schedule.apply.gpu.races import separated, within_bindings, without_long_sums
from tensorweld._schedule.apply.gpu.rows import LinkQuestion, in_rows, scatters_lists
from tensorweld._schedule.apply.gpu.sums import accumulating, bucketed
from tensorweld._schedule.apply.gpu.ties import commutes, ties_of, with_needs
from tensorweld._schedule.apply.gpu.transposes import transposed
from tensorweld._schedule.apply.reshape import collapsed
from tensorweld._schedule.chooser import Chooser
from tensorweld._schedule.launches import Chain, Launch, Part
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import TRUE, Buffer, Load, Position, apply, holds, number
from tensorweld._stages.lower import Lowered
from tensorweld._stages.stage import Conflict, Stage, Store


class Schedule(NamedTuple):
    """The host waits for the `head` alone, so the GPU has the `tail` to do in the meantime."""

    head: list[Launch]
    tail: list[Launch]


def schedule(
    lowered: Lowered, awaited: Collection[Buffer], target: GpuTarget, chooser: Chooser
) -> Schedule:
    """`awaited` are the buffers that the host reads after every call."""
    stages = _parallel(_gated(lowered), target, chooser)
    originals, orders = _in_rows(stages, target, chooser)
    ties = ties_of(list(originals))
    for stage, order in orders.items():
        ties[stage].append(Conflict(order, order.stores[0], None))
    wanted = [stage for stage in originals if not stage.written.isdisjoint(awaited)]
    early = with_needs(wanted, {stage: [x.stage for x in own] for stage, own in ties.items()})
    links = {stage for stage, original in originals.items() if stage is not original}
    parts = _Parts(originals, orders, ties, Mapper(target, chooser))
    for group in chains_of(ties, links, early, chooser):
        parts.add(group)
    head = with_needs([parts.last[stage] for stage in wanted], parts.needs)
    halves = [x for x in parts.needs if x in head], [x for x in parts.needs if x not in head]
    return Schedule(*(bundled(half, parts.needs, target, chooser) for half in halves))


def _parallel(stages: Sequence[Stage], target: GpuTarget, chooser: Chooser) -> list[Stage]:
    """Stages whose iterations can run in any order, and whose loads suit a GPU."""
    stages = [piece for stage in transposed(stages, chooser) for piece in separated(stage)]
    if target.deterministic:
        stages = in_fixed_order([bucketed(stage, chooser) for stage in stages], target)
    pieces = with_ends((y for x in stages for y in without_long_sums(x)), chooser)
    return [piece for stage in pieces for piece in within_bindings(stage, target)]


def _in_rows(
    stages: Sequence[Stage], target: GpuTarget, chooser: Chooser
) -> tuple[dict[Stage, Stage], dict[Stage, Stage]]:
    """Each stage, under a copy that goes by rows if it may join a chain, and else under itself.

    Then, for those that want their rows in another order, the added stage that finds it.
    """
    scattered = {stage.axes[0].extent for stage in stages if scatters_lists(stage)}
    originals: dict[Stage, Stage] = {}
    orders, made = {}, dict[Hashable, Stage]()
    for stage in stages:
        link = stage
        if stage.axes and len(stages) > 1:
            asked = LinkQuestion(stage, stage.axes[0].extent in scattered, target)
            link = replace(in_rows(stage, axes)) if (axes := chooser.ask(asked).axes) else stage
        if link is not stage and (question := GroupingQuestion(link, target)).picks:
            choice = chooser.ask(question)
            if choice.pick is not None:
                key = link.axes[0], question.picks[choice.pick], choice.window
                orders[link] = order = made[key] = made.get(key) or ordering(*key)
                originals[order] = order
        originals[link] = stage
    return originals, orders


class _Parts:
    """Lays groups of stages over threads, and notes which earlier parts each part `needs`."""

    def __init__(
        self,
        originals: Mapping[Stage, Stage],
        orders: Mapping[Stage, Stage],
        ties: Mapping[Stage, Sequence[Conflict]],
        mapper: Mapper,
    ) -> None:
        self._originals, self._ties, self._mapper = originals, ties, mapper
        self._orders = {stage: order.stores[0].buffer for stage, order in orders.items()}
        self.needs: dict[Part, list[Part]] = {}
        self.last: dict[Stage, Part] = {}
        self._users: dict[Buffer, list[Stage]] = defaultdict(list)
        for stage in originals:
            for buffer in stage.buffers:
                self._users[buffer].append(stage)

    def add(self, group: Sequence[Stage]) -> None:
        order = next((self._orders[stage] for stage in group if stage in self._orders), None)
        if len(group) == 1:
            self._note(group, list(self._alone(self._originals[group[0]])))
        elif chain := chained(group, self._users, order, self._mapper):
            self._note(group, [chain])
        else:
            cut = cheapest_cut(group, self._users, self._mapper.target)
            self.add(group[:cut])
            self.add(group[cut:])

    def _alone(self, stage: Stage) -> Iterator[Part]:
        if stage.stores[0].combine:
            yield from accumulating(stage, self._mapper)
        else:
            yield self._mapper.mapped(collapsed(stage))

    def _note(self, group: Sequence[Stage], parts: Sequence[Part]) -> None:
        """`parts` run one after another, and the last makes the stores."""
        ties = [tie for stage in group for tie in self._ties[stage] if tie.stage not in group]
        if _is_atomic(parts[-1]):
            ties = [x for x in ties if not (commutes(x) and _is_atomic(self.last[x.stage]))]
        self.needs[parts[0]] = [self.last[tie.stage] for tie in ties]
        for before, part in itertools.pairwise(parts):
            self.needs[part] = [before]
        self.last |= dict.fromkeys(group, parts[-1])


def _is_atomic(part: Part) -> bool:
    return not isinstance(part, Chain) and part.atomic


def _gated(lowered: Lowered) -> list[Stage]:
    """Let the stages that overwrite inputs test one flag, so the host need not stand between."""
    stages = lowered.stages
    first = next((n for n, stage in enumerate(stages) if stage.after), None)
    if first is None:
        return stages
    good = TRUE
    for check, buffer in lowered.checks:
        if isinstance(check.span, int):
            span = number(check.span, buffer.dtype)
        else:
            span = apply("cast", buffer.dtype, Position(check.span))
        inside = apply("less", dtypes.bool_, Load(buffer, 0), span)
        passed = apply("or", dtypes.bool_, inside, holds(-check.total))
        good = apply("and", dtypes.bool_, good, passed)
    flag = Buffer("checks_passed", dtypes.int32, (), "workspace")
    verdict = Stage("verdict", (), (Store(flag, 0, apply("cast", flag.dtype, good)),))
    rest = [replace(stage, after=(flag,)) if stage.after else stage for stage in stages[first:]]
    return [*stages[:first], verdict, *rest]
