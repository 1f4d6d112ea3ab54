"""Turn loops over ids into loops over lists that are made once for each tile.

Listing the used slots of each row takes tests and clamps out of the hot loop, and lets it
prefetch. Listing entries by id turns a scatter into a gather, which adds in registers, and turns
rows that pick the same weights into an ordinary matrix product.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import (
    Dim,
    Var,
    ceiling_divide,
    minimum,
    ravel,
    variables,
)
from tensorweld._schedule.access import guard_of, range_of
from tensorweld._schedule.apply.cpu.entries import (
    MOST_ENTRIES,
    Entries,
    capacity,
    compactable,
    sortable,
)
from tensorweld._schedule.apply.cpu.shelves import Early, shelf_for
from tensorweld._schedule.choices import Slots, Sort, Strips
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._schedule.steps import LIST_SLACK, TILE_START, Listing, Local, Sorting
from tensorweld._stages.canonical import form
from tensorweld._stages.expression import (
    TRUE,
    Buffer,
    Load,
    Lookup,
    Position,
    Rewriter,
    Value,
    apply,
    read_by,
    reduce,
)
from tensorweld._stages.stage import Stage, Store, axes_over

_C = TypeVar("_C", Sort, Slots)

_MOST_SHORT = 2**16 - 1  # up to which a list can hold uint16 in place of int32


@dataclass(frozen=True, eq=False)
class _ListQuestion(StageQuestion[_C]):
    options: list[Entries]
    readers: int  # how many tasks would share each list
    is_early: bool  # whether it would be made beforehand, for all tiles

    @property
    def key(self) -> Hashable:
        # Which ids are known beforehand cannot be told from the stage.
        picks = (pick for entries in self.options for pick in entries.picks if self.is_early)
        places = tuple(map(self.stage.items.index, picks))
        return form(self.stage), self.readers, self.is_early, places


class SortQuestion(_ListQuestion[Sort]):
    kind = Sort

    def allows(self, choice: Sort) -> bool:
        return choice.pick in (None, *range(len(self.options))) and 0 <= choice.ahead < LIST_SLACK


class SlotsQuestion(_ListQuestion[Slots]):
    kind = Slots

    def allows(self, choice: Slots) -> bool:
        near = all(ahead is None or 0 <= ahead < LIST_SLACK for ahead in choice.ahead)
        return near and len(choice.ahead) == len(self.options)


class StripsQuestion(StageQuestion[Strips]):
    kind = Strips

    def allows(self, choice: Strips) -> bool:
        return choice.rows is None or choice.rows > 1


def _in_strips(stage: Stage, rows: int) -> tuple[Var, Stage]:
    """Give the first axis a loop over strips. Each strip's list then has a size that is known."""
    first, *rest = stage.axes
    strip = Var("strip", ceiling_divide(first.extent, rows))
    even = first.extent % rows == 0
    within = Var(first.name, rows if even else minimum(rows, first.extent - strip.index * rows))
    changes = Rewriter({first: strip.index * rows + within.index})
    return strip, stage.rewritten(changes, [strip, within, *rest])


