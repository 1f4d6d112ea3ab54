"""Share a sum among threads without locks or atomics, and with the same bits on every run.

Each task adds into a copy of its own, and the copies are merged in order. Partial sums belong to
tasks and not to threads, so it does not matter which thread claims which. A sum too large to copy
is deferred: threads then own its columns, and all of them visit every row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce as fold

from tensorweld._core.index import Dim, Var, ceiling_divide, product, ravel
from tensorweld._schedule.apply.cpu.regions import Deferred, Group, Member, alone
from tensorweld._schedule.policy.costs import terms, usual, work
from tensorweld._schedule.policy.cpu.tiling import TASK_WORK
from tensorweld._schedule.steps import TASK, Target
from tensorweld._stages.expression import (
    Buffer,
    Load,
    Value,
    apply,
    identity,
    lookups,
    redirect,
    reduce,
)
from tensorweld._stages.stage import Stage, Store, axes_over, coordinates

_MOST_BYTES = 80 << 20  # for all the copies that one group makes
_INLINE_COPIES = 4  # so few are added up by whoever reads the sum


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

    def merged(self, offset: Dim) -> Value:
        count = int(self.buffer.shape[0])
        if count > _INLINE_COPIES:
            copy = Var("copy", count)
            return reduce(self.combine, [copy], Load(self.buffer, self.offset(copy.index, offset)))
        parts: list[Value] = [Load(self.buffer, self.offset(n, offset)) for n in range(count)]
        return fold(lambda x, y: apply(self.combine, x.dtype, x, y), parts)


def share_sums(groups: list[Group], target: Target) -> list[Group]:
    users: dict[Buffer, list[Group]] = {}
    for group in groups:
        for buffer in {buffer for stage in group.stages for buffer in stage.buffers}:
            users.setdefault(buffer, []).append(group)
    result = []
    for group in groups:
        result.append(group)
        if any(member.shared_sums() for member in group.members):
            result += [alone(stage, target) for stage in _share(group, users, target)]
    return [group for group in result if group.stages]


def _share(group: Group, users: dict[Buffer, list[Group]], target: Target) -> Iterator[Stage]:
    """Rewrite `group` and its neighbours in place, and give the stages that merge its sums."""
    sums = {store.buffer: store for member in group.members for store in member.shared_sums()}
    deferred = _defer(group, sums, target)
    size = sum(usual(buffer.bytes) for buffer in sums if buffer not in deferred)
    group.tasks = _task_count(group, size, target) if size else None
    for total, store in sums.items():
        assert store.combine is not None
        count, task = (1, 0) if total in deferred else (group.tasks or 1, TASK.index)
        position = users[total].index(group)
        fill = _fill(total, store.combine, users[total][:position])
        readers = _simple_readers(total, users[total][position + 1 :])
        inline = fill is not None and readers is not None and count <= _INLINE_COPIES
        slab = _slab(store, target)
        if count == 1 and not (inline and slab):
            continue
        copies = _make_copies(total, store.combine, count, slab)
        _add_into(group, copies, task)
        axis = Var("i0", copies.buffer.shape[1])
        start = identity(store.combine, total.dtype)
        clear = Store(copies.buffer, task * axis.extent + axis.index, start)
        if fill:
            fill[0].members.remove(fill[1])
        (group.before if total in deferred else group.setup).append(
            Stage("clear", (axis,), (clear,))
        )
        if inline:
            _read_merged(readers or [], copies)
        else:
            axes, index = axes_over(total.shape)
            offset = ravel(index, total.shape)
            merge = Store(total, offset, copies.merged(offset), None if fill else store.combine)
            yield Stage("merge", axes, (merge,))


def _defer(group: Group, sums: dict[Buffer, Store], target: Target) -> set[Buffer]:
    """Take out of `group` the sums that would cost more to copy than to compute."""
    deferred: set[Buffer] = set()
    budget = _MOST_BYTES
    for total in sorted(sums, key=lambda buffer: usual(buffer.bytes)):
        adders = [m for m in group.members if any(s.buffer is total for s in m.stage.stores)]
        size, count = usual(total.bytes), sum(terms(m.stage) for m in adders)
        sparse = size > target.second_cache and 2 * count < target.threads * usual(total.size)
        movable = all(len(member.stage.stores) == 1 for member in adders)
        if movable and target.threads > 1 and (sparse or size * target.threads > budget):
            deferred.add(total)
            group.deferred += [Deferred(*member, _column_axis(member)) for member in adders]
            group.members = [member for member in group.members if member not in adders]
        else:
            budget -= size * target.threads
    return deferred


def _column_axis(member: Member) -> Var | None:
    (store,) = member.stage.stores
    owned = [axis for axis in member.stage.axes if store.owned_along(axis)]
    return max(owned, key=lambda axis: usual(axis.extent), default=None)


def _task_count(group: Group, size: int, target: Target) -> int:
    """Spare tasks even out the threads' loads, but each has its own copies to clear and merge."""
    spare = 4 if size <= target.first_cache else 2 if size <= target.second_cache else 1
    each = (spare if target.threads <= 4 else 1) * target.task_factor
    wanted = 1 if target.threads == 1 else target.threads * each
    if isinstance(group.rows, int):
        wanted = min(wanted, group.rows, sum(work(m.stage) for m in group.members) // TASK_WORK)
    return max(1, min(wanted, _MOST_BYTES // size))


def _fill(total: Buffer, combine: str, earlier: list[Group]) -> tuple[Group, Member] | None:
    """The stage that clears `total`, if nothing else comes before the sum."""
    found = [(g, m) for g in earlier for m in g.members if total in m.stage.buffers]
    if len(found) != 1 or any(group.deferred for group in earlier):
        return None
    stage = found[0][1].stage
    store, covered = stage.stores[0], product(axis.extent for axis in stage.axes)
    clears = store.is_plain and store.value is identity(combine, total.dtype)
    return found[0] if clears and len(stage.stores) == 1 and covered == total.size else None


def _simple_readers(total: Buffer, later: list[Group]) -> list[Group] | None:
    """The groups that use `total`, if they only read it, and each element about once."""
    for stage in (stage for group in later for stage in group.stages if total in stage.buffers):
        if terms(stage) > 2 * usual(total.size) or any(
            store.buffer is total for store in stage.stores
        ):
            return None
    return later if total.role == "scratch" else None


def _slab(store: Store, target: Target) -> int | None:
    total, slab = store.buffer, target.slab_bytes // store.buffer.dtype.itemsize
    if not lookups(store.offset) or usual(total.bytes) <= target.second_cache // 4:
        return None
    width = total.shape[-1]
    return slab if len(total.shape) > 1 and isinstance(width, int) and width > slab else None


def _make_copies(total: Buffer, combine: str, count: int, slab: int | None) -> _Copies:
    size = total.size
    if slab:
        size = product(total.shape[:-1]) * ceiling_divide(total.shape[-1], slab) * slab
    line = 128 // total.dtype.itemsize  # tasks must not share a pair of cache lines
    shape = (count, ceiling_divide(size, line) * line)
    return _Copies(
        total, Buffer(f"{total.name}_sums", total.dtype, shape, "workspace"), combine, slab
    )


def _add_into(group: Group, copies: _Copies, task: Dim) -> None:
    def place(offset: Dim) -> tuple[Buffer, Dim]:
        return copies.buffer, copies.offset(task, offset)

    places = {copies.total: place}
    group.members = [Member(stage.moved(places), row) for stage, row in group.members]
    group.deferred = [x._replace(stage=x.stage.moved(places)) for x in group.deferred]


def _read_merged(readers: list[Group], copies: _Copies) -> None:
    rewriter = redirect(lambda buffer, at: copies.merged(at) if buffer is copies.total else None)
    for group in readers:
        group.members = [
            Member(stage.rewritten(rewriter) if copies.total in stage.buffers else stage, row)
            for stage, row in group.members
        ]
