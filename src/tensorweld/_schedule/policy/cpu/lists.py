"""When it pays to list a tile's ids, to sort them, and to prefetch by them."""

from __future__ import annotations

import math

from tensorweld._core.index import ceiling_divide
from tensorweld._schedule.access import loads_in
from tensorweld._schedule.apply.cpu.entries import Entries
from tensorweld._schedule.apply.cpu.lists import SlotsQuestion, SortQuestion, StripsQuestion
from tensorweld._schedule.apply.cpu.prefetch import PrefetchQuestion
from tensorweld._schedule.choices import Prefetch, Slots, Sort, Strips
from tensorweld._schedule.policy.costs import footprint, iterations, usual
from tensorweld._schedule.policy.cpu.units import slab_bytes
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.expression import TRUE, lookups
from tensorweld._stages.stage import Stage

_SORTED_SLABS = 4  # sorting an entry costs about as much as adding one slab of it directly
_ADDS_FOR_A_KEY = 256  # a sort visits every possible key, and so needs that much work for each
_ENTRIES_FOR_A_KEY = 2  # counting unused slots, which are about half
_ROWS_FOR_A_MATRIX = 8  # with fewer, the rows that pick one do not fill a register block
_SMALLEST_MATRIX = (4, 128)  # columns, and elements, of a product that gains from blocks
_LISTED_COLUMNS = 24  # that repay listing an id, in tests and clamps saved
_PREFETCHED_COLUMNS = 4  # and in time not spent waiting for a large table
_ENTRIES_AHEAD, _GROUPS_AHEAD = 32, 12  # between a prefetch and its use; about memory's latency
_ROWS_AHEAD = 6  # the same, where each row has several entries
_PICKS_AHEAD = 12  # and where it has one, of a few lines
_LINES_AHEAD, _LEAST_STREAM = 20, 48 << 10  # in a matrix that is read once, of so many bytes
_STRIP_ROWS = 4096  # more give each id more entries, but their slab would leave the second cache
_MOST_PREFETCHES = 16  # for one input, in all the visits to a row


def choose_strips(question: StripsQuestion, target: CpuTarget) -> Strips:
    return Strips(_STRIP_ROWS)


def choose_sort(question: SortQuestion, target: CpuTarget) -> Sort:
    store = question.stage.stores[0]
    for number, (axes, _, (pick,), others, total) in enumerate(question.options):
        entries, width = iterations(axes), iterations(others)
        if total:
            columns, elements = _SMALLEST_MATRIX
            large = width >= columns and width * iterations(total.axes) >= elements
            if large and pick.high * _ROWS_FOR_A_MATRIX < entries:
                return Sort(number)
            continue
        wide = width * store.value.dtype.itemsize >= _SORTED_SLABS * slab_bytes(target)
        alone = wide and pick.high < entries * width // _ADDS_FOR_A_KEY
        # An owner's piece stays in its cache, so sorting only gains where it saves stores.
        shared = question.readers >= _SORTED_SLABS and pick.high * _ENTRIES_FOR_A_KEY < entries
        if alone or shared or question.is_early:
            return Sort(number, _GROUPS_AHEAD if footprint(store) > target.first_cache else 0)
    return Sort()


def choose_slots(question: SlotsQuestion, target: CpuTarget) -> Slots:
    return Slots(tuple(_ahead(question.stage, x, target) for x in question.options))


def _ahead(stage: Stage, entries: Entries, target: CpuTarget) -> int | None:
    """Prefetch from a table that cannot stay in the second-level cache between tiles."""
    accesses = loads_in(entries.total) if entries.total else stage.stores
    width = iterations(entries.others)
    if not entries.picks:
        return _GROUPS_AHEAD
    if any(lookups(x.offset) and footprint(x) > target.second_cache for x in accesses):
        return _ENTRIES_AHEAD if width >= _PREFETCHED_COLUMNS else None
    return 0 if width >= _LISTED_COLUMNS and entries.guard is not TRUE else None


def choose_prefetch(question: PrefetchQuestion, target: CpuTarget) -> Prefetch:
    """Ids take so little time to list that it would all be spent waiting for them.

    The rows that an owner reads were made by other threads, and lie too far apart for the processor
    to foresee. So do those that ids pick from a large table. And it loses a stream at the end of
    every page.
    """
    if sizes := [usual(x.stream) for x in question.options if x.stream != 0]:
        large = (n for n, size in enumerate(sizes) if size >= _LEAST_STREAM)
        return Prefetch(tuple(large), _LINES_AHEAD)
    tables = [usual(x.table) for x in question.options if x.table != 0]
    if tables:
        large = (n for n, size in enumerate(tables) if size > target.second_cache)
        return Prefetch(tuple(large), _PICKS_AHEAD)
    chosen = []
    for number, (own, outer, lines, *_) in enumerate(question.options):
        visits = math.prod(ceiling_divide(usual(x.axis.extent), x.block) for x in outer)
        if question.is_owned if own else lines * visits <= _MOST_PREFETCHES:
            chosen.append(number)
    return Prefetch(tuple(chosen), _ROWS_AHEAD if question.is_owned else 1)
