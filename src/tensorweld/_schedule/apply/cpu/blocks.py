"""Put a stage's loops in order, and give them vectors and register blocks."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld._core.caching import cached_property
from tensorweld._core.index import Atom, Dim, Var, variables
from tensorweld._schedule.access import lane_stride
from tensorweld._schedule.choices import Block, Blocks
from tensorweld._schedule.chooser import StageQuestion
from tensorweld._schedule.steps import Loop, Nest, Summing
from tensorweld._stages.canonical import form, spelled
from tensorweld._stages.expression import Buffer, Rewriter, lookups, reduce
from tensorweld._stages.stage import Stage


class Setting(NamedTuple):
    """What is known around a kernel whose operands may be packed."""

    settled: frozenset[Buffer]  # complete before its group begins
    passes: tuple[tuple[Dim, Dim], ...]  # it runs once for each of so many rows, so many at a time
    steady: frozenset[Buffer] = frozenset()  # the same in all `trips` of the loop around it
    trips: Dim | None = 1  # None is many

    def key(self, stage: Stage) -> Hashable:
        sizes = tuple(spelled(size) for pair in self.passes for size in pair)
        key = tuple(buffer in self.settled for buffer in stage.buffers), sizes
        if not self.steady:
            return key
        return key, tuple(x in self.steady for x in stage.buffers), spelled(self.trips or 0)


@dataclass(frozen=True, eq=False)
class BlocksQuestion(StageQuestion[Blocks]):
    kind = Blocks

    setting: Setting | None = None

    @property
    def key(self) -> Hashable:
        return form(self.stage), self.setting and self.setting.key(self.stage)

    @cached_property
    def _steering(self) -> frozenset[Atom]:
        """Iterations can share a block only if they take the same branches and loop counts."""
        stage = self.stage
        summed = [axis for total in stage.reductions for axis in total.axes]
        extents = [variables(axis.extent) for axis in (*stage.axes, *summed)]
        return frozenset().union(*extents, *(store.guard.variables for store in stage.stores))

    def is_free(self, axis: Var, lanes: int) -> bool:
        """Whether so many neighbouring iterations can run as one, since their stores differ."""
        stores = self.stage.stores
        if axis in self._steering:
            return False
        if self.stage.reductions and all(store.combine is None for store in stores):
            return True
        return all(s.is_plain or lane_stride(s.offset, axis, max(lanes, 2)) for s in stores)

    def can_repeat(self, axis: Var) -> bool:
        """Whether a block can hold copies along `axis`, which store one after another."""
        direct = not any(lookups(store.offset) for store in self.stage.stores)
        in_turn = direct and not self.stage.reductions and axis not in self._steering
        return in_turn or self.is_free(axis, 1)

    def allows(self, choice: Blocks) -> bool:
        stage, loops = self.stage, choice.loops
        if sorted(loop.axis for loop in loops) != list(range(len(stage.axes))):
            return False
        orders = [list(range(len(total.axes))) for total in stage.reductions]
        if [sorted(order) for order in choice.orders] != orders:
            return False
        counts = [choice.sum_lanes, choice.sum_copies, choice.unrolled]
        widths = [choice.sum_lanes, *(loop.lanes for loop in loops)]
        if min(counts + widths) < 1 or any(n & n - 1 for n in widths):
            return False
        if sum(n > 1 for n in widths) > 1 or not all(map(self._allows_loop, loops)):
            return False
        pairs = zip((None, *loops), loops, strict=False)
        if any(x.merged and (choice.joins or not self._allows_merging(y, x)) for y, x in pairs):
            return False
        blocked = [stage.axes[loop.axis] for loop in loops if loop.copies > 1]
        if choice.joins and (choice.sum_lanes == 1 or len(blocked) != 1):
            return False
        if choice.sum_lanes * choice.sum_copies > 1 and (stage.in_order or not orders):
            return False
        if choice.sum_copies > 1 and choice.sum_lanes == 1:
            return False
        reordered = [list(order) for order in choice.orders] != orders
        return not (stage.in_order and reordered) and self._allows_order(loops)

    def _allows_loop(self, loop: Block) -> bool:
        axis = self.stage.axes[loop.axis]
        if loop.copies < 1 or (loop.lanes > 1 and not self.is_free(axis, loop.lanes)):
            return False
        if loop.spread and (loop.lanes > 1 or loop.copies == 1 or axis.extent % loop.copies != 0):
            return False
        return loop.copies == 1 or self.can_repeat(axis)

    def _allows_merging(self, outer: Block | None, inner: Block) -> bool:
        if outer is None or outer != Block(outer.axis) or inner.lanes > 1 or inner.spread:
            return False
        axes = self.stage.axes[outer.axis], self.stage.axes[inner.axis]
        return all(isinstance(x.extent, int) and x.extent and self.is_free(x, 1) for x in axes)

    def _allows_order(self, loops: tuple[Block, ...]) -> bool:
        """A loop stays inside those that bound it. Stores that may meet keep their order."""
        axes = [self.stage.axes[loop.axis] for loop in loops]
        if any(not variables(x.extent).isdisjoint(axes[n:]) for n, x in enumerate(axes)):
            return False
        pairs = zip(loops, axes, strict=True)
        tied = [loop.axis for loop, axis in pairs if not self.is_free(axis, loop.lanes)]
        return tied == sorted(tied)


def nest_of(stage: Stage, choice: Blocks) -> Nest:
    """Without its spread and merged loops, which hide from packing how the operands lie."""
    turned = {
        total: reduce(total.combine, [total.axes[n] for n in order], total.body)
        for total, order in zip(stage.reductions, choice.orders, strict=True)
        if list(order) != sorted(order)
    }
    loops = tuple(Loop(stage.axes[x.axis], x.lanes, x.copies) for x in choice.loops)
    summing = Summing(
        choice.sum_lanes,
        choice.sum_copies,
        choice.joins,
        choice.unrolled,
        choice.written_out,
        choice.spills,
    )
    return Nest(stage.rewritten(Rewriter(turned)) if turned else stage, loops, stage, summing)


def regrouped(nest: Nest, choice: Blocks) -> Nest:
    """Take a block's rows from far apart, so that each copy reads one long stream; or from
    several short lines, whose ends would otherwise each get a small block.
    """
    loops: list[Loop] = []
    changes: dict[Var, Dim] = {}
    for loop, block in zip(nest.loops, choice.loops, strict=True):
        if block.merged:
            outer, inner = loops.pop().axis, loop.axis
            both = Var(f"{outer.name}{inner.name}", outer.extent * inner.extent)
            changes |= {outer: both.index // inner.extent, inner: both.index % inner.extent}
            loops.append(Loop(both, 1, loop.copies))
            continue
        if not block.spread:
            loops.append(loop)
            continue
        axis, copies = loop.axis, loop.copies
        part, within = Var(f"{axis.name}_part", copies), Var(axis.name, axis.extent // copies)
        loops += [x for x in (Loop(within), Loop(part, 1, copies)) if x.axis.extent != 1]
        changes[axis] = part.index * within.extent + within.index
    if not changes:
        return nest
    stage = nest.stage.rewritten(Rewriter(changes), (loop.axis for loop in loops))
    return replace(nest, stage=stage, loops=tuple(loops))
