"""Find the stages that need only each other's rows, and so can be one kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from tensorweld._core.index import bounds
from tensorweld._schedule.apply.gpu.rows import needs_atomics, pitch_of
from tensorweld._schedule.apply.gpu.ties import commutes
from tensorweld._schedule.choices import Waiting
from tensorweld._schedule.chooser import Chooser, Question
from tensorweld._schedule.launches import bindings, buffers_of
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.canonical import spelled
from tensorweld._stages.expression import Buffer, Load
from tensorweld._stages.stage import Conflict, Stage, Store

Ties = Mapping[Stage, Sequence[Conflict]]


@dataclass(frozen=True, eq=False)
class WaitingQuestion(Question[Waiting]):
    kind = Waiting

    passed: tuple[Buffer, ...]  # through the device's memory, unless the host waits longer

    @property
    def key(self) -> Hashable:
        return tuple(spelled(buffer.bytes) for buffer in self.passed)

    @property
    def subject(self) -> str:
        return "the host"

    def allows(self, choice: Waiting) -> bool:
        return True


def chains_of(
    ties: Ties, links: Collection[Stage], early: Collection[Stage], chooser: Chooser
) -> list[list[Stage]]:
    """All stages, in groups that can run in this order. Those that may be `links` are in rows.

    The host waits for the `early` ones.
    """
    joins: dict[Stage, dict[Stage, bool]] = {stage: {} for stage in ties}
    passed: dict[Buffer, None] = {}
    for stage, own in ties.items():
        for tie in own:
            within = stage in links and tie.stage in links and _stays_in_row(stage, tie)
            joins[stage][tie.stage] = within and joins[stage].get(tie.stage, True)
            if within and tie.stage in early and stage not in early and _is_read(tie):
                passed[tie.earlier.buffer] = None
    if passed and chooser.ask(WaitingQuestion(tuple(passed))).longer:
        early = ()
    for stage, before in joins.items():
        for other in before:
            before[other] &= (stage in early) == (other in early)
    phases = _phases(joins)
    joined = {
        x
        for stage, before in joins.items()
        for other in before
        if phases[other] == phases[stage]
        for x in (stage, other)
    }
    groups: dict[Hashable, list[Stage]] = defaultdict(list)
    for stage in ties:
        like = (phases[stage], stage.axes[0].extent, stage in early) if stage in joined else stage
        groups[like].append(stage)
    return _in_order(list(groups.values()), joins)


def cheapest_cut(
    chain: Sequence[Stage], users: Mapping[Buffer, Sequence[Stage]], target: GpuTarget
) -> int:
    """Where to cut a chain that is too much for one kernel: where least passes, if two suffice."""

    def fits(part: Sequence[Stage]) -> bool:
        own, reached = set(part), {x for stage in part for x in buffers_of(stage)}
        bound = (x for x in reached if x.role == "external" or not own.issuperset(users[x]))
        return bindings(bound, target) < target.most_buffers

    def passed(cut: int) -> int:
        made = {buffer for stage in chain[:cut] for buffer in stage.written}
        read = {load.buffer for stage in chain[cut:] for load in stage.loads}
        return sum(bounds(buffer.bytes)[1] for buffer in made & read)

    cuts = [n for n in range(1, len(chain)) if fits(chain[:n]) and fits(chain[n:])]
    return min(cuts, key=passed) if cuts and not fits(chain) else len(chain) // 2


def _is_read(tie: Conflict) -> bool:
    return isinstance(tie.earlier, Store) and isinstance(tie.later, Load)


def _stays_in_row(stage: Stage, tie: Conflict) -> bool:
    if tie.later is None or stage.axes[0].extent != tie.stage.axes[0].extent:
        return False
    pairs = (tie.stage, tie.earlier), (stage, tie.later)
    atomic = [isinstance(access, Store) and needs_atomics(owner) for owner, access in pairs]
    if any(atomic):
        return all(atomic) and commutes(tie)
    return all(pitch_of(access, owner.axes[0]) for owner, access in pairs)


def _phases(joins: Mapping[Stage, Mapping[Stage, bool]]) -> dict[Stage, int]:
    """A tie that leaves its row always leads to a later phase, so a phase's chains are legal."""
    phases: dict[Stage, int] = {}
    followers: dict[Stage, dict[Stage, bool]] = defaultdict(dict)
    for stage, before in joins.items():
        phases[stage] = max((phases[x] + (not within) for x, within in before.items()), default=0)
        for other, within in before.items():
            followers[other][stage] = within
    for stage in reversed(phases):  # a stage waits, if it can then join one that reads its rows
        after = followers[stage].items()
        latest = min((phases[x] - (not within) for x, within in after), default=0)
        if any(within and phases[x] == latest for x, within in after):
            phases[stage] = latest
    return phases


def _in_order(
    groups: Sequence[list[Stage]], before: Mapping[Stage, Collection[Stage]]
) -> list[list[Stage]]:
    """As near to the stages' own order as can be, which keeps buffers' lives short."""
    number = {stage: n for n, group in enumerate(groups) for stage in group}
    graph = {
        n: sorted({number[x] for stage in group for x in before[stage]} - {n}, reverse=True)
        for n, group in enumerate(groups)
    }
    done: dict[int, None] = {}
    stack = list(reversed(graph))
    while stack:
        if waiting := [n for n in graph[stack[-1]] if n not in done]:
            stack += waiting
        else:
            done[stack.pop()] = None
    return [groups[n] for n in done]
