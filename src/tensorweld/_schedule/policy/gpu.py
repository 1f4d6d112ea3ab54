"""Choose how one stage is laid over threads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorweld._core import dtypes
from tensorweld._core.index import Var, bounds, variables
from tensorweld._schedule.apply.gpu.races import MOST_TRIPS, direct_axes, trips
from tensorweld._schedule.launches import THREADS, Grid, Launch, Target, Tiles, count
from tensorweld._schedule.policy.costs import iterations
from tensorweld._stages.expression import Apply, Load, Lookup, Reduce, Rewriter, Value, walk
from tensorweld._stages.stage import Stage

BUSY_THREADS = 1 << 17  # about what a large GPU runs at once
_WARP = 32
_COPIES = 4  # columns that share one look-up of an index
_LONGEST_WALK = 64
_SMALLEST_TILE = 16
_NEIGHBOUR = Var("neighbour", 2)


def power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def mapped(stage: Stage, target: Target, atomic: bool = False) -> Launch:
    if tiles := _tiles(stage, target, atomic):
        return tiles
    if (lanes := _lanes(stage)) > 1:
        return Grid(stage, atomic, lanes)
    serial = _serial(stage) if atomic and not stage.reductions else ()
    return Grid(_unrolled(stage), atomic, serial=serial)


def scattered_loads(values: Iterable[Value], axis: Var) -> int:
    """How many loads would not be coalesced if neighbouring threads differed in `axis`."""
    shift = Rewriter({axis: _WARP // 8 * Var("run", axis.high + 2).index + _NEIGHBOUR.index})
    steps = []
    for load in (item for item in walk(values) if isinstance(item, Load)):
        offset = shift.dim(load.offset)
        steps.append(Rewriter({_NEIGHBOUR: 1}).dim(offset) - Rewriter({_NEIGHBOUR: 0}).dim(offset))
    return sum(step not in (-1, 0, 1) for step in steps)


def _lanes(stage: Stage) -> int:
    if not stage.reductions:
        return 1
    if any(bounds(count(total.axes))[1] > MOST_TRIPS for total in stage.reductions):
        return THREADS
    longest = max(stage.reductions, key=lambda total: iterations(total.axes))
    terms, results = iterations(longest.axes), iterations(stage.axes)
    if terms < _WARP:
        return 1
    along = scattered_loads([longest.body], longest.axes[-1])
    across = scattered_loads([longest.body], stage.axes[-1]) if stage.axes else along + 1
    if along < across or iterations(stage.axes[-1:]) < _WARP // 4:
        wanted = max(_WARP, BUSY_THREADS // results)
        return power_of_two(min(THREADS, wanted, terms // 4))
    return power_of_two(min(THREADS // _WARP, BUSY_THREADS // 16 // results, terms // _WARP))


def _serial(stage: Stage) -> tuple[Var, ...]:
    """The axis of a list of ids that all receive the same value, which is then computed once."""
    store = stage.stores[0]
    direct = direct_axes(store, stage.axes)
    for axis in reversed(stage.axes):
        repeats = axis not in direct and axis not in store.value.variables
        if repeats and direct and axis.high < _LONGEST_WALK:
            return (axis,)
    return ()


def _unrolled(stage: Stage) -> Stage:
    """Give a thread several columns of a row that is looked up."""
    if not stage.axes or len(stage.stores) > 2 or any(trips(x.body) > 1 for x in stage.reductions):
        return stage
    last = stage.axes[-1]
    shares = any(isinstance(x, Lookup) and last not in x.variables for x in stage.items)
    if not shares or not isinstance(last.extent, int) or last.extent % (_COPIES * _WARP):
        return stage
    part = Var(last.name, last.extent // _COPIES)
    copies = [Rewriter({last: part.index + n * part.extent}) for n in range(_COPIES)]
    stores = tuple(store.rewritten(copy) for copy in copies for store in stage.stores)
    return replace(stage, axes=(*stage.axes[:-1], part), stores=stores)


def factors(total: Reduce, columns: Sequence[Var]) -> tuple[Value, Value]:
    """The factor that is the same in every column, and then the other."""
    first, second = total.body.operands
    return (first, second) if first.variables.isdisjoint(columns) else (second, first)


def _sides(total: Reduce, axes: Sequence[Var]) -> tuple[tuple[Var, ...], ...] | None:
    """The axes of one factor alone, and of the other. The second has the later axis."""
    body = total.body
    if total.combine != "add" or not isinstance(body, Apply) or body.name != "multiply":
        return None
    left, right = (x.variables for x in body.operands)
    free = [a for a in axes if a not in variables(count(total.axes))]
    sides = [tuple(a for a in free if a in x - y) for x, y in ((left, right), (right, left))]
    return tuple(sorted(sides, key=lambda side: axes.index(side[-1]))) if all(sides) else None


def _tiles(stage: Stage, target: Target, atomic: bool) -> Tiles | None:
    splits = {_sides(total, stage.axes) for total in stage.reductions}
    kinds = {total.dtype for total in stage.reductions}
    if len(splits) != 1 or len(kinds) != 1 or not (sides := splits.pop()):
        return None
    rows, columns = map(iterations, sides)
    terms = max(iterations(total.axes) for total in stage.reductions)
    if min(rows, columns, terms) < _SMALLEST_TILE // 2 or len(stage.reductions) > 4:
        return None
    if any(trips(total.body) > 1 for total in stage.reductions):
        return None
    single = kinds == {dtypes.float32}
    plain = single and len(stage.reductions) == 1 and len(stage.items) <= 32
    large = plain and min(rows, columns) >= 128 and iterations(stage.axes) >= 16 * BUSY_THREADS
    most = 128 if large else 64
    height, width = (
        min(most, max(power_of_two(2 * n - 1), _SMALLEST_TILE)) for n in (rows, columns)
    )
    cores = target.tensor_cores and single and min(height, width, 2 * terms) >= 64
    # The sixteen kilobytes that WebGPU promises hold both operands.
    depth = 8 if large or kinds.pop().itemsize == 8 else 16
    depth = 16 if cores or min(height, width) == _SMALLEST_TILE else depth
    return Tiles(stage, atomic, sides[0], sides[1], height, width, depth, cores)
