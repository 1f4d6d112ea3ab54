"""How a stage is laid over a GPU's threads."""

from __future__ import annotations

from dataclasses import replace

from tensorweld._core import dtypes
from tensorweld._core.index import variables
from tensorweld._schedule.access import guard_of, loads_in
from tensorweld._schedule.apply.gpu.mapping import (
    CORES_TILE,
    SIDE,
    WorkgroupsQuestion,
    scattered_loads,
)
from tensorweld._schedule.apply.gpu.races import direct_axes
from tensorweld._schedule.choices import Workgroups
from tensorweld._schedule.policy.costs import iterations, power_of_two
from tensorweld._schedule.target import THREADS, VECTOR_BYTES, WARP, GpuTarget
from tensorweld._stages.expression import TRUE, Lookup, lookups
from tensorweld._stages.stage import Stage, stride

BUSY_THREADS = 1 << 17  # about what a large GPU runs at once
_FEW_THREADS = BUSY_THREADS // 16  # with more, threads that share a sum only spoil coalescing
_TERMS_FOR_A_LANE = 4  # repay joining the lanes' sums
_FEW_COLUMNS = 8  # neighbouring threads cannot fill a transfer from so short a row
_COPIES, _MOST_COPIES = 4, 8  # columns for a thread: a vector of float32, and one of half floats
_SHORT_ROW, _ROW_COPIES = 64, 16  # of an outer product, whose other factor is then loaded seldom
_MOST_COPIED_ITEMS = 384  # beyond these, registers run short and compiling slows down
_SLOTS = 4  # ids whose rows are loaded together
_LONGEST_WALK = 256  # ids for one thread, before too few threads are left
_SHORTEST_SIDE = 8  # of a product that fills half of the smallest tile
_MOST_PRODUCTS = 4  # whose tiles fit a thread's registers
_TILE, _LARGE_TILE = 64, 128  # sides; the large one gives a thread 64 sums
_LARGE_RESULT = 16 * BUSY_THREADS  # elements, which fill the GPU with large tiles too
_LIGHT_ITEMS = 32  # a longer epilogue would be written out 64 times
_DEPTH, _SHALLOW = 16, 8  # the second lets wide operands fit the workgroup's memory


def choose_workgroups(question: WorkgroupsQuestion, target: GpuTarget) -> Workgroups:
    if tiles := _tiles(question, target):
        return tiles
    stage = question.stage
    if (lanes := _lanes(question)) > 1:
        unrolled = _vector_of_terms(stage, lanes)
        return next(
            filter(question.allows, [Workgroups(lanes, unrolled=unrolled), Workgroups(lanes)])
        )
    serial = _serial(stage) if question.atomic and not stage.reductions else None
    best = _with_columns(Workgroups(1, serial), question)
    wanted = [replace(best, unrolled=_SLOTS)] if _sums_rows(stage) else []
    return next(filter(question.allows, [*wanted, best, Workgroups(1, serial), Workgroups()]))


