"""A stable sort of a scatter's entries by their rows, as stages in which no iterations meet.

It is a radix sort from the lowest digit. An entry goes after those with a smaller digit, those with
its own in earlier blocks, and those with its own earlier in its block.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.index import Dim, Var, bounds, ceiling_divide, minimum, ravel
from tensorweld._schedule.apply.gpu.integers import (
    MOST,
    both,
    computed,
    counts,
    either,
    integer,
    looked_up,
)
from tensorweld._stages.expression import TRUE, Buffer, Load, Value, apply, holds, reduce
from tensorweld._stages.stage import Stage, Store, axes_over

NAME = "sort ids"
# A long sum is taken over runs of so many terms, and then over runs of those. Of 2**31 terms, 8,192
# sums are then left, so that the loops of a thread stay within `MOST_TRIPS`.
RUNS = (256, 1024)
_DIGIT_BITS = 8  # a block of `RUNS[0]` entries then has no more counts than entries


class Sorted(NamedTuple):
    """Entries in the order of their keys. The key `rows` is that of an entry without a row."""

    entries: Dim
    rows: Dim
    keys: Buffer
    order: Buffer  # where each entry stood before
    spans: Buffer  # for each key, where its entries start and end

    @property
    def slots(self) -> Dim:
        """Each row in use has one. A few entries must not cost a walk through a large table."""
        return minimum(self.rows, self.entries)

    def in_slot(self, slot: Dim) -> tuple[Value, Value, Value]:
        """A row, and the start and end of its entries. In an unused slot these two are equal."""
        by_rows = holds(self.entries - self.rows)
        row = either(by_rows, slot, Load(self.keys, slot))
        start, end = (Load(self.spans, 2 * looked_up(row, self.rows + 1) + n) for n in (0, 1))
        leads = both(computed("equal", start, slot), computed("less", row, self.rows))
        return row, start, either(by_rows, end, either(leads, end, start))


def runs_within(terms: Dim) -> list[int]:
    """Those of `RUNS` that so many terms may fill."""
    lengths = itertools.accumulate(RUNS, operator.mul)
    return [run for run, length in zip(RUNS, lengths, strict=True) if length <= bounds(terms)[1]]


def sort(entry: Var, key: Value, rows: Dim) -> tuple[list[Stage], Sorted]:
    """`key` is an int32 for each `entry`, from 0 up to and including `rows`."""
    entries, keys = entry.extent, counts("keys", entry.extent)
    stages = [Stage(NAME, (entry,), (Store(keys, entry.index, key),))]
    order, highest = None, min(bounds(rows)[1], MOST)
    if bounds(entries)[1] <= RUNS[0]:
        keys, order = _moved(stages, entry, _place_among_few(entry, keys), keys, order)
    else:
        passes = ceiling_divide(highest.bit_length(), _DIGIT_BITS)
        bits = ceiling_divide(highest.bit_length(), passes)
        for shift in range(0, highest.bit_length(), bits):
            digits = _Digits(keys, shift, bits, min(1 << bits, (highest >> shift) + 1))
            keys, order = _moved(stages, entry, digits.place(stages, entry), keys, order)
    assert order is not None
    found = Sorted(entries, rows, keys, order, counts("spans", rows + 1, 2))
    return [*stages, *_spans(entry, found)], found


def _place_among_few(entry: Var, keys: Buffer) -> Value:
    other = Var("other", entry.extent)
    theirs, own = Load(keys, other.index), Load(keys, entry.index)
    ties = integer(holds(entry.index - 1 - other.index))  # the earlier of equal keys comes first
    return reduce("add", [other], integer(computed("less", theirs, computed("add", own, ties))))


class _Digits(NamedTuple):
    keys: Buffer
    shift: int
    bits: int
    values: int  # that a digit can have

    def at(self, position: Dim) -> Value:
        shifted = computed("shift_right", Load(self.keys, position), self.shift)
        return computed("and", shifted, (1 << self.bits) - 1)

    def tally(self, digit: Value | Dim, block: Dim, length: Dim) -> Value:
        """How many of a block's first `length` entries have `digit`."""
        other = Var("other", length)
        found = self.at(block * RUNS[0] + other.index)
        return reduce("add", [other], integer(computed("equal", found, digit)))

    def place(self, stages: list[Stage], entry: Var) -> Value:
        """Where `entry` goes in this pass. The stages that this needs are added to `stages`."""
        blocks = ceiling_divide(entry.extent, RUNS[0])
        shape = (self.values, blocks)
        axes, (block, digit) = axes_over(shape[::-1])  # neighbouring threads read the same keys
        tallies = counts("tallies", self.values * blocks)
        tally = self.tally(digit, block, minimum(RUNS[0], entry.extent - block * RUNS[0]))
        stages.append(Stage(NAME, axes, (Store(tallies, ravel((digit, block), shape), tally),)))
        starts = _sums_before(stages, tallies)
        own, block, rank = self.at(entry.index), entry.index // RUNS[0], entry.index % RUNS[0]
        start = Load(starts, ravel((looked_up(own, self.values), block), shape))
        return computed("add", start, self.tally(own, block, rank))


