"""Which stages share a GPU's kernels."""

from __future__ import annotations

from tensorweld._core.index import product
from tensorweld._schedule.apply.gpu.bundles import BundlesQuestion
from tensorweld._schedule.apply.gpu.chains import WaitingQuestion
from tensorweld._schedule.apply.gpu.holding import Held, HoldingQuestion
from tensorweld._schedule.apply.gpu.mapping import WorkgroupsQuestion
from tensorweld._schedule.apply.gpu.rows import (
    LinkQuestion,
    in_rows,
    needs_atomics,
    scatters_lists,
)
from tensorweld._schedule.choices import Bundles, Holding, Link, Waiting
from tensorweld._schedule.policy.costs import iterations, power_of_two, terms, usual
from tensorweld._schedule.policy.gpu.workgroups import choose_workgroups
from tensorweld._schedule.target import THREADS, WARP, GpuTarget
from tensorweld._stages.stage import Stage

_LEAST_ROWS = 512  # give every multiprocessor of a large GPU a few workgroups
_MOST_WORK = 1 << 19  # terms in a row, beyond which one workgroup would hold up the rest
_LEAST_ADDED = 2 * WARP  # elements that a row adds by atomics; on fewer they would queue
_ROUND_TRIP_BYTES = 16 << 20  # take as long to store and load as the host takes between calls
_ELEMENTS = 8 * THREADS  # in a workgroup's longest rows: two vectors for each thread
_AMPLE_BYTES = 36 << 10  # of workgroup memory, which lets several share a multiprocessor
_FETCHED_READS = 2  # of each element, which repay copying an input's rows
_MOST_PARTS, _REACH = 64, 2


def choose_link(question: LinkQuestion, target: GpuTarget) -> Link:
    stage = question.stage
    counts = range(1, len(stage.axes) + 1)
    axes = next((n for n in counts if iterations(stage.axes[:n]) >= _LEAST_ROWS), 0)
    if not axes or not question.allows(Link(axes)):
        return Link()
    if terms(stage) > _MOST_WORK * iterations(stage.axes[:axes]):
        return Link()
    if choose_workgroups(WorkgroupsQuestion(stage, False, target), target).tile:
        return Link()
    stage = in_rows(stage, axes)
    if not needs_atomics(stage) or scatters_lists(stage):
        return Link(axes)
    # Beside a scatter's many rows one more costs little, and saves storing what it is made from.
    is_row = len(stage.axes) == 2 and iterations(stage.axes[1:]) >= _LEAST_ADDED
    return Link(axes if is_row and question.scattered else 0)


def choose_waiting(question: WaitingQuestion, target: GpuTarget) -> Waiting:
    """A longer wait leaves the GPU less to do while the host prepares the next call."""
    return Waiting(sum(usual(buffer.bytes) for buffer in question.passed) >= _ROUND_TRIP_BYTES)


def choose_holding(question: HoldingQuestion, target: GpuTarget) -> Holding:
    stages, options = question.stages, question.options
    wanted = [n for n, x in enumerate(options) if not x.fetched or _is_reread(x, question)]
    rows = power_of_two(
        min(_ELEMENTS // max(map(_longest_row, stages)), iterations(stages[0].axes[:1]) // THREADS)
    )
    room = min(target.workgroup_bytes, _AMPLE_BYTES)
    while rows > 1 and question.memory(Holding(rows, tuple(wanted))) > room:
        rows //= 2
    # What must be stored anyway is given up first, and then what is largest.
    wanted.sort(key=lambda n: (options[n].fetched or options[n].exported, options[n].pitch))
    kept: list[int] = []
    for number in wanted:
        kept += [number] * question.allows(Holding(rows, (*kept, number)))
    return Holding(rows, tuple(sorted(kept)))


def _longest_row(stage: Stage) -> int:
    rows = [stage.axes[1:][-1:], *(total.axes for total in stage.reductions)]
    return max(map(iterations, rows))


def _is_reread(held: Held, question: HoldingQuestion) -> bool:
    """By several links, or by several warps of one."""
    reads = 0.0
    for stage in question.stages:
        for load in (x for x in stage.loads if x.buffer is held.buffer):
            loops = [*stage.axes[1:], *(x for total in stage.reductions for x in total.axes)]
            others = iterations(x for x in stage.axes[1:] if x not in load.variables)
            own = usual(product(x.extent for x in dict.fromkeys(loops) if x in load.variables))
            reads += own * max(others / WARP, 1)
    return held.pitch > 1 and reads >= _FETCHED_READS * held.pitch


def choose_bundles(question: BundlesQuestion, target: GpuTarget) -> Bundles:
    return Bundles(_MOST_PARTS, _REACH)
