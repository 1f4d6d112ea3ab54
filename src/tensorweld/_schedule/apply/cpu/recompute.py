"""Compute a buffer again where a later region needs it, instead of keeping it until then.

Made again a tile of rows at a time, it never exists whole. So attention's scores, which would wait
in every layer for the backward pass, take memory in proportion to the length and not to its square.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld._core.caching import cached_property
from tensorweld._schedule.access import row_dimension
from tensorweld._schedule.apply.cpu.regions import Group, Member
from tensorweld._schedule.choices import Recompute
from tensorweld._schedule.chooser import Chooser, Question
from tensorweld._stages.canonical import signature
from tensorweld._stages.expression import Buffer
from tensorweld._stages.stage import Stage, same_offset


class Place(NamedTuple):
    group: int
    member: int


@dataclass(frozen=True, eq=False)
class RecomputeQuestion(Question[Recompute]):
    kind = Recompute
    subject = "the whole program"

    groups: Sequence[Group]

    @property
    def key(self) -> Hashable:
        stages = [stage for group in self.groups for stage in group.stages]
        rows = [[row and x.axes.index(row) for x, row in group.members] for group in self.groups]
        return signature(stages), tuple(map(tuple, rows))

    @cached_property
    def users(self) -> dict[Buffer, list[Place]]:
        """Every buffer's stages, in the order in which they run."""
        found: dict[Buffer, list[Place]] = defaultdict(list)
        for number, group in enumerate(self.groups):
            for position, (stage, _) in enumerate(group.members):
                for buffer in stage.buffers:
                    found[buffer].append(Place(number, position))
        return found

    @cached_property
    def writers(self) -> dict[Buffer, list[Place]]:
        return {
            buffer: [x for x in places if buffer in self.member(x).stage.written]
            for buffer, places in self.users.items()
        }

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The scratch buffers, in the order in which they are begun."""
        return [buffer for buffer in self.users if buffer.role == "scratch"]

    def member(self, place: Place) -> Member:
        return self.groups[place.group].members[place.member]

    def maker(self, place: Place, wanted: Iterable[Buffer]) -> Stage:
        """The stage at `place`, as far as it writes what is `wanted`."""
        stage = self.member(place).stage
        return replace(stage, stores=tuple(x for x in stage.stores if x.buffer in wanted), after=())

    def can_remake(self, buffer: Buffer) -> bool:
        """Whether each user could make the rows that it reads, and would get the same values."""
        writers, members = self.writers[buffer], [*map(self.member, self.users[buffer])]
        ways = {
            row and (row.extent, row_dimension(access, row))
            for stage, row in members
            for access in stage.accesses
            if access.buffer is buffer
        }
        way = ways.pop()
        if ways or not way or way[1] is None or len({x.group for x in writers}) != 1:
            return False
        for place in writers:
            stage = self.maker(place, [buffer])
            changed = (x >= place for load in stage.loads for x in self.writers[load.buffer])
            if any(changed) or not all(store.is_plain for store in stage.stores):
                return False
        return True

    def allows(self, choice: Recompute) -> bool:
        return all(
            0 <= n < len(self.buffers) and self.can_remake(self.buffers[n]) for n in choice.buffers
        )


def recompute(groups: Sequence[Group], chooser: Chooser) -> None:
    """Give each group its own copies of the stages that make the chosen buffers."""
    if len(groups) == 1:
        return
    # The question outlives later changes to the groups.
    question = RecomputeQuestion([Group(group.rows, [*group.members]) for group in groups])
    chosen = {question.buffers[n] for n in chooser.ask(question).buffers}
    if not chosen:
        return
    wanted = [_remade_in(number, chosen, question) for number in range(len(groups))]
    # A copy may be compared with what came of the original, such as its maximum.
    repeated = set().union(*wanted)
    rebuilt = []
    for group, remade in zip(groups, wanted, strict=True):
        places = sorted({place for buffer in remade for place in question.writers[buffer]})
        makers = [Member(question.maker(x, remade), question.member(x).row) for x in places]
        moves = {old: same_offset(replace(old)) for old in remade}
        members = []
        for stage, row in (*makers, *group.members):
            in_order = not repeated.isdisjoint(stage.written)
            members.append(Member(replace(stage, in_order=in_order).moved(moves), row))
        rebuilt.append(members)
    for group, members in zip(groups, rebuilt, strict=True):
        group.members = members


def _remade_in(number: int, chosen: set[Buffer], question: RecomputeQuestion) -> set[Buffer]:
    """The `chosen` buffers of earlier groups that one group reads, itself or to make others."""
    found: set[Buffer] = set()
    stages = question.groups[number].stages
    while stages:
        for buffer in (load.buffer for load in stages.pop().loads):
            writers = question.writers[buffer]
            if buffer in chosen and buffer not in found and writers[0].group < number:
                found.add(buffer)
                stages += [question.maker(place, [buffer]) for place in writers]
    return found
