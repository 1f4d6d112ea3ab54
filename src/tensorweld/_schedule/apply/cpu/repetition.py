"""Copy the operands that never change once, and not for each step of a loop or for each call."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tensorweld._core.index import Dim, Symbol, ceiling_divide, variables
from tensorweld._schedule.apply.cpu.blocks import Setting
from tensorweld._schedule.apply.cpu.packing import is_settled
from tensorweld._schedule.steps import TILE_START, Kernel, Local, Nest, Region, Step, Tiling
from tensorweld._stages.expression import Buffer
from tensorweld._stages.stage import Relocation, Stage


class Repetition(NamedTuple):
    """The loop around some stages. Copies of its `steady` buffers are made `beforehand`.

    If it is `of_calls`, the run-time sizes may differ from one trip to the next.
    """

    trips: Dim | None
    steady: frozenset[Buffer]
    beforehand: list[Step]
    of_calls: bool = False

    def reads_only_steady(self, stage: Stage) -> bool:
        return all(load.buffer in self.steady for load in stage.loads) and not (
            self.of_calls and _depends_on_sizes(stage)
        )

    def within(self, setting: Setting, stage: Stage, tiling: Tiling) -> Setting:
        """Tell a kernel which of its operands' copies would outlast a step."""
        steady = setting.settled & self.steady
        if len(setting.passes) > 1 or not self._can_number(tiling):
            steady -= {load.buffer for load in stage.loads if not is_settled(load, setting)}
        return setting._replace(steady=steady, trips=self.trips)

    def without_packs(self, region: Region) -> Region:
        """What each tile would copy for itself gets a place of its own, filled beforehand."""
        tiling = region.tiling
        early = [
            x for x in region.body if x.stage.name == "pack" and self.reads_only_steady(x.stage)
        ]
        if not (early and self._can_number(tiling)):
            return region
        places = {buffer: _by_tile(buffer, tiling) for x in early for buffer in x.stage.written}

        def moved(kernel: Kernel) -> Kernel:
            is_nest = isinstance(kernel, Nest)
            return replace(kernel, stage=kernel.stage.moved(places)) if is_nest else kernel

        self.beforehand.append(Region(tiling, (), tuple(map(moved, early))))
        return replace(region, body=tuple(moved(x) for x in region.body if x not in early))

    def _can_number(self, tiling: Tiling) -> bool:
        counts = tiling.chunk, tiling.tasks, *[tiling.rows] * self.of_calls
        is_fixed = all(isinstance(count, int) for count in counts)
        return is_fixed and len(tiling.cuts) == tiling.owning.owners == 1


def _depends_on_sizes(stage: Stage) -> bool:
    used = [item.variables for item in stage.roots]
    used += [variables(x.offset) | variables(x.buffer.size) for x in stage.accesses]
    used += [variables(axis.extent) for axis in stage.axes]
    return any(isinstance(x, Symbol) and not isinstance(x, Local) for each in used for x in each)


def _by_tile(buffer: Buffer, tiling: Tiling) -> Relocation:
    each, row = ceiling_divide(tiling.chunk, tiling.tile), TILE_START.index * tiling.granule
    count = ceiling_divide(tiling.rows, tiling.chunk) * each
    number = row // tiling.chunk * each + row % tiling.chunk // tiling.tile
    whole = Buffer(buffer.name, buffer.dtype, (count, *buffer.shape), "workspace")
    return lambda offset: (whole, number * buffer.size + offset)
