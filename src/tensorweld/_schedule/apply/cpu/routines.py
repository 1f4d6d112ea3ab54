"""Share the lines of a running total or a sort among threads."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from tensorweld import _ops as ops
from tensorweld._core.dtypes import int64
from tensorweld._core.index import Dim, ceiling_divide, maximum, minimum, product, ravel
from tensorweld._schedule.choices import Lines
from tensorweld._schedule.chooser import Chooser, Question
from tensorweld._schedule.steps import (
    RANGE_FIELDS,
    SORT_ROOM,
    SORT_STACK,
    Length,
    Region,
    Routine,
    Tiling,
)
from tensorweld._stages.canonical import spelled
from tensorweld._stages.expression import Apply, Buffer, Load
from tensorweld._stages.flow import Pass
from tensorweld._stages.stage import Stage, Store, axes_over


@dataclass(frozen=True, eq=False)
class LinesQuestion(Question[Lines]):
    kind = Lines

    name: str
    shape: tuple[Dim, Dim, Dim]  # the lines run along the middle
    itemsize: int

    @property
    def key(self) -> Hashable:
        return self.name, tuple(map(spelled, self.shape)), self.itemsize

    @property
    def subject(self) -> str:
        return self.name

    @property
    def sorts(self) -> bool:
        return self.name == ops.SortKeys.name

    def allows(self, choice: Lines) -> bool:
        halvings = range(8 + 1 if self.sorts else 1)
        return min(choice.tasks, choice.least, choice.columns) > 0 and choice.halvings in halvings


def routine_regions(step: Pass, chooser: Chooser) -> Iterator[Region]:
    node, op = step.node, step.node.op
    axis = op.axis if isinstance(op, ops.Running) else node.rank - 1
    shape = product(node.shape[:axis]), node.shape[axis], product(node.shape[axis + 1 :])
    question = LinesQuestion(op.name, shape, node.dtype.itemsize)
    choice, (lines, length, width) = chooser.ask(question), shape
    axes, index = axes_over(shape)
    offset = ravel(index, shape)
    value = Apply(op.name, node.dtype, *(Load(x, offset) for x in step.inputs or [step.output]))
    stage = Stage(op.name, axes, (Store(step.output, offset, value),))
    routine = Routine(stage, op, shape, [*step.inputs, step.output], sites=(chooser.trail[-1],))
    if not question.sorts:
        rows = lines * ceiling_divide(width, choice.columns)
        each = length * minimum(width, choice.columns)
        yield _region(replace(routine, columns=choice.columns), rows, each, choice)
        return
    room = Buffer("room", node.dtype, (SORT_ROOM,), "workspace", True)
    stack = Buffer("stack", int64, (SORT_STACK, RANGE_FIELDS), "workspace", True)
    ranges = Buffer("ranges", int64, (lines, 2 << choice.halvings, RANGE_FIELDS), "workspace")
    buffers = [step.output, room, stack, *([ranges] if choice.halvings else [])]
    for level in range(choice.halvings + 1):
        part = replace(routine, operands=buffers, level=level, levels=choice.halvings)
        yield _region(part, lines * (1 << level), length // (1 << level), choice)


def _region(routine: Routine, rows: Dim, each: Dim, choice: Lines) -> Region:
    """`each` is the number of elements in one of the `rows`."""
    least = ceiling_divide(choice.least, maximum(each, 1))
    chunk = maximum(ceiling_divide(rows, choice.tasks), least)
    tile = least if isinstance(least, int) else 1
    length = Length("rows", tile).index
    tiling = Tiling(rows, ceiling_divide(rows, chunk), chunk, tile, 1, length)
    return Region(tiling, (), (replace(routine, rows=length),))
