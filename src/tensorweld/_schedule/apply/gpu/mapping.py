"""Lay one stage over a GPU's threads."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.index import LARGEST, Var, bounds, variables
from tensorweld._schedule.apply.gpu.races import trips
from tensorweld._schedule.choices import Workgroups
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._schedule.launches import Grid, Tiles, count
from tensorweld._schedule.target import THREADS, WORD, GpuTarget
from tensorweld._stages.canonical import form
from tensorweld._stages.expression import Apply, Load, Reduce, Rewriter, Value, walk
from tensorweld._stages.stage import Stage

SIDE = 16  # without tensor cores, a workgroup's threads form a square
CORES_TILE = (64, 16, 8)  # that of the warps' tensor cores, four down and two across
_PADDING, _CORES_PADDING = 4, 8
_SECTOR = 4  # neighbouring threads whose loads can share one transfer
_NEIGHBOUR = Var("neighbour", 2)

Sides = tuple[tuple[Var, ...], ...]


@dataclass(frozen=True, eq=False)
class WorkgroupsQuestion(StageQuestion[Workgroups]):
    kind = Workgroups

    atomic: bool
    target: GpuTarget
    chained: bool = False  # one workgroup does all of the stage

    @property
    def key(self) -> Hashable:
        return form(self.stage), self.atomic, self.chained

    @cached_property
    def sides(self) -> Sides | None:
        """The rows and the columns, if all the stage's reductions are products that tile alike."""
        totals = self.stage.reductions
        splits = {_sides(total, self.stage.axes) for total in totals}
        if len(splits) != 1 or len({total.dtype for total in totals}) != 1 or self.has_inner_loops:
            return None
        return None if self.chained else splits.pop()

    @property
    def has_halves(self) -> bool:
        """Whether all factors are bfloat16, which tensor cores multiply exactly."""
        totals = self.stage.reductions
        return self.target.bfloat16_cores and all(map(multiplies_bfloat16, totals))

    @property
    def has_inner_loops(self) -> bool:
        return any(trips(total.body) > 1 for total in self.stage.reductions)

    @property
    def is_too_long(self) -> bool:
        """Whether a sum may have more terms than one thread's loop may take."""
        lengths = (min(bounds(count(x.axes))[1], LARGEST) for x in self.stage.reductions)
        return any(length > self.target.most_trips for length in lengths)

    def allows(self, choice: Workgroups) -> bool:
        stage, lanes = self.stage, choice.lanes
        if choice.tile:
            return choice == Workgroups(tile=choice.tile, tensor_cores=choice.tensor_cores) and (
                self._allows_tile(choice.tile, choice.tensor_cores)
            )
        if choice.tensor_cores or lanes < 1 or THREADS % lanes or choice.copies < 1:
            return False
        if choice.unrolled != 1 and not self._allows_unrolling(choice.unrolled):
            return False
        if lanes > 1 or self.is_too_long:
            enough = lanes == THREADS or not self.is_too_long
            plain = choice == Workgroups(lanes, unrolled=choice.unrolled)
            return bool(stage.reductions) and enough and plain
        if choice.serial is not None:
            others = len(stage.axes) - (choice.copies > 1)
            if stage.reductions or choice.serial not in range(others):
                return False
            each = choice.copies * sum(trips(store.value) for store in stage.stores)
            if stage.axes[choice.serial].high * each >= self.target.most_trips:
                return False
        if choice.copies == 1:
            return not choice.adjacent
        last = stage.axes[-1].extent if stage.axes else 1
        fixed = isinstance(last, int) or choice.adjacent
        return fixed and last % choice.copies == 0 and not self.has_inner_loops

    def _allows_unrolling(self, terms: int) -> bool:
        lengths = [total.axes[-1].extent for total in self.stage.reductions]
        return terms > 1 and bool(lengths) and all(length % terms == 0 for length in lengths)

    def _allows_tile(self, tile: tuple[int, int, int], tensor_cores: bool) -> bool:
        height, width, depth = tile
        if not self.sides or min(tile) < 1:
            return False
        dtype = self.stage.reductions[0].dtype
        may_round = self.target.tensor_cores and dtype == dtypes.float32
        if tensor_cores and not (may_round or self.has_halves):
            return False
        if any(
            n % unit
            for n, unit in zip(tile, CORES_TILE if tensor_cores else (SIDE, SIDE, 1), strict=True)
        ):
            return False
        held = depth * (height + width + 2 * padding(tensor_cores)) * max(dtype.itemsize, WORD)
        whole = not any(n * depth % THREADS for n in (height, width))
        return whole and held <= self.target.workgroup_bytes


def padding(tensor_cores: bool) -> int:
    """After a term's row in workgroup memory, so that the terms fall in different banks."""
    return _CORES_PADDING if tensor_cores else _PADDING


def multiplies_bfloat16(total: Reduce) -> bool:
    def is_widened(x: Value) -> bool:
        return isinstance(x, Apply) and x.name == "cast" and dtypes.is_bfloat16(x.operands[0].dtype)

    return total.dtype == dtypes.float32 and all(map(is_widened, total.body.operands))


def nest_of(question: WorkgroupsQuestion, choice: Workgroups) -> Grid | Tiles:
    stage, atomic = question.stage, question.atomic
    if choice.tile and question.sides:
        rows, columns = question.sides
        halves = choice.tensor_cores and question.has_halves
        return Tiles(stage, atomic, rows, columns, *choice.tile, choice.tensor_cores, halves)
    serial = () if choice.serial is None else (stage.axes[choice.serial],)
    stage = _written_out(stage, choice.copies, choice.adjacent)
    return Grid(stage, atomic, choice.lanes, serial, choice.unrolled, choice.copies)


class Mapper(NamedTuple):
    target: GpuTarget
    chooser: Chooser

    def mapped(self, stage: Stage, atomic: bool = False, chained: bool = False) -> Grid | Tiles:
        question = WorkgroupsQuestion(stage, atomic, self.target, chained)
        return nest_of(question, self.chooser.ask(question))


def _written_out(stage: Stage, count: int, adjacent: bool) -> Stage:
    """Give a thread several columns, which then share whatever does not depend on the column."""
    if count == 1:
        return stage
    last = stage.axes[-1]
    part = Var(last.name, last.extent // count)
    step, start = (1, part.index * count) if adjacent else (part.extent, part.index)
    copies = [Rewriter({last: start + n * step}) for n in range(count)]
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
