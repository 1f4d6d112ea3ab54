"""Combine floats in an order that does not depend on the threads: each result gathers its terms.

Overlapping windows are turned round by arithmetic. Anything else, such as a scatter by ids, sorts
its entries by where they go.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorweld._core import dtypes
from tensorweld._core.index import (
    Dim,
    Quotient,
    Residue,
    Shape,
    Var,
    never_negative,
    substitute,
    terms_of,
    unravel,
)
from tensorweld._schedule.apply.gpu.overlaps import are_windows, windows_gathered
from tensorweld._schedule.apply.gpu.races import trips, unused_axes
from tensorweld._schedule.apply.gpu.sorted_sums import Sorts, entries_gathered, put_aside
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import (
    Rewriter,
    read_by,
)
from tensorweld._stages.stage import Stage


def in_fixed_order(stages: Sequence[Stage], target: GpuTarget) -> list[Stage]:
    """Afterwards, floats meet only along axes that their address does not use at all.

    A stage with a `combine` must have just that one store.
    """
    result: list[Stage] = []
    sorts: Sorts = {}
    for stage in stages:
        store = stage.stores[0]
        is_float_sum = store.combine is not None and dtypes.is_float(store.buffer.dtype)
        result += _without_meeting(stage, sorts, target) if is_float_sum else [stage]
        sorts = {x: y for x, y in sorts.items() if stage.written.isdisjoint(read_by(x[0]))}
    return result


def _without_meeting(stage: Stage, sorts: Sorts, target: GpuTarget) -> Iterator[Stage]:
    (store,) = stage.stores
    unused = unused_axes(store, stage.axes)
    apart = all(store.owned_along(axis) for axis in stage.axes if axis not in unused)
    if apart and not (unused and stage.reductions):
        yield stage
        return
    # The value will be a term of a sum, and those hold no loops.
    looping = [*stage.reductions, *[store.value] * (trips(store.value) > 1)]
    for value in looping:
        aside, room = put_aside(stage, value)
        yield aside
        stage = stage.rewritten(Rewriter({value: room}))
    places = _places(stage)
    if apart:
        yield stage
    elif not unused and are_windows(places, stage.axes):
        yield windows_gathered(stage, places)
    else:
        yield from entries_gathered(stage, places, sorts, target)


def _places(stage: Stage) -> Shape:
    """The coordinates of the store, also where only a count of windows keeps one inside."""
    (store,) = stage.stores
    offset, found = store.offset, []
    for size in reversed(store.buffer.shape[1:]):
        above, place = unravel(offset, (0, size))
        match terms_of(place):
            case ((Residue(left=inner) as rest, 1),) if place == rest.index:
                if rest.right == size and _is_below(inner, size, stage.axes):
                    above, place = (offset - inner) // size, inner
        offset = above
        found.append(place)
    return (offset, *reversed(found))[: len(store.buffer.shape)]


def _is_below(place: Dim, size: Dim, axes: Sequence[Var]) -> bool:
    """The algebra does not know that `n // stride * stride` is at most `n`."""
    terms = terms_of(place)
    if not never_negative(place) or any(x in axes and n < 0 for x, n in terms):
        return False
    moving = [x for x, _ in terms if x not in axes and not x.variables.isdisjoint(axes)]
    margin = size - 1 - substitute(place, {axis: axis.extent - 1 for axis in axes})
    for x, n in terms_of(margin):
        if isinstance(x, Quotient) and isinstance(x.right, int) and n < 0 and n % x.right == 0:
            margin += x.left * (n // x.right) - x.index * n
    return not moving and never_negative(margin)
