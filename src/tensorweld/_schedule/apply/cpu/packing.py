"""Copy much-read operands into the order in which a kernel's inner loop wants them.

A packed operand holds one block of columns after another. The inner loop then reads whole
vectors from consecutive cache lines, whatever the strides of the original were.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import (
    LARGEST,
    Dim,
    Symbol,
    Var,
    ceiling_divide,
    ravel,
    substitute,
    variables,
)
from tensorweld._schedule.policy.costs import (
    body_of,
    footprint,
    indices,
    iterations,
    lane_stride,
    range_of,
    usual,
)
from tensorweld._schedule.steps import ROUND_START, TILE_START, Nest, Target
from tensorweld._stages.expression import (
    Buffer,
    Load,
    Lookup,
    Reduce,
    Rewriter,
    Value,
    apply,
    lookups,
    walk,
)
from tensorweld._stages.stage import Stage, Store, axes_over, coordinates, stride


@dataclass
class Packer:
    """Packs for the kernels of one group. Kernels that want the same layout share one copy."""

    target: Target
    varying: set[Buffer]  # what the group itself writes
    formulas: dict[Buffer, Stage]  # buffers that can be computed straight into a new layout
    once: list[Stage] = field(default_factory=list)  # to run before the group
    _each_tile: list[Stage] = field(default_factory=list)
    _made: dict[tuple[Hashable, ...], Buffer] = field(default_factory=dict)
    _tiles: int = 1

    def start_region(self, tiles: int) -> None:
        """`tiles` is how many the region will usually have."""
        self._tiles = tiles
        self._made = {key: buffer for key, buffer in self._made.items() if not buffer.per_thread}

    def forget(self, changed: set[Buffer]) -> None:
        self._made = {key: buffer for key, buffer in self._made.items() if key[0] not in changed}

    def take(self) -> list[Stage]:
        """The copies that must be made for each tile, before the kernel that was packed last."""
        stages, self._each_tile = self._each_tile, []
        return stages

    def reuse(self, load: Load, stage: Stage, total: Reduce | None) -> float:
        """How often each element of a packed copy would be read, in `total` or outside any sum."""
        found = indices(load.offset)
        size = math.prod(usual(range_of(index)) for index in found)
        if any(lookups(range_of(x)) for x in found) or size > 2 * usual(load.buffer.size):
            return 0
        reads = iterations([*stage.axes, *(total.axes if total else ())])
        return reads * (self._tiles if self._fixed(load) else 1) / size

    def can_turn(self, load: Load, axis: Var, stage: Stage, total: Reduce | None) -> bool:
        """Whether a copy could make `axis` the contiguous one, and be read enough to pay."""
        hidden = any(axis in x.variables for x in lookups(load.offset))
        if hidden or axis not in indices(load.offset):
            return False
        if total is None:  # only weights and the like, for a tile's rows are read once or twice
            return self._fixed(load) and self.reuse(load, stage, None) >= 8
        return self.reuse(load, stage, total) >= 2

    def packed(self, nest: Nest) -> Stage:
        changes: dict[Value, Value] = {}
        for total in nest.stage.reductions:
            for load in (x for x in body_of(total) if isinstance(x, Load)):
                if wanted := self._layout(load, nest, total):
                    value = self._widened(load, nest.stage, total)
                    shared = self._fixed(load) and not self._for_each_thread(
                        load, nest.stage, total
                    )
                    changes[value] = self._pack(load, value.dtype, total.axes, shared, *wanted)
        outside = walk(nest.stage.roots, into_sums=False)
        for axis, lanes, _ in (loop for loop in nest.loops if loop.lanes > 1):
            for load in (x for x in outside if isinstance(x, Load) and x not in changes):
                strided = lane_stride(load.offset, axis, lanes) not in (0, 1, -1)
                if strided and self.can_turn(load, axis, nest.stage, None):
                    changes[load] = self._pack(load, load.dtype, (), True, axis, None)
        return nest.stage.rewritten(Rewriter(changes)) if changes else nest.stage

    def _widened(self, load: Load, stage: Stage, total: Reduce) -> Value:
        """Half floats that are read many times are converted once, as they are packed."""
        wide = apply("cast", dtypes.float32, load)
        worth = dtypes.is_half(load.dtype) and self.reuse(load, stage, total) >= 64
        return wide if worth and wide in stage.items else load

    def _fixed(self, load: Load) -> bool:
        found = indices(load.offset)
        place = Rewriter({x: 0 for x in found if isinstance(x, Lookup)}).dim(load.offset)
        used = variables(place).union(*(variables(range_of(x)) for x in found))
        moves = any(x in (TILE_START, ROUND_START) or is_tile_length(x) for x in used)
        return not moves and load.buffer not in self.varying and not load.buffer.per_thread

    def _for_each_thread(self, load: Load, stage: Stage, total: Reduce) -> bool:
        """Whether to pack a small operand where it is read, and not pass it between caches."""
        few = 1 < self._tiles <= self.target.threads
        small = footprint(load) <= self.target.second_cache // 2
        return few and small and self.reuse(load, stage, total) >= 32 * self._tiles

    def _layout(self, load: Load, nest: Nest, total: Reduce) -> tuple[Var, int | None] | None:
        """The axis that should be contiguous, and in blocks of how many; None is all of it."""
        stage = nest.stage
        if nest.sum_lanes > 1:
            axis = total.axes[-1]
            strided = lane_stride(load.offset, axis, nest.sum_lanes) not in (0, 1, -1)
            return (axis, None) if strided and self.can_turn(load, axis, stage, total) else None
        for loop in sorted(nest.loops, key=lambda loop: -loop.lanes):
            if loop.block == 1 or not self.can_turn(load, loop.axis, stage, total):
                continue
            step = lane_stride(load.offset, loop.axis, max(loop.lanes, 2))
            if loop.lanes > 1 and step not in (0, 1, -1):
                return loop.axis, loop.block
            least_reuse = 8 if lookups(load.offset) else 24 if loop.lanes > 1 else 128
            if step == 1 and self._scattered(load, total, loop.block):
                return (
                    (loop.axis, loop.block)
                    if self.reuse(load, stage, total) >= least_reuse
                    else None
                )
            if loop.lanes > 1:
                break
        return None

    def _scattered(self, load: Load, total: Reduce, block: int) -> bool:
        """Whether successive terms would crowd few sets of a cache, or straddle its lines."""
        moving = [x for x in indices(load.offset) if not x.variables.isdisjoint(total.axes)]
        size = load.dtype.itemsize
        distance = min((abs(stride(load.offset, x) or 0) for x in moving), default=0) * size
        if load.buffer.per_thread or distance < 2 * block * size:  # a tile's buffers are padded
            return False
        if distance % self.target.vector_bytes and not lookups(load.offset):
            return footprint(load) > self.target.first_cache
        apart = distance >= 256 and distance % 512 != 256
        return apart and footprint(load) > 2 * self.target.first_cache

    def _pack(
        self,
        load: Load,
        dtype: DType,
        summed: Sequence[Var],
        shared: bool,
        column: Var,
        block: int | None,
    ) -> Value:
        def weight(index: Var | Lookup) -> int:
            return abs(stride(load.offset, index) or 0)

        found = sorted(indices(load.offset), key=lambda index: (index is column, -weight(index)))
        axes, index = axes_over(range_of(x) for x in found)
        source = Rewriter(dict(zip(found, index, strict=True))).dim(load.offset)
        # Whatever moves in the inner loop goes last, next to the block of columns.
        order = sorted(
            range(len(found) - 1), key=lambda n: not found[n].variables.isdisjoint(summed)
        )
        room = [_longest(range_of(x)) for x in found]
        width = block or ceiling_divide(room[-1], 16) * 16
        shape = (ceiling_divide(room[-1], width) if block else 1, *(room[n] for n in order), width)

        def place(at: list[Dim]) -> Dim:
            outer, inner = (at[-1] // block, at[-1] % block) if block else (0, at[-1])
            return ravel((outer, *(at[n] for n in order), inner), shape)

        key = (load.buffer, dtype, source, axes, shape, tuple(order))
        if key not in self._made:
            name = f"{load.buffer.name}_packed{len(self._made)}"
            buffer = self._made[key] = Buffer(name, dtype, shape, "workspace", not shared)
            value = self._formula(load.buffer, source) if shared else Load(load.buffer, source)
            stage = Stage(
                "pack", axes, (Store(buffer, place(list(index)), apply("cast", dtype, value)),)
            )
            odd = block and block * dtype.itemsize % self.target.vector_bytes
            stages = _by_blocks(stage, block) if block and odd else [stage]
            (self.once if shared else self._each_tile).extend(stages)
        return Load(self._made[key], place([x.index for x in found]))

    def _formula(self, buffer: Buffer, offset: Dim) -> Value:
        if buffer not in self.formulas:
            return Load(buffer, offset)
        stage = self.formulas[buffer]
        index = coordinates(offset, tuple(axis.extent for axis in stage.axes))
        return Rewriter(dict(zip(stage.axes, index, strict=True))).value(stage.stores[0].value)


def _by_blocks(stage: Stage, block: int) -> list[Stage]:
    """Give the blocks of the last axis a loop of their own, so that each moves as one vector."""
    *outer, last = stage.axes
    if not isinstance(last.extent, int):
        return [stage]
    whole, rest = divmod(last.extent, block)
    count, within = Var("block", whole), Var(last.name, block)
    main = stage.rewritten(
        Rewriter({last: count.index * block + within.index}), [count, *outer, within]
    )
    tail = stage.narrowed(last, whole * block, Var(last.name, rest))
    return [part for part, size in ((main, whole), (tail, rest)) if size]


def is_tile_length(atom: object) -> bool:
    return isinstance(atom, Symbol) and atom.high < LARGEST - 1


def _longest(extent: Dim) -> Dim:
    return substitute(extent, {x: x.high for x in variables(extent) if is_tile_length(x)})
