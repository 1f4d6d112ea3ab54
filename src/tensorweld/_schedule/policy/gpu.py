"""The cost model for a GPU: enough threads to fill it, loads that coalesce, and few atomics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorweld._core import dtypes
from tensorweld._core.index import ceiling_divide
from tensorweld._schedule.apply.gpu.mapping import (
    CORES_TILE,
    SIDE,
    WorkgroupsQuestion,
    launch_of,
    scattered_loads,
)
from tensorweld._schedule.apply.gpu.races import direct_axes
from tensorweld._schedule.apply.gpu.sums import BucketsQuestion, ChunksQuestion, chunked
from tensorweld._schedule.choices import Buckets, Choice, Chunks, Workgroups
from tensorweld._schedule.chooser import Policy
from tensorweld._schedule.policy.costs import iterations, power_of_two, usual
from tensorweld._schedule.target import THREADS, WARP, GpuTarget
from tensorweld._stages.expression import Lookup
from tensorweld._stages.stage import Stage

_BUSY_THREADS = 1 << 17  # about what a large GPU runs at once
_FEW_THREADS = _BUSY_THREADS // 16  # with more, threads that share a sum only spoil coalescing
_MOST_BUCKETS = 16  # rows of a table that a thread can keep in registers
_TERMS_FOR_A_BUCKET = 8  # with fewer, atomics would not queue
_TERMS_FOR_A_THREAD = 32  # of a chunk, which repay its atomic
_TILED_CHUNK = 256  # terms, which repay a tile's atomics
_TERMS_FOR_A_LANE = 4  # repay joining the lanes' sums
_FEW_COLUMNS = 8  # neighbouring threads cannot fill a transfer from so short a row
_COPIES = 4  # columns that share one look-up of an index
_MOST_STORES = 2  # of a stage whose thread has registers for those copies
_LONGEST_WALK = 64  # ids for one thread, before too few threads are left
_SHORTEST_SIDE = 8  # of a product that fills half of the smallest tile
_MOST_PRODUCTS = 4  # whose tiles fit a thread's registers
_TILE, _LARGE_TILE = 64, 128  # sides; the large one gives a thread 64 sums
_LARGE_RESULT = 16 * _BUSY_THREADS  # elements, which fill the GPU with large tiles too
_LIGHT_ITEMS = 32  # a longer epilogue would be written out 64 times
_DEPTH, _SHALLOW = 16, 8  # the second lets wide operands fit the workgroup's memory


def model(target: GpuTarget) -> Policy:
    return lambda question: _DECIDERS[question.kind](question, target)


def _buckets(question: BucketsQuestion, target: GpuTarget) -> Buckets:
    stage, pick = question.stage, question.pick
    assert pick is not None
    direct = direct_axes(stage.stores[0], stage.axes)
    terms = iterations(axis for axis in stage.axes if axis not in direct)
    return Buckets(1 < int(pick.size) <= min(_MOST_BUCKETS, terms // _TERMS_FOR_A_BUCKET))


def _chunks(question: ChunksQuestion, target: GpuTarget) -> Chunks:
    """Few enough terms to keep a large GPU busy."""
    longest, terms = power_of_two(question.longest), iterations(question.summed)
    sample = WorkgroupsQuestion(chunked(question.stage, question.summed, longest), True, target)
    choice = _workgroups(sample, target)
    threads = usual(launch_of(sample, choice).groups) * THREADS / ceiling_divide(terms, longest)
    least = _TILED_CHUNK if choice.tile else _TERMS_FOR_A_THREAD * choice.lanes
    return Chunks(min(max(power_of_two(int(terms * threads / _BUSY_THREADS)), least), longest))


def _workgroups(question: WorkgroupsQuestion, target: GpuTarget) -> Workgroups:
    if tiles := _tiles(question, target):
        return tiles
    if (lanes := _lanes(question)) > 1:
        return Workgroups(lanes)
    stage = question.stage
    serial = _serial(stage) if question.atomic and not stage.reductions else None
    wanted = [Workgroups(1, serial, _copies(stage)), Workgroups(1, serial), Workgroups()]
    return next(filter(question.allows, wanted))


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
    if along < across or iterations(stage.axes[-1:]) < _FEW_COLUMNS:
        wanted = max(WARP, _BUSY_THREADS // results)
        return power_of_two(min(THREADS, wanted, terms // _TERMS_FOR_A_LANE))
    return power_of_two(min(THREADS // WARP, _FEW_THREADS // results, terms // WARP))


def _serial(stage: Stage) -> int | None:
    """The axis of a list of ids that all receive the same value, which is then computed once."""
    store = stage.stores[0]
    direct = direct_axes(store, stage.axes)
    for axis in reversed(stage.axes):
        repeats = axis not in direct and axis not in store.value.variables
        if repeats and direct and axis.high < _LONGEST_WALK:
            return stage.axes.index(axis)
    return None


def _copies(stage: Stage) -> int:
    """A thread takes several columns of a row that is looked up, if whole warps remain."""
    if not stage.axes or len(stage.stores) > _MOST_STORES:
        return 1
    last = stage.axes[-1]
    shares = any(isinstance(x, Lookup) and last not in x.variables for x in stage.items)
    return _COPIES if shares and last.extent % (_COPIES * WARP) == 0 else 1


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
    cores = target.tensor_cores and single and min(height, width, 2 * terms) >= CORES_TILE[0]
    deep = Workgroups(tile=(height, width, _DEPTH), tensor_cores=cores)
    shallow = Workgroups(tile=(height, width, _SHALLOW), tensor_cores=cores)
    wanted = [shallow, deep] if large or dtype.itemsize > dtypes.float32.itemsize else [deep]
    return next(filter(question.allows, wanted), None)


_DECIDERS: dict[type[Choice], Callable[[Any, GpuTarget], Choice]] = {
    Buckets: _buckets,
    Chunks: _chunks,
    Workgroups: _workgroups,
}
