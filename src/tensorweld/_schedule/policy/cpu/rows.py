"""Which axis of a stage is cut into tiles and shared among threads."""

from __future__ import annotations

from tensorweld._core.index import Var
from tensorweld._schedule.apply.cpu.regions import RowsQuestion
from tensorweld._schedule.choices import Rows
from tensorweld._schedule.policy.costs import footprint, is_guessed, iterations, usual
from tensorweld._schedule.policy.cpu.units import LAST_CACHE, noticed_bytes
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.expression import Load, walk

_ROWS_FOR_A_THREAD = 2  # with fewer, an odd one out would leave the other threads waiting long
# For one row of each thread. Whole rows that stay in the last cache beat tiles across all of them,
# which need partial sums.
_ROWS_BYTES = LAST_CACHE
# Tiles that add to a result need copies of it, which are cleared, read again and merged. That is
# worth it if an operand so many times its size then need not be stored whole.
_OPERAND_OVER_RESULT = 4


def choose_rows(question: RowsQuestion, target: CpuTarget) -> Rows:
    options, fitting = question.options, _fitting(question, target)
    own = {axis: rows for rows, axis in options.items() if rows.total is None}
    inherited = next((options[rows] for rows in fitting if rows.total is None), None)
    if fitting and inherited is None and _pays_to_add(question, fitting[0]):
        return fitting[0]
    return own[_row_axis(question, list(own), inherited, target)] if own else Rows()


def _fitting(question: RowsQuestion, target: CpuTarget) -> tuple[Rows, ...]:
    """The rows along which the largest intermediate that the stage reads was computed."""
    stage = question.stage
    reads = [(footprint(stage.loads[feed.load]), n) for n, feed in enumerate(question.feeds)]
    size, position = max(reads, default=(0, 0))
    if size < noticed_bytes(target) or size < max(map(footprint, stage.stores)):
        return ()
    return question.feeds[position].rows


def _pays_to_add(question: RowsQuestion, rows: Rows) -> bool:
    stage = question.stage
    assert rows.total is not None
    total = stage.reductions[rows.total]
    result = iterations(x for x in stage.axes if x in total.variables) * total.dtype.itemsize
    operand = max(footprint(stage.loads[feed.load]) for feed in question.feeds)
    return operand >= max(_OPERAND_OVER_RESULT * result, LAST_CACHE)


def _row_axis(
    question: RowsQuestion, axes: list[Var], inherited: Var | None, target: CpuTarget
) -> Var:
    stage = question.stage
    if growing := [axis for axis in axes if is_guessed(axis.extent)]:
        return inherited if inherited in growing else growing[0]
    enough = [axis for axis in axes if usual(axis.extent) >= _ROWS_FOR_A_THREAD * target.threads]
    first = enough[0] if enough else max(axes, key=lambda axis: usual(axis.extent))
    passed_on = max((footprint(s) for s in stage.stores if s.buffer.role == "scratch"), default=0)
    if inherited in enough:
        first = inherited
    elif passed_on // usual(first.extent) > max(target.second_cache, _ROWS_BYTES // target.threads):
        # Even one row would be a large tile, as one head is of long attention's scores.
        return max(enough[:-1] or [first], key=lambda axis: usual(axis.extent))

    def read_by_every_tile(axis: Var) -> int:
        inner = walk(reduction.body for reduction in stage.reductions)
        return sum(footprint(x) for x in inner if isinstance(x, Load) and axis not in x.variables)

    handed_over = max((footprint(x) for x in stage.loads if first in x.variables), default=0)
    if enough and read_by_every_tile(first) > max(target.second_cache, handed_over):
        return min(enough, key=read_by_every_tile)
    return first
