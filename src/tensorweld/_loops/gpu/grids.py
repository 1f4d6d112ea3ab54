"""Generate a `Grid`: elementwise work, gathers, scatters and reductions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce

from tensorweld._core.index import Var
from tensorweld._loops.arithmetic import compute
from tensorweld._loops.emitter import least
from tensorweld._loops.gpu.values import ThreadEmitter
from tensorweld._loops.ir import Register
from tensorweld._schedule.launches import Grid, count
from tensorweld._schedule.target import THREADS
from tensorweld._stages.expression import Reduce, identity

_RADIX = 8  # partial sums that a thread joins between two barriers


def generate_grid(emitter: ThreadEmitter, grid: Grid) -> None:
    builder, stage = emitter.builder, grid.stage
    row, lane = builder.split(builder.thread, grid.lanes)
    position, total = (
        builder.group * (THREADS // grid.lanes) + row,
        emitter.dim(count(grid.parallel)),
    )
    active = emitter.allowed(stage, position < total)
    if grid.lanes > 1:  # idle threads repeat the last iteration, since all must reach the barriers
        emitter.place(grid.parallel, least(position, total - 1))
        _reductions(emitter, grid, lane)
        with builder.when(active & lane.equals(0)):
            emitter.stores(stage.stores, grid.atomic)
        return
    with builder.when(active), ExitStack() as loops:
        emitter.place(grid.parallel, position)
        _reductions(emitter, grid, lane)
        emitter.hoist([store.value for store in stage.stores], grid.serial)
        _enter(emitter, loops, grid.serial)
        emitter.stores(stage.stores, grid.atomic)


def _enter(emitter: ThreadEmitter, loops: ExitStack, axes: Sequence[Var]) -> None:
    for axis in axes:
        counter = loops.enter_context(emitter.builder.loop(0, emitter.dim(axis.extent)))
        emitter.builder.known[axis] = counter


def _reductions(emitter: ThreadEmitter, grid: Grid, lane: Register) -> None:
    """Reductions over the same axes share a loop, and so their common loads."""
    builder, lanes = emitter.builder, grid.lanes
    together: dict[tuple[Var, ...], list[Reduce]] = defaultdict(list)
    for total in grid.stage.reductions:
        together[total.axes].append(total)
    for axes, totals in together.items():
        cells = [builder.cell(emitter.value(identity(x.combine, x.dtype))) for x in totals]
        emitter.hoist([total.body for total in totals], axes)
        with ExitStack() as loops:
            if lanes == 1:
                _enter(emitter, loops, axes)
            else:
                steps = builder.split(emitter.dim(count(axes)) + (lanes - 1) - lane, lanes)[0]
                emitter.place(axes, loops.enter_context(builder.loop(0, steps)) * lanes + lane)
            for total, cell in zip(totals, cells, strict=True):
                cell.set(emitter.combined(total.combine, cell.get(), total.body))
        for total, cell in zip(totals, cells, strict=True):
            builder.known[total] = _joined(emitter, cell.get(), total.combine, lane, lanes)


def _joined(
    emitter: ThreadEmitter, value: Register, combine: str, lane: Register, lanes: int
) -> Register:
    """The combination of every lane's `value`. Only lane 0 is sure to have it."""
    if lanes == 1:
        return value
    builder = emitter.builder
    partials, result = builder.shared("partials", value.dtype, THREADS), builder.cell(value)
    while lanes > 1:
        builder.store(partials, builder.thread, result.get())
        builder.barrier()
        left = max(lanes // _RADIX, 1)
        with builder.when(lane < left):
            parts = [builder.load(partials, builder.thread + n) for n in range(0, lanes, left)]
            result.set(reduce(lambda x, y: compute(combine, x.dtype, x, y), parts))
        builder.barrier()
        lanes = left
    return result.get()
