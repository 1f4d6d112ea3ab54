"""How the lines of a running total or a sort are shared among threads."""

from __future__ import annotations

from tensorweld._core.index import bounds
from tensorweld._schedule.apply.cpu.routines import LinesQuestion
from tensorweld._schedule.choices import Lines
from tensorweld._schedule.policy.cpu.units import TASK_WORK
from tensorweld._schedule.target import CpuTarget

_TASKS_FOR_A_THREAD = 4  # pieces of a line are never equal
_RUNNING_STEPS, _SORTING_STEPS = 3, 10  # what an element costs, in scalar operations
_STRIP_BYTES = 4096  # of neighbouring lines; the row before then stays in the first cache
_MOST_HALVINGS = 8


def choose_lines(question: LinesQuestion, target: CpuTarget) -> Lines:
    tasks = 1 if target.threads == 1 else _TASKS_FOR_A_THREAD * target.threads
    if not question.sorts:
        return Lines(tasks, TASK_WORK // _RUNNING_STEPS, _STRIP_BYTES // question.itemsize)
    lines, length = (bounds(size)[1] for size in question.shape[:2])
    least = TASK_WORK // _SORTING_STEPS
    pieces = min(tasks // max(lines, 1), length // least)
    return Lines(tasks, least, halvings=min(max(pieces.bit_length() - 1, 0), _MOST_HALVINGS))