class Lister:
    """Rewrites the stages of one region. Stages that need the same list share it.

    If it is told what is `settled` before the region begins, lists of that may be made `early`.
    """

    def __init__(self, chooser: Chooser, readers: int, settled: Set[Buffer] | None) -> None:
        self._chooser, self._readers, self._settled = chooser, readers, settled
        self.early: list[Early] = []
        self._shelves: dict[Buffer, Buffer] = {}
        self._strip: Var | None = None  # of the stage at hand, if its lists are early
        self._lists: dict[Hashable, Listing] = {}
        self._fresh: list[Listing] = []
        self._serials = itertools.count()

    def listed(self, stage: Stage) -> tuple[list[Listing], Stage]:
        """The stage over the chosen lists, and those of them that must be made before it."""
        self._fresh, self._strip = [], None
        if self._can_list_early(stage) and (rows := self._chooser.ask(StripsQuestion(stage)).rows):
            self._strip, stage = _in_strips(stage, rows)
        elif not any(isinstance(item, Lookup) for item in stage.items):
            return [], stage
        is_early = self._strip is not None
        if options := self._options(stage, sortable):
            sort = self._chooser.ask(SortQuestion(stage, options, self._readers, is_early))
            if sort.pick is not None:
                stage = self._sorted(stage, options[sort.pick], sort.ahead)
        if options := self._options(stage, compactable):
            slots = self._chooser.ask(SlotsQuestion(stage, options, self._readers, is_early))
            pairs = zip(options, slots.ahead, strict=True)
            stage = self._compacted(stage, [(x, ahead) for x, ahead in pairs if ahead is not None])
        return self._fresh, stage

    def _can_list_early(self, stage: Stage) -> bool:
        if self._settled is None or len(stage.axes) < 2 or _varies(stage.axes[0].extent):
            return False
        parts = (x for x in [*stage.items, *(s.guard for s in stage.stores)] if x is not TRUE)
        deciding = (x for x in parts if isinstance(x, Lookup) or x is stage.stores[0].guard)
        return any(stage.axes[0] in x.variables and self._is_settled([x]) for x in deciding)

    def _is_settled(self, roots: Sequence[Value | Lookup]) -> bool:
        local = any(isinstance(x, Local) for root in roots for x in root.variables)
        return not local and read_by(*roots) <= (self._settled or set())

    def _options(self, stage: Stage, find: Callable[[Stage], Iterator[Entries]]) -> list[Entries]:
        if self._strip is None:
            return list(find(stage))
        return [
            x
            for x in find(replace(stage, axes=tuple(x for x in stage.axes if x is not self._strip)))
            if self._is_settled([x.guard, *x.picks]) and not any(_varies(y.extent) for y in x.axes)
        ]

    def _outer(self, stage: Stage) -> list[Var]:
        return [axis for axis in stage.axes if axis is self._strip]

    def forget(self, changed: Set[Buffer]) -> None:
        for key, listing in list(self._lists.items()):
            if not changed.isdisjoint(listing.stage.buffers):
                del self._lists[key]

    def _sorted(self, stage: Stage, entries: Entries, ahead: int) -> Stage:
        if entries.total:
            parts = [x for s in stage.stores for x in (s.value, Position(s.offset))]
            group, entry, changes = self._by_key(entries, parts, ahead)
            return stage.rewritten(changes, [*self._outer(stage), group, entry, *entries.others])
        (store,) = stage.stores
        assert store.combine is not None
        group, entry, changes = self._by_key(entries, [store.value], ahead)
        value = reduce(store.combine, [entry], changes.value(store.value))
        summed = Store(store.buffer, changes.dim(store.offset), value, store.combine)
        return replace(stage, axes=(*self._outer(stage), group, *entries.others), stores=(summed,))

    def _compacted(self, stage: Stage, chosen: Sequence[tuple[Entries, int]]) -> Stage:
        sums = {}
        for entries, ahead in chosen:
            if total := entries.total:
                term = guard_of(total)[1]
                slot, changes = self._by_row(entries, [term], ahead)
                sums[total] = reduce(total.combine, [slot], changes.value(term))
                continue
            parts = [x for store in stage.stores for x in (store.value, Position(store.offset))]
            slot, changes = self._by_row(entries, parts, ahead)
            stage = replace(stage, stores=tuple(replace(x, guard=TRUE) for x in stage.stores))
            axes = [*self._outer(stage), *entries.axes[:-1], slot, *entries.others]
            stage = stage.rewritten(changes, axes)
        return stage.rewritten(Rewriter(sums)) if sums else stage

    def _by_row(self, entries: Entries, parts: Sequence[Value], ahead: int) -> tuple[Var, Rewriter]:
        """A loop over the used slots of a row, and how to put `parts` in terms of it."""
        *rows, slot = entries.axes
        columns: list[Var | Lookup] = list(dict.fromkeys(entries.picks))
        columns += _remaining([slot], columns, parts)
        listing = self._listing(entries, None, columns)
        group = ravel([row.index for row in rows], tuple(capacity(row) for row in rows))
        entry, changes = self._entries(listing, group, capacity(slot), columns, ahead)
        return entry, Rewriter(changes)

    def _by_key(
        self, entries: Entries, parts: Sequence[Value], ahead: int
    ) -> tuple[Var, Var, Rewriter]:
        """Loops over the keys that occur and over the entries of each."""
        axes, (key,) = entries.axes, entries.picks
        columns = _remaining(axes, [key], parts) or [axes[0]]
        listing = self._listing(entries, key, columns)
        assert listing.sorting is not None
        group = Var("group", self._read(listing.sorting.key_count, 0, key.high + 2))
        entry, changes = self._entries(listing, group.index, capacity(*axes), columns, 0)
        changes[key] = self._read(listing.sorting.keys, group.index, key.size, ahead)
        return group, entry, Rewriter(changes)

    def _listing(
        self, found: Entries, key: Lookup | None, columns: Sequence[Var | Lookup]
    ) -> Listing:
        axes, strip = found.axes, self._strip
        place = {strip: TILE_START.index} if strip else {}
        names, index = axes_over((Rewriter(place).dim(axis.extent) for axis in axes), "e")
        rename = Rewriter(place | dict(zip(axes, index, strict=True)))
        guard = rename.value(found.guard)
        listed = [*([key] if key else []), *columns]
        # A list that waits for all tiles takes much memory, and passes through the caches often.
        short = [bool(strip) and x is not key and x.high <= _MOST_SHORT for x in listed]
        values = [
            apply("cast", dtypes.uint16 if fits else dtypes.int32, Position(rename.dim(x.index)))
            for x, fits in zip(listed, short, strict=True)
        ]
        identifier = (strip, names, guard, key is None, *values)
        if identifier not in self._lists:
            name, entries = f"list{next(self._serials)}", capacity(*axes)

            def buffer(part: str, size: int, dtype: DType = dtypes.int32) -> Buffer:
                return Buffer(f"{name}_{part}", dtype, (size + LIST_SLACK,), "workspace", True)

            groups, sorting = min(key.high + 1, entries) if key else capacity(*axes[:-1]), None
            if key:
                unsorted = tuple(
                    buffer(f"unsorted{n}", entries, x.dtype) for n, x in enumerate(values)
                )
                extras = buffer("keys", groups), buffer("count", 1), buffer("cursors", key.high + 1)
                sorting = Sorting(*extras, unsorted, key.high + 1)
            homes = [buffer(str(n), entries, x.dtype) for n, x in enumerate(values[bool(key) :])]
            homes = [sorting.unsorted[0], *homes] if sorting else homes
            stores = [
                Store(x, 0, value, None, guard) for x, value in zip(homes, values, strict=True)
            ]
            stage = Stage("sort ids" if key else "list ids", names, tuple(stores))
            listing = Listing(stage, buffer("starts", groups), buffer("lengths", groups), sorting)
            self._lists[identifier] = listing
            if strip:
                shelves = {x: shelf_for(x, strip.extent) for x in listing.results}
                self.early.append(Early(listing, strip.extent, shelves))
                self._shelves |= shelves
            else:
                self._fresh.append(listing)
        return self._lists[identifier]

    def _read(self, buffer: Buffer, position: Dim, size: Dim, ahead: int = 0) -> Dim:
        if self._strip:
            buffer = self._shelves[buffer]
            position += self._strip.index * buffer.shape[1]
        return Lookup(Load(buffer, position), size, True, ahead).index

    def _entries(
        self,
        listing: Listing,
        group: Dim,
        longest: int,
        columns: Sequence[Var | Lookup],
        ahead: int,
    ) -> tuple[Var, dict[Any, Dim]]:
        entry = Var("entry", self._read(listing.lengths, group, longest + 1))
        position = self._read(listing.starts, group, MOST_ENTRIES + 1) + entry.index
        stores = listing.stage.stores[-len(columns) :]
        far = [x for x in columns if isinstance(x, Lookup)] or columns
        # The true range and not its bound: a pack copies all of it, and a last tile is short.
        return entry, {
            column: self._read(store.buffer, position, range_of(column), ahead * (column in far))
            for column, store in zip(columns, stores, strict=True)
        }


def _varies(extent: Dim) -> bool:
    """Whether it differs from tile to tile."""
    return any(isinstance(x, Local) for x in variables(extent))


def _remaining(
    axes: Sequence[Var], picks: Sequence[Var | Lookup], parts: Sequence[Value]
) -> list[Var | Lookup]:
    """The axes that `parts` still depend on once the list supplies the `picks`."""
    stand_ins = Rewriter({pick: Var("pick", pick.high + 1).index for pick in picks})
    used = frozenset().union(*(stand_ins.value(part).variables for part in parts))
    return [axis for axis in axes if axis in used]
