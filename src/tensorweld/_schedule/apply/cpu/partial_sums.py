"""Share a sum over rows among threads without locks or atomics, with the same bits on every run.

Each task adds into a copy of its own, and the copies are merged in order. Partial sums belong to
tasks and not to threads, so it does not matter which thread claims which. A sum may instead be
deferred until a round of rows is done. It then has fewer copies, whose parts have owners.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import reduce as fold
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.index import (
    Dim,
    Var,
    ceiling_divide,
    maximum,
    minimum,
    product,
    ravel,
    terms_of,
)
from tensorweld._schedule.apply.cpu.regions import Group, Member, alone
from tensorweld._schedule.apply.cpu.tiles import row_buffers
from tensorweld._schedule.choices import Owners, Sharing, Sum
from tensorweld._schedule.chooser import Chooser, Question
from tensorweld._schedule.steps import TASK, Owning
from tensorweld._schedule.target import CACHE_LINE
from tensorweld._stages.canonical import form
from tensorweld._stages.expression import (
    Buffer,
    Load,
    Position,
    Value,
    apply,
    identity,
    lookups,
    redirect,
    reduce,
)
from tensorweld._stages.stage import Stage, Store, axes_over, coordinates

_Users = dict[Buffer, list[Group]]


class SharedSum(NamedTuple):
    store: Store
    adders: list[Member]
    fill: tuple[Group, Member] | None  # the stage that clears it, if nothing else comes before
    readers: list[Stage] | None  # all that come after, if they could add up the copies themselves

    @property
    def total(self) -> Buffer:
        return self.store.buffer

    @property
    def can_defer(self) -> bool:
        return all(len(member.stage.stores) == 1 for member in self.adders)


@dataclass(frozen=True, eq=False)
class SharingQuestion(Question[Sharing]):
    kind = Sharing

    group: Group
    sums: list[SharedSum]
    passed: dict[Buffer, int]  # the buffers that only pass rows along, with their row dimensions

    @property
    def key(self) -> Hashable:
        ends = [(bool(x.fill), x.readers and tuple(map(form, x.readers))) for x in self.sums]
        used = (buffer for stage in self.group.stages for buffer in stage.buffers)
        return self.group.key, repr(ends), tuple(buffer in self.passed for buffer in used)

    @property
    def subject(self) -> str:
        return self.group.name

    def allows(self, choice: Sharing) -> bool:
        if len(choice.sums) != len(self.sums) or min(choice.tasks, choice.round_rows) < 1:
            return False
        return all(map(_allows_sum, self.sums, choice.sums))


def _allows_sum(shared: SharedSum, choice: Sum) -> bool:
    if choice.copies < 1 or (choice.inline and shared.readers is None):
        return False
    if choice.slab is not None and not (choice.slab > 0 and shared.total.shape):
        return False
    if not choice.deferred:
        return True
    fits = shared.can_defer and len(choice.deferred) == len(shared.adders)
    return fits and all(map(_allows_owners, shared.adders, choice.deferred))


def _allows_owners(member: Member, owners: Owners) -> bool:
    if min(owners.pieces, owners.granule, owners.classes) < 1:
        return False
    if owners.classes > 1 and looked_up_dimension(member.stage.stores[0]) is None:
        return False
    # A piece of one element would need no loop, and so could not be left empty.
    return owners.pieces == 1 or (owners.granule > 1 and owners.axis in owned_axes(member))


def owned_axes(member: Member) -> dict[int, int]:
    """The axes along which tasks can own a sum, each with the dimension that it indexes."""
    stage, store = member.stage, member.stage.stores[0]
    places = [terms_of(place) for place in coordinates(store.offset, store.buffer.shape)]
    return {
        n: places.index(((axis, 1),))
        for n, axis in enumerate(stage.axes)
        if ((axis, 1),) in places and axis is not member.row
    }


def looked_up_dimension(store: Store) -> int | None:
    places = coordinates(store.offset, store.buffer.shape)
    return next((n for n, place in enumerate(places) if lookups(place)), None)


@dataclass(frozen=True)
class _Copies:
    """`count` copies of `total`. With a `slab`, each is stored a slab of columns at a time."""

    total: Buffer
    buffer: Buffer
    combine: str
    slab: int | None

    def offset(self, copy: Dim, offset: Dim) -> Dim:
        if self.slab:
            *rows, column = coordinates(offset, self.total.shape)
            shape = (0, *self.total.shape[:-1], self.slab)
            offset = ravel((column // self.slab, *rows, column % self.slab), shape)
        return copy * self.buffer.shape[1] + offset

    def spelled(self, offset: Dim) -> Value:
        """The merged element, without a loop, so that it can stand inside a reduction."""
        count = int(self.buffer.shape[0])
        parts: list[Value] = [Load(self.buffer, self.offset(n, offset)) for n in range(count)]
        return fold(lambda x, y: apply(self.combine, x.dtype, x, y), parts)

    def merge(self, is_first: bool) -> Stage:
        (axes, index), copy = axes_over(self.total.shape), Var("copy", self.buffer.shape[0])
        offset = ravel(index, self.total.shape)
        value = reduce(self.combine, [copy], Load(self.buffer, self.offset(copy.index, offset)))
        store = Store(self.total, offset, value, None if is_first else self.combine)
        return Stage("merge", axes, (store,))

    def clear(self, start: Dim, count: Dim) -> Stage:
        axis = Var("i0", count * self.buffer.shape[1])
        offset = start * self.buffer.shape[1] + axis.index
        store = Store(self.buffer, offset, identity(self.combine, self.total.dtype))
        return Stage("clear", (axis,), (store,))


def share_sums(groups: list[Group], chooser: Chooser) -> list[Group]:
    users: _Users = {}
    for group in groups:
        for buffer in {buffer for stage in group.stages for buffer in stage.buffers}:
            users.setdefault(buffer, []).append(group)
    result = []
    for group in groups:
        result.append(group)
        if any(member.shared_sums() for member in group.members):
            result += [alone(stage, chooser) for stage in _share(group, users, chooser)]
    return [group for group in result if group.stages]


def _share(group: Group, users: _Users, chooser: Chooser) -> Iterator[Stage]:
    """Rewrite `group` and its neighbours in place, and give the stages that merge its sums."""
    stores = {store.buffer: store for member in group.members for store in member.shared_sums()}
    sums = [_shared_sum(store, group, users[total]) for total, store in stores.items()]
    outside = {x for stage in group.stages for x in stage.buffers if len(users.get(x, ())) != 1}
    passed = row_buffers(group.members, outside)
    # The question outlives the changes below, so it gets a group of its own.
    choice = chooser.ask(SharingQuestion(Group(group.rows, [*group.members]), sums, passed))
    group.sites += (chooser.trail[-1],)
    group.round_rows = choice.round_rows
    group.tasks = None if all(how.deferred for how in choice.sums) else choice.tasks
    for shared, how in zip(sums, choice.sums, strict=True):
        if how.deferred:
            _defer(group, shared, how)
    for shared, how in zip(sums, choice.sums, strict=True):
        count, total = how.copies if how.deferred else choice.tasks, shared.total
        if count == 1 and not how.slab:
            continue
        copies = _make_copies(shared.store, count, how.slab)
        _add_into(group, copies, TASK.index if count > 1 else 0)
        if shared.fill:
            shared.fill[0].members.remove(shared.fill[1])
        if how.deferred:
            group.before.append(copies.clear(0, count))
        else:
            group.setup.append(copies.clear(TASK.index, 1))
        if how.inline:
            _read_merged(users[total][users[total].index(group) + 1 :], copies)
        else:
            yield copies.merge(is_first=shared.fill is not None)


def _shared_sum(store: Store, group: Group, users: list[Group]) -> SharedSum:
    total, position = store.buffer, users.index(group)
    adders = [member for member in group.members if total in member.stage.written]
    fill = _fill(store, users[:position])
    later = [x for other in users[position + 1 :] for x in other.stages if total in x.buffers]
    only_read = total.role == "scratch" and not any(total in stage.written for stage in later)
    return SharedSum(store, adders, fill, later if fill and only_read else None)


def _fill(adding: Store, earlier: list[Group]) -> tuple[Group, Member] | None:
    total = adding.buffer
    found = [(g, m) for g in earlier for m in g.members if total in m.stage.buffers]
    if len(found) != 1 or any(group.deferred for group in earlier):
        return None
    assert adding.combine is not None
    stage = found[0][1].stage
    store, covered = stage.stores[0], product(axis.extent for axis in stage.axes)
    clears = store.is_plain and store.value is identity(adding.combine, total.dtype)
    return found[0] if clears and len(stage.stores) == 1 and covered == total.size else None


def _defer(group: Group, shared: SharedSum, how: Sum) -> None:
    """Neighbouring adders that give each owner the same elements share a region."""
    last: Hashable = None
    for member, owners in zip(shared.adders, how.deferred, strict=True):
        group.members.remove(member)
        stage, piece, division = _owned(member, owners)
        if division != last:
            owning = Owning(owners.pieces, owners.classes)
            group.deferred.append(Group(group.rows, [], how.copies, owning, sites=group.sites[-1:]))
        group.deferred[-1].members.append(Member(stage, member.row))
        group.deferred[-1].pieces.append(piece)
        last = division


def _owned(member: Member, owners: Owners) -> tuple[Stage, tuple[Var, Dim, Var] | None, Hashable]:
    """A stage for the current owner's rows, its piece, and what tells who owns an element."""
    stage, (store,) = member.stage, member.stage.stores
    places = coordinates(store.offset, store.buffer.shape)
    owning = Owning(owners.pieces, owners.classes)
    division: list[Hashable] = [owning]
    if owners.classes > 1:
        dimension = looked_up_dimension(store)
        assert dimension is not None
        pair = places[dimension] % owners.classes, owning.row_class.index
        ours = apply(
            "equal", dtypes.bool_, *(apply("cast", dtypes.int32, Position(x)) for x in pair)
        )
        guard = apply("and", dtypes.bool_, store.guard, ours)
        stage = replace(stage, stores=(replace(store, guard=guard),))
        division.append(dimension)
    piece = None
    if owners.axis is not None and owners.pieces > 1:
        axis, dimension = stage.axes[owners.axis], owned_axes(member)[owners.axis]
        width = ceiling_divide(axis.extent, owners.pieces * owners.granule) * owners.granule
        start = owning.piece.index * width
        extent = maximum(minimum(width, axis.extent - start), 0)
        piece = axis, start, Var(axis.name, extent)
        division += [dimension, places[dimension] - axis.index, width]
    return stage, piece, tuple(division)


def _make_copies(store: Store, count: int, slab: int | None) -> _Copies:
    total, size = store.buffer, store.buffer.size
    assert store.combine is not None
    if slab:
        size = product(total.shape[:-1]) * ceiling_divide(total.shape[-1], slab) * slab
    line = 2 * CACHE_LINE // total.dtype.itemsize  # processors fetch lines in pairs
    shape = (count, ceiling_divide(size, line) * line)
    buffer = Buffer(f"{total.name}_sums", total.dtype, shape, "workspace")
    return _Copies(total, buffer, store.combine, slab)


def _add_into(group: Group, copies: _Copies, task: Dim) -> None:
    def place(offset: Dim) -> tuple[Buffer, Dim]:
        return copies.buffer, copies.offset(task, offset)

    for part in (group, *group.deferred):
        part.members = [Member(x.moved({copies.total: place}), row) for x, row in part.members]


def _read_merged(readers: list[Group], copies: _Copies) -> None:
    rewriter = redirect(lambda buffer, at: copies.spelled(at) if buffer is copies.total else None)
    for group in readers:
        group.members = [
            Member(stage.rewritten(rewriter) if copies.total in stage.buffers else stage, row)
            for stage, row in group.members
        ]