def _sums_before(stages: list[Stage], numbers: Buffer) -> Buffer:
    """For each of `numbers`, the sum of those before it."""
    axes, (own,) = axes_over(numbers.shape)
    starts, parts, position = counts("starts", *numbers.shape), [], own
    for run in runs_within(numbers.size):
        totals, term = counts("totals", numbers.size // run), Var("term", run)
        runs, (which,) = axes_over(totals.shape)
        total = reduce("add", [term], Load(numbers, which * run + term.index))
        stages.append(Stage(NAME, runs, (Store(totals, which, total),)))
        term = Var("term", position % run)
        parts.append(reduce("add", [term], Load(numbers, position // run * run + term.index)))
        numbers, position = totals, position // run
    term = Var("term", minimum(position, most_left(len(parts))))
    parts.append(reduce("add", [term], Load(numbers, term.index)))
    total = functools.reduce(functools.partial(computed, "add"), parts)
    stages.append(Stage(NAME, axes, (Store(starts, own, total),)))
    return starts


def most_left(levels: int) -> int:
    """How many sums there can be after `levels` rounds, if `runs_within` gave no further one."""
    if levels < len(RUNS):
        return RUNS[levels]
    return functools.reduce(operator.floordiv, RUNS, MOST)


def _moved(
    stages: list[Stage], entry: Var, place: Value, keys: Buffer, order: Buffer | None
) -> tuple[Buffer, Buffer]:
    moved = counts("keys", entry.extent), counts("order", entry.extent)
    values = Load(keys, entry.index), Load(order, entry.index) if order else integer(entry.index)
    offset = looked_up(place, entry.extent)
    stores = (Store(x, offset, y, distinct=True) for x, y in zip(moved, values, strict=True))
    stages.append(Stage(NAME, (entry,), tuple(stores)))
    return moved


def _spans(entry: Var, found: Sorted) -> Iterator[Stage]:
    """Only slots that are rows can name a key that no entry has, so only those are cleared."""
    if bounds(found.entries - found.rows)[1] >= 0:
        axes, (position,) = axes_over([2 * found.slots])
        yield Stage(NAME, axes, (Store(found.spans, position, integer(0)),))
    own, last = Load(found.keys, entry.index), found.entries - 1
    neighbours = entry.index - minimum(entry.index, 1), minimum(entry.index + 1, last)
    is_outermost = holds(-entry.index), holds(entry.index - last)
    stores = []
    for side in (0, 1):
        differs = computed("not_equal", own, Load(found.keys, neighbours[side]))
        guard = apply("where", dtypes.bool_, is_outermost[side], TRUE, differs)
        offset = 2 * looked_up(own, found.rows + 1) + side
        stores.append(Store(found.spans, offset, integer(entry.index + side), None, guard, True))
    yield Stage(NAME, (entry,), tuple(stores))
