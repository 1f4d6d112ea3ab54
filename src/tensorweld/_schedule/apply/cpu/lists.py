"""Turn loops over ids into loops over lists that are made once for each tile.

Listing the used slots of each row takes tests and clamps out of the hot loop, and lets it
prefetch. Listing entries by id turns a scatter into a gather, which adds in registers, and turns
rows that pick the same weights into an ordinary matrix product.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from tensorweld._core import dtypes
from tensorweld._core.index import Dim, Var, bounds, product, ravel, variables
from tensorweld._schedule.policy.costs import body_of, footprint, iterations, range_of
from tensorweld._schedule.steps import Listing, Sorting, Target
from tensorweld._stages.expression import (
    TRUE,
    Apply,
    Buffer,
    Load,
    Lookup,
    Position,
    Reduce,
    Rewriter,
    Value,
    apply,
    identity,
    lookups,
    reduce,
)
from tensorweld._stages.stage import Stage, Store, axes_over

_AHEAD = 32  # entries between a prefetch and its use
_GROUPS_AHEAD = 12
_SLACK = 64  # lets prefetches and whole vectors run past a list's end
_MOST_ENTRIES = 2**24


class Lister:
    """Rewrites the stages of one region. Stages that need the same list share it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._lists: dict[Hashable, Listing] = {}
        self._fresh: list[Listing] = []
        self._serials = itertools.count()

    def listed(self, stage: Stage) -> tuple[list[Listing], Stage]:
        """The stage over lists where that pays, and the lists that must be made before it."""
        self._fresh = []
        if len(stage.stores) == 1 and stage.stores[0].combine and not stage.reductions:
            stage = self._scatter(stage) or stage
        elif stage.reductions:
            stage = self._rows_by_key(stage) or stage
            sums = {x: self._used_slots(stage, x) for x in stage.reductions}
            stage = stage.rewritten(Rewriter({x: new for x, new in sums.items() if new}))
        return self._fresh, stage

    def forget(self, changed: set[Buffer]) -> None:
        for key, listing in list(self._lists.items()):
            if not changed.isdisjoint(listing.stage.buffers):
                del self._lists[key]

    def _used_slots(self, stage: Stage, total: Reduce) -> Value | None:
        guard, body = TRUE, total.body
        chooses = isinstance(body, Apply) and body.name == "where"
        if chooses and body.operands[2] is identity(total.combine, total.dtype):
            guard, body = body.operands[:2]
        loads = [x for x in body_of(total) if isinstance(x, Load)]
        picks = [x for load in loads for x in lookups(load.offset) if total.axes[0] in x.variables]
        if len(total.axes) > 1 or not picks:
            return None
        used = guard.variables.union(*(pick.variables for pick in picks))
        rows = [axis for axis in stage.axes if axis in used]
        ahead = self._ahead([load for load in loads if lookups(load.offset)])
        width = iterations(axis for axis in stage.axes if axis not in used)
        if not self._pays(guard, ahead, width) or not _listable([*rows, *total.axes], picks):
            return None
        slot, changes = self._by_row(rows, total.axes[0], guard, picks, [body], ahead)
        return reduce(total.combine, [slot], changes.value(body))

    def _scatter(self, stage: Stage) -> Stage | None:
        (store,) = stage.stores
        picks = lookups(store.offset)
        used = store.guard.variables.union(*(pick.variables for pick in picks))
        entries = [axis for axis in stage.axes if axis in used]
        others = [axis for axis in stage.axes if axis not in used]
        if len(picks) != 1 or not entries or not _listable(entries, picks):
            return None
        assert store.combine is not None
        width, direct = iterations(others), Rewriter({picks[0]: 0}).dim(store.offset)
        # Sorting costs about as much for each entry as adding 64 columns directly.
        wide = width * store.value.dtype.itemsize >= 4 * self._target.slab_bytes
        dense = picks[0].high < iterations(entries) * width // 256
        if wide and dense and variables(direct).isdisjoint(entries):
            ahead = _GROUPS_AHEAD if footprint(store) > self._target.first_cache else 0
            group, entry, changes = self._by_key(
                entries, store.guard, picks[0], [store.value], ahead
            )
            value = reduce(store.combine, [entry], changes.value(store.value))
            summed = Store(store.buffer, changes.dim(store.offset), value, store.combine)
            return replace(stage, axes=(group, *others), stores=(summed,))
        ahead = self._ahead([store])
        if len(entries) < 2 or not self._pays(store.guard, ahead, width):
            return None
        parts = [store.value, Position(store.offset)]
        slot, changes = self._by_row(entries[:-1], entries[-1], store.guard, picks, parts, ahead)
        stage = replace(stage, stores=(replace(store, guard=TRUE),))
        return stage.rewritten(changes, [*entries[:-1], slot, *others])

    def _rows_by_key(self, stage: Stage) -> Stage | None:
        """Group the rows of a product by the matrix that each picks."""
        for total in stage.reductions:
            for load in (x for x in body_of(total) if isinstance(x, Load)):
                for pick in lookups(load.offset):
                    rows = [axis for axis in stage.axes if axis in pick.variables]
                    others = [axis for axis in stage.axes if axis not in rows]
                    rest = variables(Rewriter({pick: 0}).dim(load.offset))
                    shared = pick.variables.isdisjoint(total.axes) and rest.isdisjoint(rows)
                    large = iterations(others) >= 4 and iterations([*others, *total.axes]) >= 128
                    few = pick.high * 8 < iterations(rows)
                    if shared and large and few and _listable(rows, [pick]):
                        parts = [x for s in stage.stores for x in (s.value, Position(s.offset))]
                        if all(store.is_plain for store in stage.stores):
                            group, entry, changes = self._by_key(rows, TRUE, pick, parts, 0)
                            return stage.rewritten(changes, [group, entry, *others])
        return None

    def _pays(self, guard: Value, ahead: int, width: int) -> bool:
        return width >= (4 if ahead else 24) and (guard is not TRUE or ahead > 0)

    def _ahead(self, accesses: Sequence[Load | Store]) -> int:
        """Prefetch from a table that cannot stay in the second-level cache between tiles."""
        return _AHEAD if any(footprint(x) > self._target.second_cache for x in accesses) else 0

    def _by_row(
        self,
        rows: Sequence[Var],
        slot: Var,
        guard: Value,
        picks: Sequence[Lookup],
        parts: Sequence[Value],
        ahead: int,
    ) -> tuple[Var, Rewriter]:
        """A loop over the used slots of a row, and how to put `parts` in terms of it."""
        columns: list[Var | Lookup] = list(dict.fromkeys(picks))
        columns += _remaining([slot], columns, parts)
        listing = self._listing([*rows, slot], guard, None, columns)
        group = ravel([row.index for row in rows], tuple(_capacity(row) for row in rows))
        entry, changes = _entries(listing, group, _capacity(slot), columns, ahead)
        return entry, Rewriter(changes)

    def _by_key(
        self, axes: Sequence[Var], guard: Value, key: Lookup, parts: Sequence[Value], ahead: int
    ) -> tuple[Var, Var, Rewriter]:
        """Loops over the keys that occur and over the entries of each."""
        columns = _remaining(axes, [key], parts) or [axes[0]]
        listing = self._listing(axes, guard, key, columns)
        assert listing.sorting is not None
        group = Var("group", _read(listing.sorting.key_count, 0, key.high + 2))
        entry, changes = _entries(listing, group.index, _capacity(*axes), columns, 0)
        changes[key] = _read(listing.sorting.keys, group.index, key.size, ahead)
        return group, entry, Rewriter(changes)

    def _listing(
        self, axes: Sequence[Var], guard: Value, key: Lookup | None, columns: Sequence[Var | Lookup]
    ) -> Listing:
        names, index = axes_over((axis.extent for axis in axes), "e")
        rename = Rewriter(dict(zip(axes, index, strict=True)))
        guard = rename.value(guard)
        listed = [*([key] if key else []), *columns]
        values = [apply("cast", dtypes.int32, Position(rename.dim(x.index))) for x in listed]
        identifier = (names, guard, key is None, *values)
        if identifier not in self._lists:
            name, entries = f"list{next(self._serials)}", _capacity(*axes)

            def buffer(part: str, size: int) -> Buffer:
                return Buffer(f"{name}_{part}", dtypes.int32, (size + _SLACK,), "workspace", True)

            groups, sorting = min(key.high + 1, entries) if key else _capacity(*axes[:-1]), None
            if key:
                unsorted = tuple(buffer(f"unsorted{n}", entries) for n in range(len(values)))
                extras = buffer("keys", groups), buffer("count", 1), buffer("cursors", key.high + 1)
                sorting = Sorting(*extras, unsorted, key.high + 1)
            homes = [buffer(str(n), entries) for n in range(len(columns))]
            homes = [sorting.unsorted[0], *homes] if sorting else homes
            stores = [
                Store(x, 0, value, None, guard) for x, value in zip(homes, values, strict=True)
            ]
            stage = Stage("sort ids" if key else "list ids", names, tuple(stores))
            listing = Listing(stage, buffer("starts", groups), buffer("lengths", groups), sorting)
            self._lists[identifier] = listing
            self._fresh.append(listing)
        return self._lists[identifier]


