"""Generate a `Grid`: elementwise work, gathers, scatters and reductions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

from tensorweld._core.index import Dim, Var, ceiling_divide, minimum
from tensorweld._loops.arithmetic import compute
from tensorweld._loops.emitter import least
from tensorweld._loops.gpu.joining import joined
from tensorweld._loops.gpu.values import ThreadEmitter
from tensorweld._loops.ir import Cell, Register
from tensorweld._schedule.access import guard_of
from tensorweld._schedule.apply.gpu.ends import limit_of
from tensorweld._schedule.launches import Grid, count
from tensorweld._schedule.target import THREADS
from tensorweld._stages.expression import (
    TRUE,
    Apply,
    Load,
    Reduce,
    Rewriter,
    Value,
    identity,
    walk,
)
from tensorweld._stages.stage import Stage

_TERMS_ON_THEIR_WAY, _MOST_STEPS = 16, 4


def generate_grid(emitter: ThreadEmitter, grid: Grid, group: Register) -> None:
    builder, stage = emitter.builder, grid.stage
    row, lane = builder.split(builder.thread, grid.lanes)
    position, total = group * (THREADS // grid.lanes) + row, emitter.dim(count(grid.parallel))
    active = emitter.allowed(stage, position < total)
    if grid.lanes > 1:  # idle threads sum no terms, but must reach the barriers
        emitter.place(grid.parallel, least(position, total - 1))
        _reductions(emitter, grid, lane, active := active & emitter.value(_wanted(stage)))
        with builder.when(active & lane.equals(0)):
            emitter.stores(stage.stores, grid.atomic)
        return
    with builder.when(active), ExitStack() as loops:
        emitter.place(grid.parallel, position)
        if _wanted(stage) is not TRUE:
            loops.enter_context(builder.when(emitter.value(_wanted(stage))))
        _reductions(emitter, grid, lane, None)
        emitter.hoist([store.value for store in stage.stores], grid.serial)
        for axis in grid.serial:
            end = _limit([store.guard for store in stage.stores], axis)
            _enter(emitter, loops, axis, end, _steps(len(stage.stores)))
        emitter.stores(stage.stores, grid.atomic)


def _steps(terms: int) -> int:
    """How many steps of a loop to write out. Left to itself, ptxas may take all the registers."""
    return min(max(_TERMS_ON_THEIR_WAY // terms, 1), _MOST_STEPS)


def _wanted(stage: Stage) -> Value:
    """A condition without which no sum of an iteration is stored."""
    guard, *others = {store.guard for store in stage.stores}
    is_known = not others and not any(isinstance(item, Reduce) for item in walk([guard]))
    return guard if stage.reductions and is_known else TRUE


def _limit(guards: Sequence[Value], axis: Var) -> Dim:
    """How far `axis` must run, if only the iterations count in which some guard holds."""
    limits = {limit_of(guard, axis) for guard in guards}
    limit = limits.pop() if len(limits) == 1 else None
    return axis.extent if limit is None else minimum(limit, axis.extent)


def _enter(emitter: ThreadEmitter, loops: ExitStack, axis: Var, end: Dim, steps: int = 1) -> None:
    loop = emitter.builder.loop(0, emitter.dim(end), steps)
    emitter.builder.known[axis] = loops.enter_context(loop)


def _reductions(
    emitter: ThreadEmitter, grid: Grid, lane: Register, active: Register | None
) -> None:
    """Reductions over the same axes share a loop, and so their common loads."""
    builder, lanes, stage = emitter.builder, grid.lanes, grid.stage
    together: dict[tuple[tuple[Var, ...], Dim], list[Reduce]] = defaultdict(list)
    for total in stage.reductions:
        end = total.axes[-1].extent if lanes > 1 else _limit(guard_of(total)[:1], total.axes[-1])
        together[total.axes, end].append(total)
    overwrites = any(load.buffer in stage.written for load in stage.loads)
    for ((*outer, last), end), totals in together.items():
        cells = {x: builder.cell(emitter.value(identity(x.combine, x.dtype))) for x in totals}
        run = Var(last.name, last.extent // grid.unrolled)
        at_once = _steps(len(totals) * grid.unrolled)
        with ExitStack() as loops:
            if active:
                loops.enter_context(builder.when(active))
            emitter.hoist([total.body for total in totals], (*outer, last))
            if lanes == 1:
                for axis in outer:
                    _enter(emitter, loops, axis, axis.extent)
                _enter(emitter, loops, run, ceiling_divide(end, grid.unrolled), at_once)
            else:
                steps = emitter.dim(count([*outer, run])) + (lanes - 1) - lane
                step = builder.loop(0, builder.split(steps, lanes)[0], at_once)
                emitter.place([*outer, run], loops.enter_context(step) * lanes + lane)
            places = [run.index * grid.unrolled + n for n in range(grid.unrolled)]
            _add_terms(emitter, cells, [Rewriter({last: place}) for place in places])
        for total, cell in cells.items():
            builder.known[total] = joined(builder, cell.get(), total.combine, lanes, overwrites)


def _add_terms(
    emitter: ThreadEmitter, cells: dict[Reduce, Cell], copies: Sequence[Rewriter]
) -> None:
    """A term that does not count is not loaded."""
    builder, plain = emitter.builder, list[tuple[Reduce, Value]]()
    guarded: dict[tuple[int, Value], list[tuple[Reduce, Value]]] = defaultdict(list)
    for number, copy in enumerate(copies):
        for total in cells:
            guard, term = guard_of(total)
            if guard is TRUE or not _loads_more(term, guard):
                plain.append((total, copy.value(total.body)))
            else:
                guarded[number, copy.value(guard)].append((total, copy.value(term)))
    emitter.find_vectors([*(term for _, term in plain), *(guard for _, guard in guarded)])
    conditions = [emitter.value(guard) for _, guard in guarded]
    for total, term in plain:
        cells[total].set(emitter.combined(total.combine, cells[total].get(), term))
    later: list[tuple[Reduce, Cell]] = []
    for condition, terms in zip(conditions, guarded.values(), strict=True):
        # Unrolled loads go first, and can then be on their way together.
        waits = len(copies) > 1 and not any(_is_product(term) for _, term in terms)
        own = [
            builder.cell(emitter.value(identity(x.combine, x.dtype))) if waits else cells[x]
            for x, _ in terms
        ]
        with builder.when(condition):
            emitter.find_vectors([term for _, term in terms])
            for (total, term), cell in zip(terms, own, strict=True):
                if waits:
                    cell.set(emitter.value(term))
                    later.append((total, cell))
                else:
                    cell.set(emitter.combined(total.combine, cell.get(), term))
    for total, cell in later:
        cells[total].set(compute(total.combine, total.dtype, cell.get(), cells[total].get()))


def _loads_more(term: Value, guard: Value) -> bool:
    return any(isinstance(item, Load) for item in walk([term], set(walk([guard]))))


def _is_product(term: Value) -> bool:
    return isinstance(term, Apply) and term.name == "multiply"
