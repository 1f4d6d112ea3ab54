"""Cut a group's rows into tasks and tiles. What only passes rows along then holds one tile."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from tensorweld._core.index import Dim, Var, bounds, ceiling_divide, maximum, minimum, ravel
from tensorweld._schedule.access import row_dimension
from tensorweld._schedule.apply.cpu.regions import Group, Member
from tensorweld._schedule.choices import WHOLE_CHUNK, Pitch, Tiles
from tensorweld._schedule.chooser import Chooser, Question
from tensorweld._schedule.steps import Length, Tiling
from tensorweld._stages.expression import Buffer, Rewriter
from tensorweld._stages.stage import Relocation, Stage, coordinates, same_offset

Short = dict[Buffer, tuple[int, Buffer]]  # the row dimension, and a buffer for a few rows


@dataclass(frozen=True, eq=False)
class TilesQuestion(Question[Tiles]):
    kind = Tiles

    group: Group
    passed: dict[Buffer, int]  # the buffers that will hold one tile, with their row dimensions

    @property
    def key(self) -> Hashable:
        used = (buffer for stage in self.group.stages for buffer in stage.buffers)
        held = tuple(buffer in self.passed for buffer in used)
        return self.group.key, self.group.tasks, self.group.owning, held

    @property
    def subject(self) -> str:
        return self.group.name

    def allows(self, choice: Tiles) -> bool:
        cuts, tasks = choice.cuts, self.group.tasks
        if (
            min(choice.rows, choice.tasks, choice.granule, choice.least, choice.ample, len(cuts))
            < 1
        ):
            return False
        if choice.rows % choice.granule or choice.tasks % len(cuts):
            return False
        if cuts[0] or [*cuts, WHOLE_CHUNK] != sorted({*cuts, WHOLE_CHUNK}):
            return False
        aligned = choice.rows == choice.granule and len(cuts) == 1  # then tiles can be numbered
        if choice.shelved and not (aligned and self.group.owning.pieces > 1):
            return False
        rows = self.group.rows
        divides = isinstance(rows, int) and rows % choice.rows == 0 and not self.passed
        return tasks in (None, choice.tasks) and (divides or not choice.streams)


def tiling_of(group: Group, choice: Tiles, threads: int) -> Tiling:
    rows, granule, cuts = group.rows, choice.granule, choice.cuts
    share = ceiling_divide(rows, threads * granule)
    least = maximum(minimum(share, choice.ample), choice.least)
    chunk = maximum(ceiling_divide(rows, choice.tasks // len(cuts) * granule), least) * granule
    tasks = choice.tasks if group.tasks or len(cuts) > 1 else ceiling_divide(rows, chunk)
    tile = max(min(choice.rows, bounds(chunk)[1]), granule)
    if isinstance(chunk, int) and isinstance(rows, int) and len(cuts) == 1:
        chunk = min(chunk, ceiling_divide(rows, granule) * granule)
        tile = ceiling_divide(chunk, ceiling_divide(chunk, tile) * granule) * granule  # equal ones
        if tile >= rows or (rows % tile == 0 and chunk % tile == 0):
            length = min(tile, rows)
            return Tiling(rows, tasks, chunk, tile, granule, length, cuts, group.owning)
    unit = granule if rows % granule == 0 else 1  # then no tile ends inside a vector
    symbol = Length("rows", min(tile, bounds(rows)[1]) // unit)
    return Tiling(rows, tasks, chunk, tile, granule, symbol.index * unit, cuts, group.owning)


def in_long_streams(member: Member, count: int) -> Member:
    """Take each `count` rows from far apart, so that each goes on where the last tile's ended."""
    stage, row = member
    assert row is not None
    spread = row.index % count * (row.extent // count) + row.index // count
    return Member(stage.rewritten(Rewriter({row: spread})), row)


def row_buffers(members: Sequence[Member], outside: Container[Buffer]) -> dict[Buffer, int]:
    """The scratch buffers that only pass rows between `members`, with their row dimensions."""
    found: dict[Buffer, set[int | None]] = defaultdict(set)
    for stage, row in members:
        for access in stage.accesses:
            if access.buffer.role == "scratch" and access.buffer not in outside:
                found[access.buffer].add(row_dimension(access, row) if row else None)
    single = {buffer: seen.pop() for buffer, seen in found.items() if len(seen) == 1}
    return {buffer: dimension for buffer, dimension in single.items() if dimension is not None}


@dataclass(frozen=True, eq=False)
class PitchQuestion(Question[Pitch]):
    kind = Pitch

    width: int
    itemsize: int

    @property
    def key(self) -> Hashable:
        return self.width, self.itemsize

    @property
    def subject(self) -> str:
        return f"rows of {self.width * self.itemsize} bytes"

    def allows(self, choice: Pitch) -> bool:
        return choice.padding >= 0


def shortened(passed: dict[Buffer, int], rows: int, per_thread: bool, chooser: Chooser) -> Short:
    """For each of `passed`, a buffer that holds so many `rows`."""
    found = {}
    for old, dimension in passed.items():
        shape = [*old.shape[:dimension], rows, *old.shape[dimension + 1 :]]
        if dimension < len(shape) - 1 and isinstance(width := shape[-1], int):
            shape[-1] = width + chooser.ask(PitchQuestion(width, old.dtype.itemsize)).padding
        found[old] = dimension, Buffer(old.name, old.dtype, tuple(shape), "scratch", per_thread)
    return found


def restricted(member: Member, start: Dim, length: Dim, short: Short) -> Member:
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


def successors(stages: Sequence[Stage], held: Container[Buffer]) -> dict[Buffer, Buffer]:
    """Those of `held` that can be written over another which dies in making them, with that one."""
    writers = Counter(buffer for stage in stages for buffer in stage.written)
    last = {buffer: stage for stage in stages for buffer in stage.buffers}
    homes: dict[Buffer, Buffer] = {}
    for stage in (stage for stage in stages if not stage.reductions):
        dying = [x for x in stage.buffers if x in held and last[x] is stage]
        dying = [x for x in dying if x not in stage.written]
        for new in (x for x in stage.buffers if x in stage.written and x in held):
            stores = [store for store in stage.stores if store.buffer is new]
            if writers[new] > 1 or not all(store.is_plain for store in stores):
                continue
            for old in dying:
                # Then each iteration overwrites only what it has itself just read.
                read = {load.offset for load in stage.loads if load.buffer is old}
                alike = (old.dtype, old.shape) == (new.dtype, new.shape)
                if alike and read <= {store.offset for store in stores}:
                    homes[new] = homes.get(old, old)
                    dying.remove(old)
                    break
    return homes


def in_place(members: Sequence[Member], short: Short) -> list[Member]:
    """Write each buffer over one that dies in making it, so that less has to stay in cache."""
    held = {buffer for _, buffer in short.values()}
    homes = successors([member.stage for member in members], held)
    moves = {new: same_offset(old) for new, old in homes.items()}
    return [Member(stage.moved(moves), row) for stage, row in members]
