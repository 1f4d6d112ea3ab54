"""What a GPU prepares for loads by ids."""

from __future__ import annotations

import math

from tensorweld._core.index import Var
from tensorweld._schedule.access import loads_in, range_of
from tensorweld._schedule.apply.gpu.ends import EndsQuestion
from tensorweld._schedule.apply.gpu.grouping import GroupingQuestion
from tensorweld._schedule.apply.gpu.mapping import scattered_loads
from tensorweld._schedule.apply.gpu.transposes import TransposesQuestion
from tensorweld._schedule.choices import Ends, Grouping, Transposes
from tensorweld._schedule.policy.costs import footprint, iterations, usual
from tensorweld._schedule.target import WARP, GpuTarget
from tensorweld._stages.expression import Load, lookups, walk
from tensorweld._stages.stage import Stage

_REUSE = 8  # reads of each element, which repay copying it
_FEW_RESULTS = 64  # for a row; threads are better spent on its sums
_LEAST_SLOTS = 8  # fewer take no longer to walk than their end takes to find
_LEAST_COLUMNS = WARP  # that share one list, and so the work of finding its end
_WINDOW = 256  # rows, each of which is compared with all the others
_ROWS_FOR_AN_ID = 16  # in a window; with fewer, most workgroups would have rows that differ
_PICKED_BYTES = 16 << 10  # of weights for each row, which repay ordering the rows


def choose_transposes(question: TransposesQuestion, target: GpuTarget) -> Transposes:
    stage, found = question.stage, []
    for number, indices in question.options.items():
        load = stage.loads[number]
        axis, reads = _fastest_axis(stage, load)
        size = math.prod(usual(range_of(index)) for index in indices)
        if axis in indices and reads >= _REUSE * size and scattered_loads([load], axis):
            found.append((number, indices.index(axis)))
    return Transposes(tuple(found))


def _fastest_axis(stage: Stage, load: Load) -> tuple[Var | None, int]:
    """The axis in which the threads that make a load had best differ, and how often it is made."""
    last, reads = stage.axes[-1] if stage.axes else None, iterations(stage.axes)
    for total in (x for x in stage.reductions if load in loads_in(x)):
        terms, results = iterations(total.axes), iterations(stage.axes[1:])
        shared = terms >= max(WARP, 2 * results) and results <= _FEW_RESULTS
        return total.axes[-1] if shared and not _picks_along(
            load, total.axes
        ) else last, reads * terms
    return last, reads


def _picks_along(load: Load, axes: tuple[Var, ...]) -> bool:
    return any(not pick.variables.isdisjoint(axes) for pick in load.children)


def choose_grouping(question: GroupingQuestion, target: GpuTarget) -> Grouping:
    for number, pick in enumerate(question.picks):
        picked = sum(footprint(x) for x in question.stage.loads if pick in lookups(x.offset))
        if int(pick.size) * _ROWS_FOR_AN_ID <= _WINDOW and picked >= _PICKED_BYTES * int(pick.size):
            return Grouping(number, _WINDOW)
    return Grouping()


def choose_ends(question: EndsQuestion, target: GpuTarget) -> Ends:
    stage, found = question.stage, []
    for number, (_, axis, guard, lists) in enumerate(question.options):
        columns = iterations(x for x in stage.axes if x is not axis and x not in lists)
        reads_ids = any(isinstance(x, Load) and axis in x.variables for x in walk([guard]))
        if reads_ids and usual(axis.extent) >= _LEAST_SLOTS and columns >= _LEAST_COLUMNS:
            found.append(number)
    return Ends(tuple(found))
