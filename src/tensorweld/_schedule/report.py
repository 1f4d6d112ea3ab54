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
from tensorweld._schedule.launches import Chain, Launch, Part
from tensorweld._schedule.steps import (
    Kernel,
    Listing,
    Region,
    Rounds,
    Routine,
    Step,
    regions_of,
)
from tensorweld._stages.expression import Apply, Buffer, Load, walk
from tensorweld._stages.flow import PACKED, Choose, Repeat
from tensorweld._stages.stage import Stage, Store
from tensorweld._stages.text import formula

_PREPARING = {"check ids", "list ids", "mark ids", "sort ids"}
_PREPARING |= {"clear", "elect", "merge", "pack", "verdict"}


def describe_launch(
    launch: Launch, source: str, checks: Sequence[Buffer], sizes: Sizes
) -> program.Kernel:
    kernels = [_described_part(part, source, checks, sizes) for part in launch.parts]
    main = [kernel for kernel in kernels if not kernel.preparation] or kernels
    return program.Kernel(
        name=_joined_names(kernel.name for kernel in main),
        formula="\n".join(kernel.formula for kernel in kernels),
        schedule="\n".join(kernel.schedule for kernel in kernels),
        source=source,
        operations=sum(kernel.operations for kernel in kernels),
        traffic=sum(kernel.traffic for kernel in kernels),
        preparation=main[0].preparation,
    )


def _described_part(
    part: Part, source: str, checks: Sequence[Buffer], sizes: Sizes
) -> program.Kernel:
    groups = known(part.groups, sizes)
    text = f"{groups:,} workgroups; {part}"
    if not isinstance(part, Chain):
        return _kernel(part.stage, part.stage, text, source, checks, sizes, 1)
    stages = [link.stage for link in part.links]
    names = [stage.name for stage in stages if stage.name not in _PREPARING]
    accesses = [x for stage in stages for x in stage.accesses if not x.buffer.per_thread]
    return program.Kernel(
        name=_joined_names(names or [stages[0].name]),
        formula="\n".join(map(formula, stages)),
        schedule=text,
        source=source,
        operations=sum(_operations(stage, sizes) for stage in stages) * groups,
        traffic=_traffic(accesses, sizes, 1),
        preparation=not names,
    )


def _joined_names(names: Iterable[str]) -> str:
    return "+".join(dict.fromkeys(part for name in names for part in name.split("+")))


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
    operations = round(repeats * _operations(origin, sizes))
    traffic = _traffic(origin.accesses, sizes, repeats)
    return program.Kernel(
        name, formula(stage), schedule, source, operations, traffic, name in _PREPARING
    )


def _fills(kernel: Kernel) -> bool:
    """Such loop nests that share a region and their buffers each write a part of one result."""
    read = {load.buffer for load in kernel.stage.loads}
    return all(store.is_plain and store.buffer not in read for store in kernel.stage.stores)


def largest(dim: Dim, sizes: Mapping[Any, int]) -> int:
    return max(bounds(substitute(dim, sizes))[1], 0)


def _operations(stage: Stage, sizes: Mapping[Any, int]) -> int:
    def count(axes: Iterable[Var]) -> int:
        return math.prod(largest(axis.extent, sizes) for axis in axes)

    each = sum(isinstance(x, Apply) for x in walk(stage.roots, into_sums=False))
    each += sum(store.combine is not None for store in stage.stores)
    for total in stage.reductions:
        each += count(total.axes) * (1 + sum(isinstance(x, Apply) for x in body_of(total)))
    return count(stage.axes) * each


def _traffic(accesses: Iterable[Load | Store], sizes: Mapping[Any, int], repeats: float) -> int:
    reached: dict[tuple[Buffer, type], float] = {}  # read, and written
    for access in accesses:
        buffer, key = access.buffer, (access.buffer, type(access))
        ranges = (largest(range_of(index), sizes) for index in indices(access.offset))
        reach = reached.get(key, 0) + repeats * math.prod(ranges)
        reached[key] = reach if buffer.per_thread else min(reach, largest(buffer.size, sizes))
    return round(sum(reach * buffer.dtype.itemsize for (buffer, _), reach in reached.items()))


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