def _capacity(*axes: Var) -> int:
    return bounds(product(axis.extent for axis in axes))[1]


def _listable(axes: Sequence[Var], picks: Sequence[Lookup]) -> bool:
    fixed = not any(lookups(axis.extent) for axis in axes)
    return fixed and _capacity(*axes) <= _MOST_ENTRIES and all(x.high < 2**31 for x in picks)


def _remaining(
    axes: Sequence[Var], picks: Sequence[Var | Lookup], parts: Sequence[Value]
) -> list[Var | Lookup]:
    """The axes that `parts` still depend on once the list supplies the `picks`."""
    stand_ins = Rewriter({pick: Var("pick", pick.high + 1).index for pick in picks})
    used = frozenset().union(*(stand_ins.value(part).variables for part in parts))
    return [axis for axis in axes if axis in used]


def _read(buffer: Buffer, position: Dim, size: Dim, ahead: int = 0) -> Dim:
    return Lookup(Load(buffer, position), size, True, ahead).index


def _entries(
    listing: Listing, group: Dim, longest: int, columns: Sequence[Var | Lookup], ahead: int
) -> tuple[Var, dict[Any, Dim]]:
    entry = Var("entry", _read(listing.lengths, group, longest + 1))
    position = _read(listing.starts, group, _MOST_ENTRIES + 1) + entry.index
    stores = listing.stage.stores[-len(columns) :]
    # The true range and not its bound: a pack copies all of it, and a last tile is short.
    return entry, {
        column: _read(store.buffer, position, range_of(column), ahead * isinstance(column, Lookup))
        for column, store in zip(columns, stores, strict=True)
    }
