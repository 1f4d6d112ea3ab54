"""A scatter as a sum in registers for each row and column, over the row's sorted entries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tensorweld._core.errors import DeviceError
from tensorweld._core.index import (
    Dim,
    Shape,
    Var,
    bounds,
    product,
    ravel,
    terms_of,
    unravel,
    variables,
)
from tensorweld._schedule.apply.gpu import sorting
from tensorweld._schedule.apply.gpu.integers import both, computed, either, looked_up
from tensorweld._schedule.apply.gpu.sorting import Sorted
from tensorweld._schedule.apply.reshape import room_for
from tensorweld._schedule.launches import bindings, buffers_of, count
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import (
    Buffer,
    Load,
    Rewriter,
    Value,
    apply,
    reduce,
)
from tensorweld._stages.stage import Stage, Store, axes_over

Sorts = dict[tuple[Value, Dim, Dim], Sorted]  # by their key, entries and rows
_Terms = Callable[[Dim], Value]  # of a sum, by position


def put_aside(stage: Stage, value: Value) -> tuple[Stage, Load]:
    axes = tuple(axis for axis in stage.axes if axis in value.variables)
    room = room_for("terms", value, axes)
    return Stage(stage.name, axes, (Store(room.buffer, room.offset, value),)), room


def entries_gathered(
    stage: Stage, places: Shape, sorts: Sorts, target: GpuTarget
) -> Iterator[Stage]:
    """The places that are just one axis each are columns. All the others together name a row."""
    (store,) = stage.stores
    assert store.combine
    buffer, combine = store.buffer, store.combine
    columns = {n: x for n in range(len(places)) if (x := _column(n, places, store.guard))}
    picked = [n for n in range(len(places)) if n not in columns]
    row_shape = tuple(buffer.shape[n] for n in picked)
    listed = [axis for axis in stage.axes if axis not in columns.values()]
    entry, rows = Var("entry", count(listed)), product(row_shape)

    def at(number: Dim) -> Rewriter:
        index = unravel(number, tuple(axis.extent for axis in listed))
        return Rewriter(dict(zip(listed, index, strict=True)))

    key = either(store.guard, ravel([places[n] for n in picked], row_shape), rows)
    which = (at(entry.index).value(key), entry.extent, rows)
    if which not in sorts:
        stages, sorts[which] = sorting.sort(entry, which[0], rows)
        yield from stages
    found = sorts[which]
    across = tuple(axis for axis in stage.axes if axis in columns.values())
    slots, (slot,) = axes_over([found.slots], "slot")
    row, start, end = found.in_slot(slot)
    index = dict(zip(picked, unravel(looked_up(row, rows), row_shape), strict=True))
    offset = ravel([index.get(n, place) for n, place in enumerate(places)], buffer.shape)

    def sums_of(value: Value) -> list[Stage]:
        def term(position: Dim) -> Value:
            return at(looked_up(Load(found.order, position), found.entries)).value(value)

        levels: list[_Terms] = [term]
        runs = list(_run_totals(stage, found, across, levels))
        total = _total_between(start, end, combine, levels, found.entries)
        gathered = Store(buffer, offset, total, combine, computed("less", start, end), True)
        return [*runs, replace(stage, axes=(*slots, *across), stores=(gathered,))]

    # These sums' lengths are looked up, so no part of them could be stored apart later.
    if not _fits((sums := sums_of(store.value))[-1], target):
        aside, room = put_aside(stage, store.value)
        sums = [aside, *sums_of(room)]
    if not _fits(sums[-1], target):
        raise DeviceError(
            f"{target.name} gives a kernel only {target.most_buffers} buffers, which is too few "
            "for a deterministic scatter of this size"
        )
    yield from sums


def _fits(stage: Stage, target: GpuTarget) -> bool:
    return bindings(buffers_of(stage), target) <= target.most_buffers


def _column(position: int, places: Shape, guard: Value) -> Var | None:
    match terms_of(places[position]):
        case ((Var() as axis, 1),):
            others = (variables(place) for n, place in enumerate(places) if n != position)
            return None if axis in guard.variables.union(*others) else axis
    return None


def _run_totals(
    stage: Stage, found: Sorted, across: tuple[Var, ...], levels: list[_Terms]
) -> Iterator[Stage]:
    """Sum fixed runs of the sorted entries, and runs of those sums. Each is added to `levels`.

    So no thread's loop is long, however many entries one row has.
    """
    (store,), size = stage.stores, found.entries
    assert store.combine
    for run in sorting.runs_within(found.entries):
        size //= run
        axes, (which,) = axes_over([size], "run")
        length: Dim = run
        if len(levels) == 1:  # a run that is not all in one row is never asked for
            first, last = (Load(found.keys, which * run + n) for n in (0, run - 1))
            wanted = both(computed("equal", first, last), computed("less", first, found.rows))
            length = looked_up(either(wanted, run, 0), run + 1)
        term = Var("term", length)
        value = reduce(store.combine, [term], levels[-1](which * run + term.index))
        totals = Buffer("totals", value.dtype, (size, *(x.extent for x in across)), "workspace")
        levels.append(functools.partial(_element, totals, across))
        offset = _element(totals, across, which).offset
        yield Stage(stage.name, (*axes, *across), (Store(totals, offset, value),))


def _element(totals: Buffer, across: Sequence[Var], run: Dim) -> Load:
    return Load(totals, ravel([run, *(axis.index for axis in across)], totals.shape))


def _total_between(
    start: Value, end: Value, combine: str, levels: Sequence[_Terms], entries: Dim
) -> Value:
    """Each level gives the terms on both sides of the whole runs, and leaves those to the next."""
    parts, size = [], entries
    for terms, run in zip(levels, sorting.runs_within(entries), strict=False):
        first = computed("floor_divide", computed("add", start, run - 1), run)
        runs = computed("subtract", computed("floor_divide", end, run), first)
        runs = computed("maximum", runs, 0)
        skipped = computed("multiply", runs, run)
        loose = computed("subtract", computed("subtract", end, start), skipped)
        term = Var("term", looked_up(loose, 2 * run))
        position = computed("add", start, term.index)
        is_before = computed("less", position, computed("multiply", first, run))
        position = computed("add", position, either(is_before, 0, skipped))
        parts.append(reduce(combine, [term], terms(looked_up(position, size))))
        start, end, size = first, computed("add", first, runs), size // run
    most = min(sorting.most_left(len(parts)), bounds(size)[1])
    term = Var("term", looked_up(computed("subtract", end, start), most + 1))
    position = computed("add", start, term.index)
    parts.append(reduce(combine, [term], levels[-1](looked_up(position, size))))
    return functools.reduce(functools.partial(apply, combine, parts[0].dtype), parts)
