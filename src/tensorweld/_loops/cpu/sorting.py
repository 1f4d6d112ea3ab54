"""Generate a quicksort of signed integers, or of floats without NaN, in place and in vectors.

A range knows the bounds of its keys. So equal keys end it at once, and if pivots keep falling
badly, halving the bounds instead finishes within as many steps as a key has bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType, int32, int64
from tensorweld._core.index import LARGEST, bounds
from tensorweld._loops.cpu.dots import Instructions
from tensorweld._loops.cpu.sorting_networks import ordered_pair, sorted_vectors
from tensorweld._loops.cpu.values import VectorEmitter, heed
from tensorweld._loops.emitter import least
from tensorweld._loops.ir import Builder, Cell, Function, Register
from tensorweld._schedule.steps import RANGE_FIELDS, SORT_STACK, TILE_START, Routine
from tensorweld._stages.expression import Buffer

_WORDS = 8  # of 32 bits in a vector; the table of orders grows as two to the power of its lanes
_NETWORKS = (4, 8, 16)  # vectors that are sorted in registers
_AT_ONCE = 8  # vectors that a partition reads from one end; at most half of the largest network
_PATIENCE = SORT_STACK - 64 - 2  # levels of sampled pivots; the stack must also hold a level a bit
_LONG = 1 << 18  # elements, before which a range asks whether the call is to stop
_FEW_WANTED = 16  # under one such part of a range, the pivot is the least of its samples


class _Range(NamedTuple):
    start: Register
    stop: Register
    low: Register  # as ranks
    high: Register
    depth: Register


def generate_sort(routine: Routine, native: Instructions) -> Function:
    sorter = _Sorter(routine, native)
    builder, level, dtype = sorter.builder, routine.level, sorter.keys.dtype
    with builder.loop(0, sorter.dim(routine.rows)) as number:
        row = sorter.dim(TILE_START.index) + number
        line, piece = row >> level, (row & (1 << level) - 1) + (1 << level)
        start, ranges = line * sorter.dim(routine.shape[1]), routine.operands[-1]
        wanted, heap = start + sorter.dim(sorter.count), line * (2 << routine.levels)
        if level:
            own = _load(ranges, heap + piece)
        else:
            limits = (_rank(builder.constant(x, dtype)) for x in dtypes.extremes(dtype))
            own = _Range(start, start + sorter.dim(routine.shape[1]), *limits, builder.constant(0))  # type: ignore[call-arg]
        if level < routine.levels:
            sorter.halve(own, wanted, ranges, heap + piece * 2)
        elif sorter.longest <= sorter.networked:
            sorter.finish(own.start, own.stop - own.start)
        else:
            sorter.sort(own, wanted)
    return builder.function


def _load(buffer: Buffer, number: Register) -> _Range:
    return _Range(
        *(number.builder.load(buffer, number * RANGE_FIELDS + n) for n in range(RANGE_FIELDS))
    )


def _store(buffer: Buffer, number: Register, part: _Range) -> None:
    for n, value in enumerate(part):
        number.builder.store(buffer, number * RANGE_FIELDS + n, value)


def _integers(dtype: DType) -> DType:
    return int32 if dtype.itemsize == 4 else int64


def _rank(key: Register) -> Register:
    """An int64 in the order of the keys, so that every key has a next one."""
    if not dtypes.is_float(key.dtype):
        return key.to(int64)
    bits, size = (x.bits_as(_integers(key.dtype)) for x in (key, abs(key)))
    return (bits < 0).choose(-size, size).to(int64)


def _key(rank: Register, dtype: DType) -> Register:
    if not dtypes.is_float(dtype):
        return rank.to(dtype)
    size = (rank < 0).choose(-rank, rank).to(_integers(dtype)).bits_as(dtype)
    return (rank < 0).choose(-size, size)


@cache
def _orders(lanes: int) -> bytes:
    """For each mask, the words of the lanes that are set in it, and then those of the others."""
    unset = ~np.arange(1 << lanes)[:, None] >> np.arange(lanes) & 1
    each = _WORDS // lanes
    words = np.argsort(unset, kind="stable")[..., None] * each + np.arange(each)
    return bytes(words.astype(np.int32).tobytes())


class _Sorter:
    def __init__(self, routine: Routine, native: Instructions) -> None:
        assert isinstance(routine.op, ops.SortKeys)
        self.builder, self.count = Builder(), routine.op.count
        self.dim, self.is_partial = VectorEmitter(self.builder).dim, self.count != routine.shape[1]
        self.permutes = ("permute", _WORDS) in native
        self.keys, self.room, self.stack = routine.operands[:3]
        self.lanes = 4 * _WORDS // self.keys.dtype.itemsize
        self.networked = _NETWORKS[-1] * self.lanes
        self.shortest, self.longest = bounds(routine.shape[1])
        if routine.levels or self.longest > self.networked:
            self.shortest = 0

    def _is_open(self, part: _Range, wanted: Register) -> Register:
        return (part.low < part.high) & (part.start < wanted)

    def halve(self, part: _Range, wanted: Register, ranges: Buffer, first: Register) -> None:
        """Store two ranges that make up `part`. If it is short, one of them is empty."""
        _store(ranges, first, part)
        _store(ranges, first + 1, part._replace(start=part.stop))
        is_long = part.stop - part.start > self.networked
        with self.builder.when(self._is_open(part, wanted) & is_long):
            for n, half in enumerate(self._halves(part, wanted)):
                _store(ranges, first + n, half)

    def sort(self, whole: _Range, wanted: Register) -> None:
        builder = self.builder
        _store(self.stack, builder.constant(0), whole)
        height = builder.cell(builder.constant(1))
        with builder.loop(0, LARGEST):
            with builder.when((top := height.get() - 1) < 0):
                builder.effect("leave")
            part = _load(self.stack, top)
            height.set(top)
            size, is_open = part.stop - part.start, self._is_open(part, wanted)
            with builder.when(is_open & (size <= self.networked)):
                self.finish(part.start, size)
            with builder.when(is_open & (size > self.networked)):
                for n, half in enumerate(reversed(self._halves(part, wanted))):
                    _store(self.stack, top + n, half)
                height.set(top + 2)

    def _halves(self, part: _Range, wanted: Register) -> tuple[_Range, _Range]:
        with self.builder.when(part.stop - part.start >= _LONG):
            heed(self.builder)
        middle = (part.low & part.high) + ((part.low ^ part.high) >> 1)
        sampled = least(_rank(self._sampled(part, wanted)), part.high - 1)
        pivot = (part.depth < _PATIENCE).choose(sampled, middle)
        cut, depth = (
            self._partition(part.start, part.stop, _key(pivot, self.keys.dtype)),
            part.depth + 1,
        )
        lower = _Range(part.start, cut, part.low, pivot, depth)
        return lower, _Range(cut, part.stop, pivot + 1, part.high, depth)

    def _sampled(self, part: _Range, wanted: Register) -> Register:
        """The median of two vectors of keys from all over the range."""
        builder, size, count = self.builder, part.stop - part.start, 2 * self.lanes
        step = size >> count.bit_length() - 1
        keys = [builder.load(self.keys, part.start + (step >> 1) + step * n) for n in range(count)]
        lower, _ = sorted_vectors([builder.assemble(keys[n::2]) for n in range(2)])
        median = lower.lane(self.lanes - 1)
        if not self.is_partial:
            return median
        return ((wanted - part.start) * _FEW_WANTED < size).choose(lower.lane(0), median)

    def _partition(self, start: Register, stop: Register, pivot: Register) -> Register:
        """Move the keys up to `pivot` to the front, and say where the others begin.

        Some from both ends are set aside. Reading from the end that has less room then always
        leaves enough at each for whole vectors to be stored.
        """
        builder, lanes, block = self.builder, self.lanes, _AT_ONCE * self.lanes
        self._set_aside(start, 0)
        self._set_aside(stop - block, block)
        ends = builder.cell(start), builder.cell(stop)
        unread = builder.cell(start + block), builder.cell(stop - block)
        inner = stop - start - 2 * block
        with builder.loop(0, inner >> block.bit_length() - 1):
            first, last = (x.get() for x in unread)
            in_front = first - ends[0].get() <= ends[1].get() - last
            source = in_front.choose(first, last - block)
            unread[0].set(in_front.choose(first + block, first))
            unread[1].set(in_front.choose(last, last - block))
            for keys in [
                builder.load(self.keys, source + n, lanes) for n in range(0, block, lanes)
            ]:
                self._place(keys, pivot, ends)
        self._set_aside(unread[0].get(), 2 * block)
        left = 2 * block + (inner & block - 1)
        odd = left & lanes - 1
        self._place(builder.load(self.room, left - odd, lanes), pivot, ends, odd)
        with builder.loop(0, left >> lanes.bit_length() - 1) as number:
            self._place(builder.load(self.room, number * lanes, lanes), pivot, ends)
        return ends[0].get()

    def _set_aside(self, source: Register, place: int) -> None:
        for n in range(0, _AT_ONCE * self.lanes, self.lanes):
            self.builder.store(
                self.room, place + n, self.builder.load(self.keys, source + n, self.lanes)
            )

    def _place(
        self, keys: Register, pivot: Register, ends: Sequence[Cell], count: Register | None = None
    ) -> None:
        """Store the first `count` lanes, or all, each at its end. The rest falls in the gap."""
        builder, lanes = self.builder, self.lanes
        lower = at_back = builder.pure("mask", int64, 1, keys <= pivot)
        if count is not None:
            valid = (builder.constant(1) << count) - 1
            lower, at_back = lower & valid, lower | (valid ^ (1 << lanes) - 1)
        front, back, moved = ends[0].get(), ends[1].get(), builder.apply("count_bits", lower)
        builder.store(self.keys, front, self._arranged(keys, lower))
        builder.store(self.keys, back - lanes, self._arranged(keys, at_back))
        ends[0].set(front + moved)
        ends[1].set(back + moved - (lanes if count is None else count))

    def _arranged(self, keys: Register, mask: Register) -> Register:
        pure = self.builder.pure
        order = pure("row", int32, _WORDS, mask, detail=_orders(self.lanes))
        words = pure(
            "permute",
            int32,
            _WORDS,
            pure("bitcast", int32, _WORDS, keys),
            order,
            detail=self.permutes,
        )
        return pure("bitcast", keys.dtype, keys.lanes, words)

    def finish(self, start: Register, size: Register) -> None:
        """Sort a range that the largest network holds."""
        builder, below = self.builder, self.lanes - 1
        if self.shortest <= below:
            with builder.when(size <= below):
                self._insert(start, size)
        for vectors in _NETWORKS:
            most = vectors * self.lanes
            if self.shortest <= most and below < self.longest:
                with builder.when((size > below) & (size <= most)):
                    self._network(start, size, vectors)
            below = most

    def _insert(self, start: Register, size: Register) -> None:
        builder = self.builder
        with builder.loop(start + 1, start + size) as last, builder.loop(start, last) as place:
            pair = ordered_pair(builder.load(self.keys, place), builder.load(self.keys, last))
            builder.store(self.keys, place, pair[0])
            builder.store(self.keys, last, pair[1])

    def _network(self, start: Register, size: Register, count: int) -> None:
        """Vectors that would pass the end overlap the one before, and the repeats are padding."""
        builder, lanes, dtype = self.builder, self.lanes, self.keys.dtype
        starts = range(0, count * lanes, lanes)
        places = [least(size - lanes, n) for n in starts]
        numbers = builder.assemble([builder.constant(n, _integers(dtype)) for n in range(lanes)])
        past, padding = (
            (size - lanes).to(_integers(dtype)),
            builder.constant(dtypes.extremes(dtype)[1], dtype),
        )
        vectors = [
            (numbers + past < n).choose(padding, builder.load(self.keys, start + place, lanes))
            for n, place in zip(starts, places, strict=True)
        ]
        for n, vector in zip(starts, sorted_vectors(vectors), strict=True):
            builder.store(self.room, n, vector)
        for place in places:
            builder.store(self.keys, start + place, builder.load(self.room, place, lanes))
