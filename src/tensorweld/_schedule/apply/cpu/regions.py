"""Gather stages into groups that can run together, one tile of rows at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorweld._core.index import Dim, Var, ravel
from tensorweld._schedule.policy.costs import footprint, usual
from tensorweld._schedule.steps import Target
from tensorweld._stages.expression import Buffer, Load, Rewriter, walk
from tensorweld._stages.stage import Conflict, Relocation, Stage, Store, conflicts, coordinates


class Member(NamedTuple):
    stage: Stage
    row: Var | None  # the axis that is cut into tiles and shared among threads

    def shared_sums(self) -> list[Store]:
        """The stores to which several tiles add."""
        return [s for s in self.stage.stores if self.row and not s.owned_along(self.row)]


class Deferred(NamedTuple):
    """A sum over rows that is too large for each task to have a copy."""

    stage: Stage
    row: Var | None
    column: Var | None  # the axis that is shared among threads instead


@dataclass(eq=False)
class Group:
    rows: Dim
    members: list[Member]
    tasks: int | None = None  # fixed, if each task keeps partial sums of its own
    setup: list[Stage] = field(default_factory=list)  # runs at the start of each task
    before: list[Stage] = field(default_factory=list)  # runs once
    deferred: list[Deferred] = field(default_factory=list)

    @property
    def stages(self) -> list[Stage]:
        return [part.stage for parts in (self.members, self.deferred) for part in parts]


def alone(stage: Stage, target: Target) -> Group:
    row = row_axis(stage, target)
    return Group(row.extent if row else 1, [Member(stage, row)])


def form_groups(stages: Sequence[Stage], target: Target) -> list[Group]:
    """Stages on one level need nothing from each other but rows of the same tile."""
    rows: dict[Stage, Var | None] = {}
    gaps: dict[Stage, dict[Stage, int]] = {stage: {} for stage in stages}
    for stage, ties in conflicts(stages).items():
        rows[stage] = row_axis(stage, target, _inherited_row(stage, ties, rows, target))
        for tie in ties:
            gap = 0 if _same_tile(tie, rows[tie.stage], rows[stage]) else 1
            gaps[stage][tie.stage] = max(gap, gaps[stage].get(tie.stage, 0))
    level = dict.fromkeys(stages, 0)
    for stage in reversed(stages):  # as late as possible, which is next to the readers
        for earlier, gap in gaps[stage].items():
            level[earlier] = min(level[earlier], level[stage] - gap)
    for stage in stages:  # but a stage that can take its rows from a tile should do so
        if any(not gap and earlier.loads for earlier, gap in gaps[stage].items()):
            # A fill waits for nothing, so it makes way.
            fills = {x: gap for x, gap in gaps[stage].items() if not (x.loads or gaps[x])}
            level[stage] = max(level[x] + gap for x, gap in gaps[stage].items() if x not in fills)
            for fill, gap in fills.items():
                level[fill] = min(level[fill], level[stage] - gap)
    groups: dict[tuple[int, Dim], list[Member]] = defaultdict(list)
    for stage in sorted(stages, key=level.__getitem__):
        row = rows[stage]
        groups[level[stage], row.extent if row else 1].append(Member(stage, row))
    return [Group(size, members) for (_, size), members in groups.items()]


def _inherited_row(
    stage: Stage, ties: Sequence[Conflict], rows: dict[Stage, Var | None], target: Target
) -> Var | None:
    """The axis along which the largest intermediate that `stage` reads was computed."""
    reads = [(footprint(tie.later), n) for n, tie in enumerate(ties) if isinstance(tie.later, Load)]
    size, position = max(reads, default=(0, 0))
    if size < target.second_cache // 4 or size < max(map(footprint, stage.stores)):
        return None
    producer, _, _ = tie = ties[position]
    found = (axis for axis in _shareable(stage) if _same_tile(tie, rows[producer], axis))
    return next(found, None)


def _shareable(stage: Stage) -> list[Var]:
    return [a for a in stage.axes if all(s.combine or s.owned_along(a) for s in stage.stores)]


def row_axis(stage: Stage, target: Target, inherited: Var | None = None) -> Var | None:
    axes = _shareable(stage)
    if not axes:
        return None
    if growing := [axis for axis in axes if not isinstance(axis.extent, int)]:
        return inherited if inherited in growing else growing[0]
    enough = [axis for axis in axes if usual(axis.extent) >= 2 * target.threads]
    first = enough[0] if enough else max(axes, key=lambda axis: usual(axis.extent))
    passed_on = max((footprint(s) for s in stage.stores if s.buffer.role == "scratch"), default=0)
    if inherited in enough:
        first = inherited
    elif passed_on // usual(first.extent) > target.second_cache:
        # Even one row would be a large tile, as one head is of attention's scores.
        return max(enough[:-1] or [first], key=lambda axis: usual(axis.extent))

    def read_by_every_tile(axis: Var) -> int:
        inner = walk(reduction.body for reduction in stage.reductions)
        return sum(footprint(x) for x in inner if isinstance(x, Load) and axis not in x.variables)

    handed_over = max((footprint(x) for x in stage.loads if first in x.variables), default=0)
    if enough and read_by_every_tile(first) > max(target.second_cache, handed_over):
        return min(enough, key=read_by_every_tile)
    return first


def row_dimension(access: Load | Store, row: Var) -> int | None:
    """The dimension of its buffer at which an access takes exactly the current row."""
    places = coordinates(access.offset, access.buffer.shape)
    return places.index(row.index) if row.index in places else None


def _same_tile(tie: Conflict, first: Var | None, second: Var | None) -> bool:
    """Whether the later access can run as soon as the earlier has done the same tile."""
    _, earlier, later = tie
    if later is None or isinstance(earlier, Load):
        return False
    if first is None or second is None:
        return first is second
    if first.extent != second.extent:
        return False
    shared = [
        isinstance(x, Store) and not x.owned_along(row)
        for x, row in ((earlier, first), (later, second))
    ]
    if all(shared):  # both add to the task's own copy
        return True
    dimension = row_dimension(earlier, first)
    return dimension is not None and dimension == row_dimension(later, second)


def row_buffers(members: Sequence[Member], outside: set[Buffer]) -> dict[Buffer, int]:
    """The scratch buffers that only pass rows between `members`, with their row dimensions."""
    found: dict[Buffer, set[int | None]] = defaultdict(set)
    for stage, row in members:
        for access in stage.accesses:
            if access.buffer.role == "scratch" and access.buffer not in outside:
                found[access.buffer].add(row_dimension(access, row) if row else None)
    single = {buffer: seen.pop() for buffer, seen in found.items() if len(seen) == 1}
    return {buffer: dimension for buffer, dimension in single.items() if dimension is not None}


def shortened(buffer: Buffer, dimension: int, rows: Dim, per_thread: bool) -> Buffer:
    """A buffer for some of the rows, padded so that they are aligned and spread over the cache."""
    shape = [*buffer.shape[:dimension], rows, *buffer.shape[dimension + 1 :]]
    size, width = buffer.dtype.itemsize, shape[-1]
    if dimension < len(shape) - 1 and isinstance(width, int) and width * size > 512:
        padded = -(-width * size // 64) * 64
        shape[-1] = (padded + 256 * (padded % 512 == 0)) // size
    return Buffer(buffer.name, buffer.dtype, tuple(shape), "scratch", per_thread)


def restricted(
    member: Member, start: Dim, length: Dim, short: dict[Buffer, tuple[int, Buffer]]
) -> Member:
    """`member` for `length` rows from `start`. The `short` buffers hold only those rows."""
    stage, row = member
    assert row is not None
    part = Var(row.name + "'", length)

    def relocation(old: Buffer, dimension: int, new: Buffer) -> Relocation:
        def place(offset: Dim) -> tuple[Buffer, Dim]:
            index = list(coordinates(offset, old.shape))
            index[dimension] = part.index
            return new, ravel(index, new.shape)

        return place

    stage = stage.moved(
        {old: relocation(old, *short[old]) for old in stage.buffers if old in short}
    )
    axes = [part if axis is row else axis for axis in stage.axes]
    return Member(stage.rewritten(Rewriter({row: start + part.index}), axes), part)