def _lanes(question: WorkgroupsQuestion) -> int:
    stage = question.stage
    if not stage.reductions:
        return 1
    if question.is_too_long:
        return THREADS
    longest = max(stage.reductions, key=lambda total: iterations(total.axes))
    terms, results = iterations(longest.axes), iterations(stage.axes)
    if terms < WARP:
        return 1
    along = scattered_loads([longest.body], longest.axes[-1])
    across = scattered_loads([longest.body], stage.axes[-1]) if stage.axes else along + 1
    if along < across or (iterations(stage.axes[-1:]) < _FEW_COLUMNS and not along):
        least, busy = (_FEW_COLUMNS, THREADS) if question.chained else (WARP, BUSY_THREADS)
        return power_of_two(min(THREADS, max(least, busy // results), terms // _TERMS_FOR_A_LANE))
    few = THREADS if question.chained else _FEW_THREADS
    most = THREADS // min(WARP, power_of_two(iterations(stage.axes[-1:])))
    return power_of_two(min(most, few // results, terms // WARP))


def _vector_of_terms(stage: Stage, lanes: int) -> int:
    """As many as fill a vector, if they lie together and there are enough for every lane."""
    sizes = [
        load.dtype.itemsize
        for total in stage.reductions
        for load in loads_in(total)
        if stride(load.offset, total.axes[-1]) == 1
    ]
    terms = min(iterations(total.axes) for total in stage.reductions)
    wanted = min(_vector(sizes), power_of_two(terms // lanes))
    return wanted if wanted * len(stage.items) <= _MOST_COPIED_ITEMS else 1


def _vector(sizes: list[int]) -> int:
    return min(VECTOR_BYTES // min(sizes, default=VECTOR_BYTES), _MOST_COPIES)


def _sums_rows(stage: Stage) -> bool:
    """Whether its sums take a row of a table for each of a list of ids."""
    return bool(stage.reductions) and all(
        any(total.axes[-1] in x.variables for load in loads_in(total) for x in lookups(load.offset))
        for total in stage.reductions
    )


def _serial(stage: Stage) -> int | None:
    """The axis of a list of ids that all receive the same value, which is then computed once."""
    store = stage.stores[0]
    direct = direct_axes(store, stage.axes)
    for axis in reversed(stage.axes):
        repeats = axis not in direct and axis not in store.value.variables
        if repeats and direct and axis.high < _LONGEST_WALK:
            return stage.axes.index(axis)
    return None


def _with_columns(choice: Workgroups, question: WorkgroupsQuestion) -> Workgroups:
    """A thread takes a vector of columns, if threads enough remain."""
    stage = question.stage
    if not stage.axes:
        return choice
    last = stage.axes[-1]
    if _is_outer_product(stage):
        return replace(choice, copies=min(_ROW_COPIES, iterations([last])), adjacent=True)
    moving = [x for x in stage.accesses if last in variables(x.offset) and not x.buffer.per_thread]
    sizes = [x.buffer.dtype.itemsize for x in moving or stage.stores if stride(x.offset, last) == 1]
    shares = any(isinstance(x, Lookup) and last not in x.variables for x in stage.items)
    if question.atomic and not _has_vector_atomics(question):  # a warp's must then lie together
        return (
            replace(choice, copies=_COPIES)
            if shares and last.extent % (_COPIES * WARP) == 0
            else choice
        )
    copies = _COPIES if question.atomic else _vector(sizes)
    least = THREADS if question.chained else 0 if shares else BUSY_THREADS // 4
    results = iterations(x for n, x in enumerate(stage.axes) if n != choice.serial)
    while copies > 1 and (
        last.extent % copies != 0
        or results < least * min(copies, _COPIES)
        or copies * len(stage.items) > _MOST_COPIED_ITEMS
    ):
        copies //= 2
    is_coalesced = len(sizes) >= len(moving) / 2
    return replace(choice, copies=copies, adjacent=True) if copies > 1 and is_coalesced else choice


def _has_vector_atomics(question: WorkgroupsQuestion) -> bool:
    store = question.stage.stores[0]
    adds = (store.combine, store.buffer.dtype) == ("add", dtypes.float32)
    return adds and question.target.vector_atomics


def _is_outer_product(stage: Stage) -> bool:
    """With a short last axis, and only for the terms of one bucket, so that it cannot be tiled."""
    if len(stage.reductions) != 1 or len(stage.axes) < 2:
        return False
    (guard, _), (*_, before, last) = guard_of(stage.reductions[0]), stage.axes
    spans = {(before in x.variables, last in x.variables) for x in loads_in(stage.reductions[0])}
    is_short = isinstance(last.extent, int) and last.extent <= _SHORT_ROW
    is_outer = {(True, False), (False, True)} <= spans and before not in guard.variables
    return guard is not TRUE and is_short and is_outer


def _tiles(question: WorkgroupsQuestion, target: GpuTarget) -> Workgroups | None:
    stage, totals = question.stage, question.stage.reductions
    if not question.sides or len(totals) > _MOST_PRODUCTS:
        return None
    rows, columns = map(iterations, question.sides)
    terms, dtype = max(iterations(total.axes) for total in totals), totals[0].dtype
    if min(rows, columns, terms) < _SHORTEST_SIDE:
        return None
    single = dtype == dtypes.float32
    plain = single and len(totals) == 1 and len(stage.items) <= _LIGHT_ITEMS
    large = plain and min(rows, columns) >= _LARGE_TILE and iterations(stage.axes) >= _LARGE_RESULT
    most = _LARGE_TILE if large else _TILE
    height, width = (min(most, max(power_of_two(2 * n - 1), SIDE)) for n in (rows, columns))
    cores = (target.tensor_cores and single) or question.has_halves
    cores = cores and min(height, width, 2 * terms) >= CORES_TILE[0]
    deep = Workgroups(tile=(height, width, _DEPTH), tensor_cores=cores)
    shallow = Workgroups(tile=(height, width, _SHALLOW), tensor_cores=cores)
    return next(filter(question.allows, [deep, shallow]), None)
