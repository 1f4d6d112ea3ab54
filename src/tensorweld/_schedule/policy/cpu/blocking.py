"""Choose a stage's vector axis, register block and loop order, by estimated cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.index import Var, ceiling_divide, variables
from tensorweld._schedule.access import (
    SQUARE,
    indices,
    lane_stride,
    loads_in,
    scales_blocks,
    siblings,
    streams,
)
from tensorweld._schedule.apply.cpu.blocks import BlocksQuestion
from tensorweld._schedule.apply.reshape import SpellingQuestion
from tensorweld._schedule.choices import Block, Blocks, Spelling
from tensorweld._schedule.policy.costs import (
    cost,
    footprint,
    iterations,
    power_of_two,
    steps,
    terms,
    usual,
)
from tensorweld._schedule.policy.cpu.cycles import Estimator, cycles, cycles_each
from tensorweld._schedule.policy.cpu.packing import Reuse
from tensorweld._schedule.policy.cpu.units import SLAB_VECTORS, noticed_bytes, slab_vectors
from tensorweld._schedule.steps import Loop
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.expression import Item, Load, Lookup, Reduce, Value, lookups, walk
from tensorweld._stages.stage import stride

_SPELLED_TERMS = 4  # a sum this short costs less than its loop
_INDEX_BYTES = 4  # vectors of indices are this narrow, where they can be
_LONGEST_BLOCK = 12  # copies along one axis; AVX2 has registers for no more sums
_DOT_PRODUCTS = 4  # side by side, each with vectors along its sum
_RUNNING_TOTALS = 8  # keep two adders busy, whose results take four cycles
_SPARE_REGISTERS = 2  # for an operand and an address
# Copies of elementwise work of up to so many steps. Longer work hides the loop by itself.
_PLAIN_COPIES = ((8, 4), (64, 2))
_LIGHT_STEPS = 32  # up to which loads and stores, and not arithmetic, set a stage's speed
_FAR = 64  # elements between lanes, at which a vector's loads fall on different pages soon
_JOINED_COST = 12  # of what follows dot products, which repays putting them into one vector
_SHORT_RUN = 32 << 10  # bytes; starting a stream from memory still shows in one this long
_WINDOW = 7  # an innermost axis of a sum that is no longer than this is written out
_UNROLLED = 4  # a product keeps a core so busy that even its loop's counting is worth saving
_BUSY_BLOCK = (8, 3)  # which holds from so many sums on, with at most so many items for each
_SUMMED_ROWS = 2  # that add to the same elements in one go
_WAITING_SUMS = 4  # registers that finished sums may hold while later ones are added
_MERGED_TERMS = 64  # in a sum, to repay the division that finds each copy's row
_MERGING = 1.02  # times the cycles, as each copy then has an address of its own


class _Option(NamedTuple):
    cycles: float
    first: Loop | None
    second: Loop | None
    sums_in_vectors: bool = False
    merged: bool = False  # the second loop with the one around it


def choose_spelling(question: SpellingQuestion, target: CpuTarget) -> Spelling:
    return Spelling(tuple(n for n, count in question.options.items() if count <= _SPELLED_TERMS))


def choose_blocks(question: BlocksQuestion, target: CpuTarget) -> Blocks:
    return next(ranked_blocks(question, target))


def ranked_blocks(question: BlocksQuestion, target: CpuTarget) -> Iterator[Blocks]:
    """Every register block that fits, the one with the fewest estimated cycles first."""
    blocking = _Blocking(question, target)
    return map(blocking.completed, sorted(blocking.options(), key=lambda option: option.cycles))


class _Blocking:
    def __init__(self, question: BlocksQuestion, target: CpuTarget) -> None:
        self.question, self.target = question, target
        self.stage = stage = question.stage
        values = [item for item in stage.items if isinstance(item, Value)]
        sizes = [
            x.dtype.itemsize for x in values if isinstance(x, Reduce) or dtypes.is_float(x.dtype)
        ]
        sizes += [min(x.dtype.itemsize, _INDEX_BYTES) for x in values]
        sizes += [store.buffer.dtype.itemsize for store in stage.stores]
        narrow = [_plain_itemsize(total) for total in stage.reductions]
        self.lanes = target.vector_bytes // max(narrow if narrow and all(narrow) else sizes)
        self.free = [axis for axis in stage.axes if question.is_free(axis, self.lanes)]
        reuse = Reuse(stage, question.setting) if question.setting else None
        self.estimator = Estimator(stage, self.lanes, reuse)
        self._scales_blocks = scales_blocks(stage)

    def options(self) -> Iterator[_Option]:
        for axis in [*reversed(self.free), None]:
            yield from self._blocks(axis, False)
        if self.stage.reductions and not self.stage.in_order:
            yield from self._blocks(self.free[-1] if self.free else None, True)

    def completed(self, option: _Option) -> Blocks:
        stage, (_, first, second, sums_in_vectors, merged) = self.stage, option
        blocks = {x.axis: x for x in (first, second) if x}
        loops = [blocks.get(axis, Loop(axis)) for axis in self._order(first)]
        spread = first if first and sums_in_vectors and self._streams(first) else None
        listed = tuple(
            Block(stage.axes.index(x.axis), x.lanes, x.copies, x is spread, merged and x is second)
            for x in loops
        )
        summed = [self._sum_order(total, option) for total in stage.reductions]
        pairs = list(zip(stage.reductions, summed, strict=True))
        orders = tuple(tuple(map(total.axes.index, axes)) for total, axes in pairs)
        spills = any(_count(total.body, loops) > _WAITING_SUMS for total in stage.reductions[:-1])
        if not sums_in_vectors:
            busy = any(_is_busy(total, axes[-1], loops) for total, axes in pairs)
            window = _WINDOW if any(len(axes) > 1 for axes in summed) else 0
            unrolled = _UNROLLED if busy else 1
            return Blocks(listed, orders, unrolled=unrolled, written_out=window, spills=spills)
        shortest = min(usual(axes[-1].extent) for axes in summed)
        room = _RUNNING_TOTALS // math.prod(loop.copies for loop in loops)
        copies = power_of_two(min(room, shortest // (2 * self.lanes)))
        epilogue = sum(map(cost, walk(stage.roots, into_sums=False)))
        joins = epilogue >= _JOINED_COST and sum(loop.copies > 1 for loop in loops) == 1
        return Blocks(listed, orders, self.lanes, copies, joins, spills=spills)

    def _sum_order(self, total: Reduce, option: _Option) -> Sequence[Var]:
        if option.sums_in_vectors:
            vector = self.estimator.vector_axis(total)
            return sorted(total.axes, key=lambda axis: axis is vector)
        if option.second is None or len(total.axes) == 1 or self.stage.in_order:
            return total.axes
        # Copies that slide along the innermost loop would share loads, and run out of registers.
        *outer, before, last = total.axes
        slides = usual(last.extent) <= _WINDOW and _slides(total, last, option.second.axis)
        return [*outer, last, before] if slides else total.axes

    def _streams(self, loop: Loop) -> bool:
        """Whether a block reads a large operand in runs so short that starting each one counts."""
        if loop.copies == 1 or loop.axis.extent % loop.copies != 0:
            return False
        return any(
            usual(load.buffer.bytes) > noticed_bytes(self.target)
            and load.buffer.role == "external"
            and footprint(load) * 2 > terms(self.stage) * load.dtype.itemsize
            and iterations(total.axes) * load.dtype.itemsize <= _SHORT_RUN
            and not self.estimator.is_repacked(load, self.estimator.vector_axis(total), total)
            for total in self.stage.reductions
            for load in loads_in(total)
        )

    def _blocks(self, first: Var | None, sums_in_vectors: bool) -> Iterator[_Option]:
        """Every register block that fits, with vectors along `first` or along the sums."""
        lanes = 1 if sums_in_vectors or first is None else self.lanes
        tallies = list(self.estimator.tallies(first if lanes > 1 else None, sums_in_vectors))
        if first is None:
            yield _Option(cycles(tallies, {}), None, None, sums_in_vectors)
        elif not self.stage.reductions:
            loop = Loop(first, lanes, self._plain_copies(first))
            second = self._across(first) or self._summed_rows(first)
            yield _Option(cycles_each(tallies, loop, None), loop, second)
        else:
            vectors = ceiling_divide(usual(first.extent), lanes)
            most = vectors if vectors <= _LONGEST_BLOCK else self._slab_vectors(first)
            # Half of a group's columns would leave the other half to a pass that overlaps nothing.
            least = min(vectors, 2) if self._scales_blocks and streams(self.stage) else 1
            for copies in range(
                least, min(vectors, _DOT_PRODUCTS if sums_in_vectors else most) + 1
            ):
                loop = Loop(first, lanes, copies)
                for second in self._seconds(first, copies):
                    yield _Option(cycles_each(tallies, loop, second), loop, second, sums_in_vectors)
                    if second and lanes > 1 and (lines := self._lines(first, second)):
                        found = cycles_each(tallies, loop, second, lines) * _MERGING
                        yield _Option(found, loop, second, merged=True)

    def _lines(self, vector: Var, second: Loop) -> int:
        """The extent of the loop around `second`, if its blocks might as well run on into that.

        They may in an image whose windows overlap or skip, since that is not packed along its rows.
        """
        stage, inner, reuse = self.stage, second.axis, self.estimator.reuse
        outer = stage.axes[max(stage.axes.index(inner) - 1, 0)]
        if not reuse or outer in (inner, vector) or outer not in self.free:
            return 0
        if not (isinstance(outer.extent, int) and isinstance(inner.extent, int)):
            return 0
        summed = [(x, total) for total in stage.reductions for x in loads_in(total)]
        alike = all((outer in x.variables) == (inner in x.variables) for x, _ in summed)
        windows = any(
            inner in x.variables and (stride(x.offset, inner) == 2 or not reuse.reads(x, total))
            for x, total in summed
        )
        long = max(iterations(total.axes) for total in stage.reductions) >= _MERGED_TERMS
        return outer.extent if alike and windows and long else 0

    def _slab_vectors(self, axis: Var) -> int:
        summed = ((total, load) for total in self.stage.reductions for load in loads_in(total))
        sizes = [
            load.dtype.itemsize
            for total, load in summed
            if axis in load.variables
            and any(not x.variables.isdisjoint(total.axes) for x in lookups(load.offset))
        ]
        return slab_vectors(self.lanes, max(sizes)) if sizes else SLAB_VECTORS

    def _seconds(self, first: Var, copies: int) -> Iterator[Loop | None]:
        yield None
        # Beside each sum stands a block's integer total, and there is a scale.
        each, spare = (2, _SPARE_REGISTERS + 1) if self._scales_blocks else (1, _SPARE_REGISTERS)
        for axis in (axis for axis in self.free if axis is not first):
            for count in range(2, min(usual(axis.extent), _LONGEST_BLOCK) + 1):
                if each * copies * count + min(copies, count) + spare <= self.target.registers:
                    yield Loop(axis, 1, count)

    def _plain_copies(self, axis: Var) -> int:
        if self._scatters():
            return slab_vectors(self.lanes, self.stage.stores[0].value.dtype.itemsize)
        count, table = steps(self.stage.items), _PLAIN_COPIES[self._transposes(axis) :]
        return next((copies for most, copies in table if count <= most), 1)

    def _across(self, vector: Var) -> Loop | None:
        """Copies along the rows of an operand whose columns the vectors run down."""
        stage = self.stage
        if steps(stage.items) <= _LIGHT_STEPS and all(store.is_plain for store in stage.stores):
            for load in stage.loads:
                apart = (lane_stride(load.offset, vector, self.lanes) or 0) >= SQUARE
                if apart and not self.estimator.is_repacked(load, vector, None):
                    for axis in self.free:
                        if stride(load.offset, axis) == 1 and usual(axis.extent) >= SQUARE:
                            return Loop(axis, 1, SQUARE)
        return None

    def _summed_rows(self, vector: Var) -> Loop | None:
        """Rows that add to the same elements go together, which loads and stores those once."""
        stores, (*_, row, last) = self.stage.stores, (None, *self.stage.axes)
        if row is None or last is not vector or steps(self.stage.items) > _LIGHT_STEPS:
            return None
        if any(s.guard.variables for s in stores) or lookups(row.extent):
            return None
        shared = any(store.combine and row not in variables(store.offset) for store in stores)
        return Loop(row, 1, _SUMMED_ROWS) if shared and self.question.can_repeat(row) else None

    def _scatters(self) -> bool:
        """Whether the stage adds one row to several, and so should hold it in registers."""
        (store, *others), axes = self.stage.stores, self.stage.axes
        rows = [load for load in self.stage.loads if axes[-1] in load.variables]
        reused = not any(load.variables.issuperset(axes) for load in rows)
        return bool(lookups(store.offset)) and not others and reused

    def _transposes(self, axis: Var) -> bool:
        loads = (x for x in self.stage.loads if not lookups(x.offset))
        far = (x for x in loads if abs(lane_stride(x.offset, axis, self.lanes) or 0) >= _FAR)
        return not all(self.estimator.is_repacked(load, axis, None) for load in far)

    def _order(self, first: Loop | None) -> list[Var]:
        """Columns go innermost, unless the same block of them serves many rows."""
        stage, axes = self.stage, list(self.stage.axes)
        if first is None:
            return axes
        column = first.axis
        axes.remove(column)
        position = len(axes)
        if self._scatters() and not stage.reductions:
            position = 0
        elif self._transposes(column) and not stage.reductions:
            position = max(position - 1, 0)
        for total in stage.reductions:
            for load in loads_in(total):
                direct = indices(load.offset)
                sparse = any(not x.variables.isdisjoint(total.axes) for x in lookups(load.offset))
                limit = self.target.first_cache if sparse else self.target.second_cache // 2
                if column in direct and self._scales_blocks:
                    size = footprint(load) * len(siblings(load, total))
                    if size > limit:  # a group of columns is a loop of its own
                        axes.sort(key=lambda axis: axis not in direct)
                        position = min(position, sum(axis in direct for axis in axes))
                elif column in direct and footprint(load) > limit:
                    moving = direct if sparse else load.variables
                    sharing = (n for n, axis in enumerate(axes) if axis not in moving)
                    position = min(position, next(sharing, position))
        bounding = (n + 1 for n, axis in enumerate(axes) if axis in variables(column.extent))
        position = max([position, *bounding])
        return [*axes[:position], column, *axes[position:]]


def _plain_itemsize(total: Reduce) -> int:
    """Of a sum that adds up looked-up rows of narrow integers as they are, and otherwise 0.

    Those then fill whole vectors, although the wider work after the sum takes several each.
    """
    term, size = total.body, total.dtype.itemsize
    is_row = isinstance(term, Load) and bool(lookups(term.offset))
    return size if is_row and dtypes.is_integer(total.dtype) and size < _INDEX_BYTES else 0


def _count(item: Item, loops: Sequence[Loop]) -> int:
    """How many different copies of `item` a block has."""
    return math.prod(loop.copies for loop in loops if loop.axis in item.variables)


def _slides(total: Reduce, term: Var, copy: Var) -> bool:
    """Whether the next copy loads what this one loads for a later term."""
    steps = ((stride(x.offset, term), stride(x.offset, copy)) for x in loads_in(total))
    return any(a and b and b % a == 0 and 0 < b // a < usual(term.extent) for a, b in steps)


def _is_busy(total: Reduce, last: Var, loops: Sequence[Loop]) -> bool:
    sums, items = _count(total.body, loops), walk([total.body])
    least, most_each = _BUSY_BLOCK
    if sums < least or last.high < _WINDOW or any(isinstance(item, Lookup) for item in items):
        return False
    # Steps that share loads, as along a convolution's window, would run out of registers.
    sliding = any(_slides(total, last, x.axis) for x in loops if x.lanes == 1 < x.copies)
    return not sliding and sum(_count(item, loops) for item in items) <= most_each * sums
