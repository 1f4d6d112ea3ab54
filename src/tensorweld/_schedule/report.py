"""What a schedule does, in words and numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorweld._core.index import Dim, Var, bounds, known, substitute, terms_of
from tensorweld._graph import program
from tensorweld._graph.node import Sizes
from tensorweld._schedule.policy.costs import body_of, indices, range_of
from tensorweld._schedule.steps import Kernel, Listing, Region, Rounds, Step, regions_of
from tensorweld._stages.expression import Apply, Buffer, walk
from tensorweld._stages.stage import Stage
from tensorweld._stages.text import formula


def describe(
    steps: Sequence[Step], sources: Mapping[Kernel, str], checks: Sequence[Buffer], sizes: Sizes
) -> Iterator[program.Kernel]:
    number = 0
    for step in steps:
        for region in regions_of([step]):
            number += 1
            # As if one tile and one round held all the rows.
            whole: dict[Any, int] = dict(sizes)
            if isinstance(step, Rounds):
                whole[step.length] = known(step.rows, sizes)
            for symbol, weight in terms_of(region.tiling.length):
                whole[symbol] = known(region.tiling.rows, whole) // weight
            tiles = known(region.tiling.rows, whole) / max(known(region.tiling.length, whole), 1)
            for kernel in (*region.setup, *region.body):
                repeats = known(region.tiling.tasks, whole) if kernel in region.setup else tiles
                operations, traffic = _totals(kernel.origin, whole, repeats)
                written = kernel.stage.written
                checking = any(x.name.startswith(c.name) for x in written for c in checks)
                name = (
                    "check ids" if checking and kernel.origin.name == "max" else kernel.origin.name
                )
                yield program.Kernel(
                    name=name,
                    formula=formula(kernel.stage),
                    schedule=f"region {number}: {_tiling(region, step, whole)}; {_loops(kernel)}",
                    source=sources[kernel],
                    operations=operations,
                    traffic=traffic,
                    preparation=checking or isinstance(kernel, Listing) or name in _PREPARING,
                    _whole=(number, frozenset(written)) if _fills(kernel) else None,
                )


_PREPARING = ("pack", "clear", "merge")


def _fills(kernel: Kernel) -> bool:
    """Such loop nests that share a region and their buffers each write a part of one result."""
    read = {load.buffer for load in kernel.stage.loads}
    return all(store.is_plain and store.buffer not in read for store in kernel.stage.stores)


def _totals(stage: Stage, sizes: Mapping[Any, int], repeats: float) -> tuple[int, int]:
    def size(dim: Dim) -> int:
        return max(bounds(substitute(dim, sizes))[1], 0)

    def count(axes: Iterable[Var]) -> int:
        return math.prod(size(axis.extent) for axis in axes)

    each = sum(isinstance(x, Apply) for x in walk(stage.roots, into_sums=False))
    each += sum(store.combine is not None for store in stage.stores)
    for total in stage.reductions:
        each += count(total.axes) * (1 + sum(isinstance(x, Apply) for x in body_of(total)))
    traffic = 0.0
    for access in stage.accesses:
        reach = repeats * math.prod(size(range_of(index)) for index in indices(access.offset))
        limit = reach if access.buffer.per_thread else size(access.buffer.size)
        traffic += min(reach, limit) * access.buffer.dtype.itemsize
    return round(repeats * count(stage.axes) * each), round(traffic)


def _tiling(region: Region, step: Step, sizes: Mapping[Any, int]) -> str:
    tiling = region.tiling
    if isinstance(step, Rounds):
        sizes = {**sizes, step.length: min(step.length.high, known(step.rows, sizes))}
    tasks, chunk = known(tiling.tasks, sizes), known(tiling.chunk, sizes)
    text = f"{tasks} task{'s' * (tasks != 1)}"
    text += f", tiles of {tiling.tile}" if tiling.tile < chunk else ""
    return text + (f", rounds of {step.length.high}" if isinstance(step, Rounds) else "")


def _loops(kernel: Kernel) -> str:
    if isinstance(kernel, Listing):
        return "counting sort" if kernel.sorting else "compaction"
    parts = [
        axis.name + (f"×{copies}" if copies > 1 else "") + (f"<{lanes}>" if lanes > 1 else "")
        for axis, lanes, copies in kernel.loops
    ]
    if kernel.sum_lanes > 1:
        parts.append(f"sum×{kernel.sum_copies}<{kernel.sum_lanes}>")
    return " ".join(parts) or "scalar"
