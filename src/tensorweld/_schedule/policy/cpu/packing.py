"""Which operands are read often enough, and awkwardly enough, to be worth copying first."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorweld._core.index import Var, ceiling_divide
from tensorweld._schedule.access import (
    indices,
    is_strided,
    lane_stride,
    loads_in,
    range_of,
    siblings,
)
from tensorweld._schedule.apply.cpu.blocks import Setting
from tensorweld._schedule.apply.cpu.packing import PacksQuestion, can_pack, is_settled, widened
from tensorweld._schedule.choices import Pack, Packs
from tensorweld._schedule.policy.costs import footprint, iterations, usual
from tensorweld._schedule.steps import Nest
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.expression import Load, Reduce, lookups, read_by, walk
from tensorweld._stages.stage import Stage, stride

MOST_GROWTH = 2  # a copy of overlapping windows may be so many times their source
# How often each element must be read to repay its copying, if that makes whole vectors...
_TO_TURN_IN_A_SUM, _TO_TURN_OUTSIDE = 2, 8
# ...and if it only brings them together: a table's slabs, vectors, or single elements.
_TO_GATHER_SLABS, _TO_GATHER_VECTORS, _TO_GATHER_ELEMENTS = 8, 24, 128
_TO_WIDEN = 64  # a float32 copy of half floats saves converting, but is twice as much to read
_TO_COPY_IN_EACH_THREAD = 32  # by one thread, which saves passing it between caches
_CACHED_BYTES = 256 << 10  # a larger operand that a step reads once is no quicker in another order
_USUAL_TRIPS = 32  # of a loop that ends when its data says so
_ROW_PADDING = 16  # elements; a cache line of float32
_CROWDING_BYTES = 256  # terms an odd multiple of this apart still spread over a cache's sets


@dataclass(frozen=True)
class Reuse:
    """What copying would gain for the loads of one stage."""

    stage: Stage
    setting: Setting

    @property
    def tiles(self) -> int:
        """How often the stage usually runs."""
        passes = self.setting.passes
        return math.prod(ceiling_divide(usual(rows), usual(each)) for rows, each in passes)

    def trips(self, load: Load) -> int:
        """How many steps of a loop one copy would serve."""
        if not self.setting.steady.issuperset(read_by(load)):
            return 1
        return _USUAL_TRIPS if self.setting.trips is None else usual(self.setting.trips)

    def reads(self, load: Load, total: Reduce | None) -> float:
        """How often each element of a packed copy would be read, in `total` or outside any sum."""
        size = math.prod(usual(range_of(index)) for index in indices(load.offset))
        if size > MOST_GROWTH * usual(load.buffer.size):
            return 0
        reads = iterations([*self.stage.axes, *(total.axes if total else ())])
        if reads > size or size * load.dtype.itemsize <= _CACHED_BYTES:
            reads *= self.trips(load)
        return reads * (self.tiles if is_settled(load, self.setting) else 1) / size

    def pays_to_turn(self, load: Load, axis: Var, total: Reduce | None) -> bool:
        """Whether a copy could make `axis` the contiguous one, and be read enough to pay."""
        if not can_pack(load, axis):
            return False
        if total is None:  # only weights and the like, for a tile's rows are read once or twice
            return is_settled(load, self.setting) and self.reads(load, None) >= _TO_TURN_OUTSIDE
        return self.reads(load, total) >= _TO_TURN_IN_A_SUM


def choose_packs(question: PacksQuestion, target: CpuTarget) -> Packs:
    nest, stage = question.nest, question.nest.stage
    reuse, packs = Reuse(stage, question.setting), {}
    for number, total in enumerate(stage.reductions):
        for load in loads_in(total):
            if wanted := _layout(load, nest, total, reuse, target):
                (axis, block), reads = wanted, reuse.reads(load, total)
                sparse = lookups(load.offset)  # then each element is used once, and bytes count
                wide = widened(load, stage) if reads >= _TO_WIDEN and not sparse else None
                size = (wide or load).dtype.itemsize
                packs[load] = Pack(
                    load=stage.loads.index(load),
                    axis=(*stage.axes, *total.axes).index(axis),
                    total=number,
                    block=block,
                    padding=1 if block else _ROW_PADDING,
                    shared=_is_shared(load, reads, reuse, target),
                    widened=wide is not None,
                    by_blocks=bool(block and block * size % target.vector_bytes),
                )
    outside = [x for x in walk(stage.roots, into_sums=False) if isinstance(x, Load)]
    for axis, lanes, _ in (loop for loop in nest.loops if loop.lanes > 1):
        for load in (x for x in outside if x not in packs and is_strided(x.offset, axis, lanes)):
            if reuse.pays_to_turn(load, axis, None):
                places = stage.loads.index(load), stage.axes.index(axis)
                packs[load] = Pack(*places, padding=_ROW_PADDING, shared=True)
    return Packs(tuple(packs.values()))


def _is_shared(load: Load, reads: float, reuse: Reuse, target: CpuTarget) -> bool:
    """A small operand is packed where it is read, if each thread has only one tile."""
    few = 1 < reuse.tiles <= target.threads
    small = target.threads * footprint(load) <= target.second_cache
    own = few and small and reads >= _TO_COPY_IN_EACH_THREAD * reuse.tiles
    return is_settled(load, reuse.setting) and (not own or reuse.trips(load) > 1)


def _layout(
    load: Load, nest: Nest, total: Reduce, reuse: Reuse, target: CpuTarget
) -> tuple[Var, int | None] | None:
    """The axis that should be contiguous, and in blocks of how many; None is all of it."""
    if nest.summing.lanes > 1:
        axis = total.axes[-1]
        strided = is_strided(load.offset, axis, nest.summing.lanes)
        return (axis, None) if strided and reuse.pays_to_turn(load, axis, total) else None
    for loop in sorted(nest.loops, key=lambda loop: -loop.lanes):
        if loop.block == 1 or not reuse.pays_to_turn(load, loop.axis, total):
            continue
        if loop.lanes > 1 and is_strided(load.offset, loop.axis, loop.lanes):
            return loop.axis, loop.block
        adjacent = lane_stride(load.offset, loop.axis, max(loop.lanes, 2)) == 1
        if adjacent and _is_scattered(load, total, loop.block, target):
            least = _TO_GATHER_VECTORS if loop.lanes > 1 else _TO_GATHER_ELEMENTS
            least = _TO_GATHER_SLABS if lookups(load.offset) else least
            return (loop.axis, loop.block) if reuse.reads(load, total) >= least else None
        if loop.lanes > 1:
            break
    return None


def _is_scattered(load: Load, total: Reduce, block: int, target: CpuTarget) -> bool:
    """Whether successive terms would crowd few sets of a cache, or straddle its lines."""
    moving = [x for x in indices(load.offset) if not x.variables.isdisjoint(total.axes)]
    size = load.dtype.itemsize
    distance = min((abs(stride(load.offset, x) or 0) for x in moving), default=0) * size
    distance //= len(siblings(load, total))  # which fill the gaps
    if load.buffer.per_thread or distance < 2 * block * size:  # a tile's buffers are padded
        return False
    if distance % target.vector_bytes and not lookups(load.offset):
        return footprint(load) > target.first_cache
    apart = distance >= _CROWDING_BYTES and distance % (2 * _CROWDING_BYTES) != _CROWDING_BYTES
    return apart and footprint(load) > 2 * target.first_cache
