"""What a schedule does, in words and numbers, for every device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorweld._core.index import Dim, Var, bounds, known, substitute, terms_of
from tensorweld._graph import program
from tensorweld._graph.node import Sizes
from tensorweld._schedule.access import body_of, indices, range_of
from tensorweld._schedule.chooser import Chooser, Policy
from tensorweld._schedule.launches import Launch
from tensorweld._schedule.steps import (
    Kernel,
    Listing,
    Region,
    Rounds,
    Routine,
    Step,
    regions_of,
)
from tensorweld._stages.expression import Apply, Buffer, walk
from tensorweld._stages.flow import PACKED, Choose, Repeat
from tensorweld._stages.stage import Stage
from tensorweld._stages.text import formula

_PREPARING = {"check ids", "list ids", "mark ids", "sort ids"}
_PREPARING |= {"clear", "elect", "merge", "pack", "verdict"}


def describe_launch(
    launch: Launch, source: str, checks: Sequence[Buffer], sizes: Sizes
) -> program.Kernel:
    text = f"{known(launch.groups, sizes):,} workgroups; {launch}"
    return _kernel(launch.stage, launch.stage, text, source, checks, sizes, 1)


def describe_steps(
    steps: Sequence[Step], sources: Mapping[Kernel, str], checks: Sequence[Buffer], sizes: Sizes
) -> Iterator[program.Kernel]:
    for number, (step, region, trips, place) in enumerate(_placed(steps, sizes, 1, ""), 1):
        tiling = region.tiling
        # As if one tile and one round held all the rows, and each owner did as much as the first.
        whole: dict[Any, int] = {**sizes, tiling.owning.piece: 0}
        if isinstance(step, Rounds):
            whole[step.length] = known(step.rows, sizes)
        for symbol, weight in terms_of(tiling.length):
            whole[symbol] = known(tiling.rows, whole) // weight
        tiles = (
            tiling.owning.pieces * known(tiling.rows, whole) / max(known(tiling.length, whole), 1)
        )
        dealing = f"{place}region {number}: {_tiling(region, step, whole)}"
        for kernel in (*region.setup, *region.body):
            repeats = known(tiling.tasks, whole) if kernel in region.setup else tiles
            text, source = f"{dealing}; {_loops(kernel)}", sources[kernel]
            repeats = 1 if isinstance(kernel, Routine) else repeats
            found = _kernel(kernel.stage, kernel.origin, text, source, checks, whole, repeats)
            found = replace(
                found, operations=found.operations * trips, traffic=found.traffic * trips
            )
            yield replace(found, _whole=(number, kernel.stage.written)) if _fills(kernel) else found


def _placed(
    steps: Sequence[Step], sizes: Sizes, trips: int, place: str
) -> Iterator[tuple[Step, Region, int, str]]:
    """Each region with its step, how often it runs, and within what. A while counts as one trip."""
    for step in steps:
        if isinstance(step, Choose):
            for number, branch in enumerate(step.branches):
                title = "first call" if step.selector is PACKED else f"branch {number}"
                yield from _placed(branch, sizes, trips, f"{place}{title}, ")
        elif not isinstance(step, Repeat):
            yield from ((step, region, trips, place) for region in regions_of([step]))
        elif isinstance(step.limit, Buffer):
            yield from _placed(step.body, sizes, trips, f"{place}while, ")
        else:
            count = known(step.limit, sizes)
            yield from _placed(step.body, sizes, trips * count, f"{place}{count:,} times, ")


def describe_choices(chooser: Chooser, model: Policy | None = None) -> tuple[str, ...]:
    """A title, and each choice that does something. If they were searched, give the `model`."""
    choices = chooser.choices
    origin = "searched; * differs from the cost model" if model else "from the cost model"
    lines = [f"choices for {choices.target} ({origin}):"]
    for site, choice in choices.by_site.items():
        question = chooser.questions[site]
        mark = "*" if model and model(question) != choice else " "
        if mark == "*" or not str(choice).endswith("()"):
            lines.append(f"{mark} {question.subject}: {choice}")
    return tuple(dict.fromkeys(lines))


def _kernel(
    stage: Stage,
    origin: Stage,
    schedule: str,
    source: str,
    checks: Sequence[Buffer],
    sizes: Mapping[Any, int],
    repeats: float,
) -> program.Kernel:
    """`stage` is `origin` as it runs, `repeats` times."""
    homes = {name for check in checks for name in (check.name, f"{check.name}_sums")}
    checking = any(buffer.name in homes for buffer in stage.written)
    name = "check ids" if checking and origin.name not in _PREPARING else origin.name
    operations, traffic = _totals(origin, sizes, repeats)
    return program.Kernel(
        name, formula(stage), schedule, source, operations, traffic, name in _PREPARING
    )


def _fills(kernel: Kernel) -> bool:
    """Such loop nests that share a region and their buffers each write a part of one result."""
    read = {load.buffer for load in kernel.stage.loads}
    return all(store.is_plain and store.buffer not in read for store in kernel.stage.stores)


def largest(dim: Dim, sizes: Mapping[Any, int]) -> int:
    return max(bounds(substitute(dim, sizes))[1], 0)


def _totals(stage: Stage, sizes: Mapping[Any, int], repeats: float) -> tuple[int, int]:
    def count(axes: Iterable[Var]) -> int:
        return math.prod(largest(axis.extent, sizes) for axis in axes)

    each = sum(isinstance(x, Apply) for x in walk(stage.roots, into_sums=False))
    each += sum(store.combine is not None for store in stage.stores)
    for total in stage.reductions:
        each += count(total.axes) * (1 + sum(isinstance(x, Apply) for x in body_of(total)))
    reached: dict[tuple[Buffer, type], float] = {}  # read, and written
    for access in stage.accesses:
        buffer, key = access.buffer, (access.buffer, type(access))
        ranges = (largest(range_of(index), sizes) for index in indices(access.offset))
        reach = reached.get(key, 0) + repeats * math.prod(ranges)
        reached[key] = reach if buffer.per_thread else min(reach, largest(buffer.size, sizes))
    traffic = sum(reach * buffer.dtype.itemsize for (buffer, _), reach in reached.items())
    return round(repeats * count(stage.axes) * each), round(traffic)


def _tiling(region: Region, step: Step, sizes: Mapping[Any, int]) -> str:
    tiling = region.tiling
    if isinstance(step, Rounds):
        sizes = {**sizes, step.length: min(step.length.high, known(step.rows, sizes))}
    tasks, chunk = known(tiling.claims, sizes), known(tiling.chunk, sizes)
    text = f"{tasks} task{'s' * (tasks != 1)}"
    text += f", {tiling.owning.owners} to a copy" if tiling.owning.owners > 1 else ""
    text += f", tiles of {tiling.tile}" if tiling.tile < chunk else ""
    return text + (f", rounds of {step.length.high}" if isinstance(step, Rounds) else "")


def _loops(kernel: Kernel) -> str:
    if isinstance(kernel, Routine):
        return "partition" if kernel.level < kernel.levels else "line by line"
    if isinstance(kernel, Listing):
        return "counting sort" if kernel.sorting else "compaction"
    parts = [
        axis.name + (f"×{copies}" if copies > 1 else "") + (f"<{lanes}>" if lanes > 1 else "")
        for axis, lanes, copies in kernel.loops
    ]
    if kernel.summing.lanes > 1:
        parts.append(f"sum×{kernel.summing.copies}<{kernel.summing.lanes}>")
    return " ".join(parts) or "scalar"
