"""Which loops are so small that they are written as one function. That changes no result."""

from __future__ import annotations

from tensorweld._core.index import bounds
from tensorweld._schedule.policy.costs import work
from tensorweld._schedule.steps import Nest, Region, Rounds, Step
from tensorweld._stages.flow import Repeat, flattened

_MOST_WORK = 5000  # scalar operations in a step, beside which 20 ns for each kernel still count
_MOST_KERNELS = 24  # each is compiled once more


def is_tight(loop: Repeat[Step]) -> bool:
    steps = list(flattened(loop.body))
    regions = [step for step in steps if isinstance(step, Region)]
    kernels = [kernel for region in regions for kernel in region.body]
    if any(isinstance(step, Rounds) for step in steps) or len(kernels) > _MOST_KERNELS:
        return False
    if not all(map(_is_one_tile, regions)) or not all(isinstance(x, Nest) for x in kernels):
        return False
    stages = [kernel.stage for kernel in kernels]
    axes = [axis for stage in stages for axis in stage.axes]
    axes += [axis for stage in stages for total in stage.reductions for axis in total.axes]
    is_bounded = all(axis.high < _MOST_WORK for axis in axes)  # `work` only guesses a run-time size
    return is_bounded and sum(map(work, stages)) <= _MOST_WORK


def _is_one_tile(region: Region) -> bool:
    tiling = region.tiling
    is_plain = tiling.claims == 1 and not (region.setup or region.shelves)
    return is_plain and bounds(tiling.rows)[1] <= tiling.tile
