"""Find the loops over ids that a list could replace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorweld._core.index import Var, bounds, product, variables
from tensorweld._schedule.access import guard_of, loads_in
from tensorweld._stages.expression import TRUE, Lookup, Reduce, Rewriter, Value, lookups
from tensorweld._stages.stage import Stage

MOST_ENTRIES = 2**24  # that a list can hold
_MOST_IDS = 2**31  # lists hold int32


class Entries(NamedTuple):
    """Iterations that could be listed: those of `axes` in which `guard` holds."""

    axes: list[Var]
    guard: Value
    picks: list[Lookup]
    others: list[Var]  # the stage's axes along which the ids stay the same
    total: Reduce | None  # the reduction that reads by those ids; a scatter has none


def _guarded(stage: Stage) -> Entries | None:
    """The rows for which a stage does anything at all, if it overwrites each once."""
    store, picks = stage.stores[0], lookups(stage.stores[0].offset)
    if stage.reductions or any(x.combine for x in stage.stores) or (picks and not store.distinct):
        return None
    used = store.guard.variables.union(*(pick.variables for pick in picks))
    axes = [axis for axis in stage.axes if axis in used]
    others = [axis for axis in stage.axes if axis not in axes]
    found = Entries(axes, store.guard, picks, others, None)
    return found if axes and _listable(found) else None


def _scattered(stage: Stage) -> Entries | None:
    store = stage.stores[0]
    picks = lookups(store.offset)
    if len(stage.stores) > 1 or not store.combine or stage.reductions or len(picks) != 1:
        return None
    used = store.guard.variables | picks[0].variables
    axes = [axis for axis in stage.axes if axis in used]
    others = [axis for axis in stage.axes if axis not in used]
    found = Entries(axes, store.guard, picks, others, None)
    return found if axes and _listable(found) else None


def sortable(stage: Stage) -> Iterator[Entries]:
    """A scatter's entries, or the rows of a product that each pick a matrix."""
    if entries := _scattered(stage):
        direct = Rewriter({entries.picks[0]: 0}).dim(stage.stores[0].offset)
        if variables(direct).isdisjoint(entries.axes):
            yield entries
    if not all(store.is_plain for store in stage.stores):
        return
    for total in stage.reductions:
        for load in loads_in(total):
            for pick in lookups(load.offset):
                rows = [axis for axis in stage.axes if axis in pick.variables]
                others = [axis for axis in stage.axes if axis not in rows]
                rest = variables(Rewriter({pick: 0}).dim(load.offset))
                found = Entries(rows, TRUE, [pick], others, total)
                shared = pick.variables.isdisjoint(total.axes) and rest.isdisjoint(rows)
                if rows and shared and _listable(found):
                    yield found


def compactable(stage: Stage) -> Iterator[Entries]:
    """The loops over a row's slots, which is the last of the `axes`."""
    if (entries := _scattered(stage)) and len(entries.axes) > 1:
        yield entries
    if entries := _guarded(stage):
        yield entries
    # Leaving out a term's test lets its product fuse, which a stage `in_order` may not.
    for total in [] if stage.in_order else stage.reductions:
        guard, slot = guard_of(total)[0], total.axes[0]
        picks = [x for y in loads_in(total) for x in lookups(y.offset) if slot in x.variables]
        used = guard.variables.union(*(pick.variables for pick in picks))
        rows = [axis for axis in stage.axes if axis in used]
        others = [axis for axis in stage.axes if axis not in used]
        found = Entries([*rows, slot], guard, picks, others, total)
        if len(total.axes) == 1 and picks and _listable(found):
            yield found


def capacity(*axes: Var) -> int:
    return bounds(product(axis.extent for axis in axes))[1]


def _listable(entries: Entries) -> bool:
    axes, picks = entries.axes, entries.picks
    fixed = not any(lookups(axis.extent) for axis in axes)
    return fixed and capacity(*axes) <= MOST_ENTRIES and all(x.high < _MOST_IDS for x in picks)
