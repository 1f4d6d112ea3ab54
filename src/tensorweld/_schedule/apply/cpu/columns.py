"""Work through a large table a slab of columns at a time, with all the rows of the batch.

A tile of the batch's rows reaches all over a table, and finds little of it in any cache. A narrow
slab of the whole table does fit. Its gradient is then complete after one tile, so the optimiser
can follow at once, and no more of the gradient ever exists.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.index import Dim, Var, ravel, variables
from tensorweld._schedule.access import guard_of, loads_in, row_dimension
from tensorweld._schedule.apply.cpu.regions import Group, Member, RowsQuestion
from tensorweld._schedule.apply.cpu.tiles import row_buffers, successors
from tensorweld._schedule.apply.reshape import room_for
from tensorweld._schedule.choices import Columns, Slabs
from tensorweld._schedule.chooser import Chooser, Question
from tensorweld._stages.canonical import signature
from tensorweld._stages.expression import (
    FALSE,
    TRUE,
    Apply,
    Buffer,
    Load,
    Rewriter,
    Value,
    lookups,
    read_by,
    walk,
)
from tensorweld._stages.stage import Stage, Store, axes_over, coordinates, same_offset


@dataclass(frozen=True, eq=False)
class ColumnsQuestion(Question[Columns]):
    kind = Columns
    subject = "the whole program"

    stages: Sequence[Stage]

    @property
    def key(self) -> Hashable:
        return signature(self.stages)

    @cached_property
    def tables(self) -> list[Buffer]:
        """The buffers of which some stage looks up whole rows."""
        found = (
            access.buffer
            for stage in self.stages
            for access in stage.accesses
            if lookups(access.offset) and column_of(stage, access)
        )
        return list(dict.fromkeys(found))

    def users(self, table: Buffer) -> Iterator[tuple[Stage, Var | None]]:
        """The stages that would go by its columns, each with the axis for that if it has one.

        A table that exists whole in any case is made or updated faster by rows.
        """
        for stage in self.stages:
            own = [x for x in stage.accesses if x.buffer is table]
            own = [x for x in own if table.role == "scratch" or lookups(x.offset)]
            if axes := {column_of(stage, access) for access in own}:
                yield stage, axes.pop() if len(axes) == 1 else None

    def allows(self, choice: Columns) -> bool:
        return set(choice.tables) <= set(range(len(self.tables)))


def column_of(stage: Stage, access: Load | Store) -> Var | None:
    """The axis that runs along the last dimension of its buffer, if threads can share it."""
    last = len(access.buffer.shape) - 1
    for rows, axis in RowsQuestion(stage).options.items() if last > 0 else ():
        if rows.total is None and row_dimension(access, axis) == last:
            return axis
    return None


def by_columns(stages: Sequence[Stage], chooser: Chooser) -> dict[Stage, Var]:
    """The stages whose tiles are slabs of a table, with the axis along its columns."""
    question = ColumnsQuestion(stages)
    if not question.tables:
        return {}
    tables = (question.tables[n] for n in chooser.ask(question).tables)
    return {stage: axis for table in tables for stage, axis in question.users(table) if axis}


@dataclass(frozen=True, eq=False)
class SlabsQuestion(Question[Slabs]):
    kind = Slabs

    group: Group
    own: frozenset[Buffer]  # that no other group uses

    @property
    def key(self) -> Hashable:
        return self.group.key, tuple(buffer in self.own for buffer in self.buffers)

    @property
    def subject(self) -> str:
        return self.group.name

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(x for stage in self.group.stages for x in stage.buffers))

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return frozenset().union(*(stage.written for stage in self.group.stages))

    def reads(self, buffer: Buffer) -> Iterator[tuple[Member, Load]]:
        for member in self.group.members:
            yield from ((member, x) for x in member.stage.loads if x.buffer is buffer)

    def can_copy(self, buffer: Buffer) -> bool:
        return buffer not in self.written and self._is_read_by_slabs(buffer)

    def can_trim(self, buffer: Buffer, is_copied: bool) -> bool:
        """Whether it can be told beforehand which of its rows are read, and others be left out."""
        if not self._is_read_by_slabs(buffer):
            return False
        for (_, row), load in self.reads(buffer):
            picks = lookups(load.offset)
            needed = read_by(*picks)
            if not picks or row in variables(_row_of(load)) or not self.written.isdisjoint(needed):
                return False
        if is_copied:
            return True
        makers = [x for x in self.group.members if buffer in x.stage.written]
        if buffer not in self.own or buffer.role != "scratch" or len(makers) != 1:
            return False
        (stage, row), store = makers[0], makers[0].stage.stores[0]
        return len(stage.stores) == 1 and store.is_plain and row not in variables(_row_of(store))

    def _is_read_by_slabs(self, buffer: Buffer) -> bool:
        found = {row and row_dimension(load, row) for (_, row), load in self.reads(buffer)}
        return len(buffer.shape) > 1 and found == {len(buffer.shape) - 1}

    def repeated(self, member: Member) -> list[Value]:
        """The largest parts of what a stage scatters that are the same for several of its ids."""
        (stage, row), store = member, member.stage.stores[0]
        if len(stage.stores) > 1 or stage.reductions or not lookups(store.offset):
            return []
        found, waiting = [], [store.value]
        while waiting:
            value = waiting.pop()
            axes = [axis for axis in stage.axes if axis in value.variables]
            read = read_by(value)
            widens = isinstance(value, Apply) and dtypes.is_half(value.operands[0].dtype)
            if widens or len(axes) == len(stage.axes) or not self.written.isdisjoint(read):
                waiting += value.operands
            elif len(axes) > 1 and axes[-1] is row:
                found.append(value)
        return list(dict.fromkeys(found))

    def allows(self, choice: Slabs) -> bool:
        if not set(choice.staged) <= set(range(len(self.group.members))):
            return False
        if not {*choice.copied, *choice.trimmed} <= set(range(len(self.buffers))):
            return False
        return all(self.can_copy(self.buffers[n]) for n in choice.copied) and all(
            self.can_trim(self.buffers[n], n in choice.copied) for n in choice.trimmed
        )


def with_slabs(groups: Sequence[Group], chooser: Chooser) -> list[Group]:
    """Let each group that goes by columns copy the chosen slabs, whose rows then lie together."""
    if not any(group.by_columns for group in groups):
        return [*groups]
    users, result = _users(groups), []
    for group in groups:
        if group.by_columns:
            own = frozenset(x for x, using in users.items() if using == {group})
            result += _copy_slabs(group, own, chooser)
        result.append(group)
    return result


def _users(groups: Sequence[Group]) -> dict[Buffer, set[Group]]:
    users: dict[Buffer, set[Group]] = defaultdict(set)
    for group in groups:
        for buffer in (x for stage in group.stages for x in stage.buffers):
            users[buffer].add(group)
    return users


def _copy_slabs(group: Group, own: frozenset[Buffer], chooser: Chooser) -> list[Group]:
    """Rewrite `group` in place, and give the groups that must run before it."""
    question = SlabsQuestion(replace(group, members=[*group.members]), own)
    choice = chooser.ask(question)
    group.sites += (chooser.trail[-1],)
    group.members = list(_staged(question, choice.staged))
    slabs = dict(enumerate(question.buffers))
    for number in dict.fromkeys(choice.copied):
        slabs[number] = _copy(group, slabs[number])
    fills: dict[Dim, list[Member]] = defaultdict(list)
    marking: dict[Dim, list[Member]] = defaultdict(list)
    for number in dict.fromkeys(choice.trimmed):
        slab = slabs[number]
        size = slab.size // slab.shape[-1]
        marks = Buffer(f"{slab.name}_used", dtypes.bool_, (size,), "scratch")
        axes, (index,) = axes_over(marks.shape)
        _join(fills, Stage("clear", axes, (Store(marks, index, FALSE),)))
        for (stage, _), load in question.reads(question.buffers[number]):
            for marker in _markers(stage, load, marks, question.written):
                _join(marking, marker)
        group.members = [Member(_trimmed(x, slab, marks), row) for x, row in group.members]
    return [Group(rows, members) for part in (fills, marking) for rows, members in part.items()]


def _staged(question: SlabsQuestion, chosen: Sequence[int]) -> Iterator[Member]:
    rooms: dict[Value, Load] = {}
    for number, (stage, row) in enumerate(question.group.members):
        parts = question.repeated(Member(stage, row)) if number in chosen else []
        for value in (x for x in parts if x not in rooms):
            axes = tuple(axis for axis in stage.axes if axis in value.variables)
            room = rooms[value] = room_for("rows_slab", value, axes)
            yield Member(Stage("pack", axes, (Store(room.buffer, room.offset, value),)), row)
        yield Member(stage.rewritten(Rewriter({x: rooms[x] for x in parts})), row)


def _join(groups: dict[Dim, list[Member]], stage: Stage) -> None:
    row = next(iter(stage.axes), None)
    groups[row.extent if row else 1].append(Member(stage, row))


def _copy(group: Group, source: Buffer) -> Buffer:
    """Put a copy of `source` just before its first reader."""
    slab = Buffer(f"{source.name}_slab", source.dtype, source.shape, "scratch")
    axes, index = axes_over((*source.shape[:-1], group.rows))
    offset = ravel(index, source.shape)
    copy = Stage("pack", axes, (Store(slab, offset, Load(source, offset)),))
    first = next(n for n, x in enumerate(group.members) if source in x.stage.buffers)
    group.members = [Member(x.moved({source: same_offset(slab)}), row) for x, row in group.members]
    group.members.insert(first, Member(copy, axes[-1]))
    return slab


def _row_of(access: Load | Store) -> Dim:
    shape = access.buffer.shape
    return ravel(coordinates(access.offset, shape)[:-1], shape[:-1])


def _markers(
    stage: Stage, load: Load, marks: Buffer, written: frozenset[Buffer]
) -> Iterator[Stage]:
    """Stages that mark each row whose value `load` may pass on."""
    row = _row_of(load)
    ways: list[tuple[Sequence[Var], Value]] = []
    for total in (x for x in stage.reductions if load in loads_in(x)):
        guard, needed = guard_of(total)[0], walk([guard_of(total)[0]])
        is_early = written.isdisjoint(x.buffer for x in needed if isinstance(x, Load))
        is_known = is_early and guard.variables <= variables(row) and load not in needed
        is_known = is_known and not any(x in needed for x in stage.reductions)
        ways.append((total.axes, guard if is_known else TRUE))
    for summed, guard in ways or [((), TRUE)]:
        axes = tuple(axis for axis in (*stage.axes, *summed) if axis in variables(row))
        yield Stage("mark ids", axes, (Store(marks, row, TRUE, "or", guard),))


def _trimmed(stage: Stage, slab: Buffer, marks: Buffer) -> Stage:
    if slab not in stage.written:
        return stage
    (store,) = stage.stores
    return replace(stage, stores=(replace(store, guard=Load(marks, _row_of(store))),))


def reuse_whole(groups: Sequence[Group]) -> None:
    """What passes between rows and columns exists whole, so let each overwrite one that dies."""
    if not any(group.by_columns for group in groups):
        return
    held = {
        buffer
        for buffer, users in _users(groups).items()
        if buffer.role == "scratch" and len(users) > 1 and any(x.by_columns for x in users)
    }
    homes = successors([stage for group in groups for stage in group.stages], held)
    moves = {}
    for group in groups:
        written = frozenset().union(*(stage.written for stage in group.stages))
        aligned = row_buffers(group.all_members, ())  # or else other tiles may still read it
        for new in (x for x in homes if x in written):
            if new in aligned and aligned.get(homes[new]) == aligned[new]:
                moves[new] = same_offset(homes[new])
    for part in (x for group in groups for x in (group, *group.deferred)):
        part.members = [Member(stage.moved(moves), row) for stage, row in part.members]
