"""Copy operands into the order in which a kernel's inner loop wants them.

A packed operand holds one block of columns after another. The inner loop then reads whole
vectors from consecutive cache lines, whatever the strides of the original were.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.index import Dim, Shape, Var, ceiling_divide, ravel, substitute, variables
from tensorweld._schedule.access import indices, loads_in, range_of
from tensorweld._schedule.apply.cpu.blocks import Setting
from tensorweld._schedule.choices import Pack, Packs
from tensorweld._schedule.chooser import Question
from tensorweld._schedule.steps import Length, Local, Nest
from tensorweld._stages.canonical import form
from tensorweld._stages.expression import (
    Buffer,
    Load,
    Lookup,
    Reduce,
    Rewriter,
    Value,
    apply,
    lookups,
)
from tensorweld._stages.stage import Stage, Store, axes_over, coordinates, stride


def can_pack(load: Load, axis: Var) -> bool:
    """Whether a copy could make `axis` the contiguous one."""
    found = indices(load.offset)
    hidden = any(axis in x.variables for x in lookups(load.offset))
    ranges = [range_of(index) for index in found]
    uneven = any(lookups(x) or any(isinstance(y, Var) for y in variables(x)) for x in ranges)
    return axis in found and not hidden and not uneven


def is_settled(load: Load, setting: Setting) -> bool:
    """Whether every tile may read the same elements, so that one copy could serve them all."""
    found = indices(load.offset)
    place = Rewriter({x: 0 for x in found if isinstance(x, Lookup)}).dim(load.offset)
    used = variables(place).union(*(variables(range_of(x)) for x in found))
    return load.buffer in setting.settled and not any(isinstance(x, Local) for x in used)


def widened(load: Load, stage: Stage) -> Value | None:
    """The float32 that a stage makes of a half float."""
    wide = apply("cast", dtypes.float32, load)
    return wide if dtypes.is_half(load.dtype) and wide in stage.items else None


@dataclass(frozen=True, eq=False)
class PacksQuestion(Question[Packs]):
    kind = Packs

    nest: Nest
    setting: Setting

    @property
    def key(self) -> Hashable:
        stage = self.nest.stage
        loops = tuple((stage.axes.index(x.axis), x.lanes, x.copies) for x in self.nest.loops)
        return form(stage), self.setting.key(stage), loops, self.nest.summing.lanes

    @property
    def subject(self) -> str:
        return self.nest.stage.name

    def allows(self, choice: Packs) -> bool:
        return all(map(self._allows_pack, choice.packs))

    def _allows_pack(self, pack: Pack) -> bool:
        stage = self.nest.stage
        if pack.total not in (None, *range(len(stage.reductions))):
            return False
        total = None if pack.total is None else stage.reductions[pack.total]
        axes = (*stage.axes, *(total.axes if total else ()))
        if pack.load not in range(len(stage.loads)) or pack.axis not in range(len(axes)):
            return False
        load = stage.loads[pack.load]
        if (total and load not in loads_in(total)) or not can_pack(load, axes[pack.axis]):
            return False
        if pack.padding < 1 or (pack.block is not None and pack.block < 1):
            return False
        if (pack.by_blocks and not pack.block) or (pack.widened and not widened(load, stage)):
            return False
        return not pack.shared or is_settled(load, self.setting)


class Packed(NamedTuple):
    nest: Nest
    once: list[Stage]  # to run before the group
    each_tile: list[Stage]  # to run before the nest


class Packer:
    """Packs for the kernels of one group. Kernels that want the same layout share one copy.

    `formulas` give the buffers that can be computed straight into a new layout.
    """

    def __init__(self, formulas: Mapping[Buffer, Stage]) -> None:
        self._formulas = formulas
        self._made: dict[Buffer, dict[Hashable, Buffer]] = defaultdict(dict)

    def start_region(self) -> None:
        for copies in self._made.values():
            for key in [key for key, buffer in copies.items() if buffer.per_thread]:
                del copies[key]

    def forget(self, changed: Set[Buffer]) -> None:
        for buffer in changed:
            self._made.pop(buffer, None)

    def packed(self, nest: Nest, choice: Packs, unmade: Mapping[Buffer, Stage]) -> Packed:
        """The `unmade` buffers come from their stages, unless packs can do without them."""
        stage, result = nest.stage, Packed(nest, [], [])
        changes: dict[Value, Value] = {}
        for pack in choice.packs:
            total = None if pack.total is None else stage.reductions[pack.total]
            load = stage.loads[pack.load]
            value = (pack.widened and widened(load, stage)) or load
            changes[value], stages = self._pack(stage, load, value, total, pack, unmade)
            (result.once if pack.shared else result.each_tile).extend(stages)
        stage = stage.rewritten(Rewriter(changes)) if changes else stage
        read = {x for each in (stage, *result.once, *result.each_tile) for x in each.buffers}
        for buffer in (x for x in unmade if x in read):
            (result.each_tile if buffer.per_thread else result.once).insert(0, unmade[buffer])
        return result._replace(nest=replace(nest, stage=stage))

    def _pack(
        self,
        stage: Stage,
        load: Load,
        value: Value,
        total: Reduce | None,
        pack: Pack,
        unmade: Mapping[Buffer, Stage],
    ) -> tuple[Value, Sequence[Stage]]:
        """The load from the copy, and the stages that must still make it."""
        summed, block, dtype = total.axes if total else (), pack.block, value.dtype
        column = (*stage.axes, *summed)[pack.axis]

        def weight(index: Var | Lookup) -> int:
            return abs(stride(load.offset, index) or 0)

        found = sorted(indices(load.offset), key=lambda index: (index is column, -weight(index)))
        axes, index = axes_over(range_of(x) for x in found)
        source = Rewriter(dict(zip(found, index, strict=True))).dim(load.offset)
        # Whatever moves in the inner loop goes last, next to the block of columns.
        order = sorted(
            range(len(found) - 1), key=lambda n: not found[n].variables.isdisjoint(summed)
        )
        room = [longest(range_of(x)) for x in found]
        width = block or ceiling_divide(room[-1], pack.padding) * pack.padding
        shape = (ceiling_divide(room[-1], width) if block else 1, *(room[n] for n in order), width)

        def place(at: list[Dim]) -> Dim:
            outer, inner = (at[-1] // block, at[-1] % block) if block else (0, at[-1])
            return ravel((outer, *(at[n] for n in order), inner), shape)

        made, key = self._made[load.buffer], (dtype, source, axes, shape, tuple(order))
        stages: Sequence[Stage] = ()
        if key not in made:
            name = f"{load.buffer.name}_packed{len(made)}"
            made[key] = Buffer(name, dtype, shape, "workspace", not pack.shared)
            old = self._formula(load.buffer, source) if pack.shared else Load(load.buffer, source)
            if load.buffer in unmade and weight(column) == 1:  # whole words are quicker to turn
                old = _computed(unmade[load.buffer], source, load.buffer.shape)
            store = Store(made[key], place(list(index)), apply("cast", dtype, old))
            copying = Stage("pack", axes, (store,))
            stages = _by_blocks(copying, block) if block and pack.by_blocks else [copying]
        return Load(made[key], place([x.index for x in found])), stages

    def _formula(self, buffer: Buffer, offset: Dim) -> Value:
        if buffer not in self._formulas:
            return Load(buffer, offset)
        stage = self._formulas[buffer]
        return _computed(stage, offset, tuple(axis.extent for axis in stage.axes))


def _computed(stage: Stage, offset: Dim, shape: Shape) -> Value:
    """What `stage`, which fills a buffer of that `shape` in order, would store at `offset`."""
    index = coordinates(offset, shape)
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


def longest(extent: Dim) -> Dim:
    """Room for `extent` in any tile. No owner has a longer piece than the first."""
    local = (x for x in variables(extent) if isinstance(x, Local))
    return substitute(extent, {x: x.high if isinstance(x, Length) else 0 for x in local})
