"""Lay one stage over a GPU's threads."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.index import Var, bounds, variables
from tensorweld._schedule.apply.gpu.races import trips
from tensorweld._schedule.choices import Workgroups
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._schedule.launches import Grid, Launch, Tiles, count
from tensorweld._schedule.target import MOST_TRIPS, THREADS, WORKGROUP_BYTES, GpuTarget
from tensorweld._stages.canonical import form
from tensorweld._stages.expression import Apply, Load, Reduce, Rewriter, Value, walk
from tensorweld._stages.stage import Stage

SIDE = 16  # without tensor cores, a workgroup's threads form a square
PADDING = 4  # after a term's row in workgroup memory, so that the terms fall in different banks
CORES_TILE = (64, 16, 8)  # that of the warps' tensor cores, four down and two across
_SECTOR = 4  # neighbouring threads whose loads can share one transfer
_NEIGHBOUR = Var("neighbour", 2)

Sides = tuple[tuple[Var, ...], ...]


@dataclass(frozen=True, eq=False)
class WorkgroupsQuestion(StageQuestion[Workgroups]):
    kind = Workgroups

    atomic: bool
    target: GpuTarget

    @property
    def key(self) -> Hashable:
        return form(self.stage), self.atomic

    @cached_property
    def sides(self) -> Sides | None:
        """The rows and the columns, if all the stage's reductions are products that tile alike."""
        totals = self.stage.reductions
        splits = {_sides(total, self.stage.axes) for total in totals}
        if len(splits) != 1 or len({total.dtype for total in totals}) != 1 or self.has_inner_loops:
            return None
        return splits.pop()

    @property
    def has_inner_loops(self) -> bool:
        return any(trips(total.body) > 1 for total in self.stage.reductions)

    @property
    def is_too_long(self) -> bool:
        """Whether a sum may have more terms than one thread's loop may take."""
        return any(bounds(count(total.axes))[1] > MOST_TRIPS for total in self.stage.reductions)

    def allows(self, choice: Workgroups) -> bool:
        stage, lanes = self.stage, choice.lanes
        if choice.tile:
            return choice == Workgroups(tile=choice.tile, tensor_cores=choice.tensor_cores) and (
                self._allows_tile(choice.tile, choice.tensor_cores)
            )
        if choice.tensor_cores or lanes < 1 or THREADS % lanes or choice.copies < 1:
            return False
        if lanes > 1 or self.is_too_long:
            enough = lanes == THREADS or not self.is_too_long
            return bool(stage.reductions) and enough and choice == Workgroups(lanes)
        if choice.serial is not None:
            others = len(stage.axes) - (choice.copies > 1)
            if stage.reductions or choice.serial not in range(others):
                return False
            each = choice.copies * sum(trips(store.value) for store in stage.stores)
            if stage.axes[choice.serial].high * each >= MOST_TRIPS:
                return False
        last = stage.axes[-1].extent if stage.axes else 1
        divides = isinstance(last, int) and last % choice.copies == 0
        return choice.copies == 1 or (divides and not self.has_inner_loops)

    def _allows_tile(self, tile: tuple[int, int, int], tensor_cores: bool) -> bool:
        height, width, depth = tile
        if not self.sides or min(tile) < 1:
            return False
        dtype = self.stage.reductions[0].dtype
        if tensor_cores and not (self.target.tensor_cores and dtype == dtypes.float32):
            return False
        if any(
            n % unit
            for n, unit in zip(tile, CORES_TILE if tensor_cores else (SIDE, SIDE, 1), strict=True)
        ):
            return False
        held = depth * (height + width + 2 * PADDING) * dtype.itemsize
        return held <= WORKGROUP_BYTES and not any(n * depth % THREADS for n in (height, width))


def launch_of(question: WorkgroupsQuestion, choice: Workgroups) -> Launch:
    stage, atomic = question.stage, question.atomic
    if choice.tile and question.sides:
        rows, columns = question.sides
        return Tiles(stage, atomic, rows, columns, *choice.tile, choice.tensor_cores)
    serial = () if choice.serial is None else (stage.axes[choice.serial],)
    return Grid(_unrolled(stage, choice.copies), atomic, choice.lanes, serial)


class Mapper(NamedTuple):
    target: GpuTarget
    chooser: Chooser

    def mapped(self, stage: Stage, atomic: bool = False) -> Launch:
        question = WorkgroupsQuestion(stage, atomic, self.target)
        return launch_of(question, self.chooser.ask(question))


def _unrolled(stage: Stage, count: int) -> Stage:
    """Give a thread several columns, which then share whatever does not depend on the column."""
    if count == 1:
        return stage
    last = stage.axes[-1]
    part = Var(last.name, last.extent // count)
    copies = [Rewriter({last: part.index + n * part.extent}) for n in range(count)]
    stores = tuple(store.rewritten(copy) for copy in copies for store in stage.stores)
    return replace(stage, axes=(*stage.axes[:-1], part), stores=stores)


def scattered_loads(values: Iterable[Value], axis: Var) -> int:
    """How many loads would not be coalesced if neighbouring threads differed in `axis`."""
    shift = Rewriter({axis: _SECTOR * Var("run", axis.high + 2).index + _NEIGHBOUR.index})
    steps = []
    for load in (item for item in walk(values) if isinstance(item, Load)):
        offset = shift.dim(load.offset)
        steps.append(Rewriter({_NEIGHBOUR: 1}).dim(offset) - Rewriter({_NEIGHBOUR: 0}).dim(offset))
    return sum(step not in (-1, 0, 1) for step in steps)


def factors(total: Reduce, columns: Sequence[Var]) -> tuple[Value, Value]:
    """The factor that is the same in every column, and then the other."""
    first, second = total.body.operands
    return (first, second) if first.variables.isdisjoint(columns) else (second, first)


def _sides(total: Reduce, axes: Sequence[Var]) -> Sides | None:
    """The axes of one factor alone, and of the other. The second has the later axis."""
    body = total.body
    if total.combine != "add" or not isinstance(body, Apply) or body.name != "multiply":
        return None
    left, right = (x.variables for x in body.operands)
    free = [a for a in axes if a not in variables(count(total.axes))]
    sides = [tuple(a for a in free if a in x - y) for x, y in ((left, right), (right, left))]
    return tuple(sorted(sides, key=lambda side: axes.index(side[-1]))) if all(sides) else None
