"""From stages to launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._schedule.apply.gpu.mapping import Mapper
from tensorweld._schedule.apply.gpu.races import separated, within_bindings, without_long_sums
from tensorweld._schedule.apply.gpu.sums import accumulating
from tensorweld._schedule.apply.reshape import collapsed
from tensorweld._schedule.chooser import Chooser
from tensorweld._schedule.launches import Launch, buffers_of
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import TRUE, Buffer, Load, Position, apply, holds, number
from tensorweld._stages.lower import Lowered
from tensorweld._stages.stage import Stage, Store


class Schedule(NamedTuple):
    """The host waits for the `head` alone, so the GPU has the `tail` to do in the meantime."""

    head: list[Launch]
    tail: list[Launch]


def schedule(
    lowered: Lowered, awaited: Collection[Buffer], target: GpuTarget, chooser: Chooser
) -> Schedule:
    """`awaited` are the buffers that the host reads after every call."""
    stages = _gated(lowered)
    if target.deterministic:
        from tensorweld._schedule.apply.gpu.fixed_order import in_fixed_order

        stages = in_fixed_order([x for stage in stages for x in separated(stage)], target)
    head, tail = _awaited_first(stages, awaited)
    mapper = Mapper(target, chooser)
    return Schedule(
        *([x for stage in part for x in _launches(stage, mapper)] for part in (head, tail))
    )


def _launches(stage: Stage, mapper: Mapper) -> Iterator[Launch]:
    pieces = (y for x in separated(stage) for y in without_long_sums(x))
    for piece in (y for x in pieces for y in within_bindings(x, mapper.target)):
        if piece.stores[0].combine:
            yield from accumulating(piece, mapper)
        else:
            yield mapper.mapped(collapsed(piece))


def _gated(lowered: Lowered) -> list[Stage]:
    """Let the stages that overwrite inputs test one flag, so the host need not stand between."""
    stages = lowered.stages
    first = next((n for n, stage in enumerate(stages) if stage.after), None)
    if first is None:
        return stages
    good = TRUE
    for check, buffer in lowered.checks:
        if isinstance(check.span, int):
            span = number(check.span, buffer.dtype)
        else:
            span = apply("cast", buffer.dtype, Position(check.span))
        inside = apply("less", dtypes.bool_, Load(buffer, 0), span)
        passed = apply("or", dtypes.bool_, inside, holds(-check.total))
        good = apply("and", dtypes.bool_, good, passed)
    flag = Buffer("checks_passed", dtypes.int32, (), "workspace")
    verdict = Stage("verdict", (), (Store(flag, 0, apply("cast", flag.dtype, good)),))
    rest = [replace(stage, after=(flag,)) if stage.after else stage for stage in stages[first:]]
    return [*stages[:first], verdict, *rest]


def _awaited_first(
    stages: Sequence[Stage], awaited: Collection[Buffer]
) -> tuple[list[Stage], list[Stage]]:
    """Also puts off clearing a buffer until it is needed, which shortens its life."""
    written: dict[Buffer, Stage] = {}
    readers: dict[Buffer, list[Stage]] = defaultdict(list)
    needs: dict[Stage, list[Stage]] = {}
    for stage in stages:
        needs[stage] = [written[x] for x in buffers_of(stage) if x in written]
        for store in stage.stores:
            needs[stage] += readers.pop(store.buffer, [])
            written[store.buffer] = stage
        for buffer in (*(load.buffer for load in stage.loads), *stage.after):
            readers[buffer].append(stage)
    early = {written[buffer] for buffer in awaited if buffer in written}
    for stage in reversed(stages):
        if stage in early:
            early.update(needs[stage])
    parts: list[list[Stage]] = []
    for part in ([x for x in stages if x in early], [x for x in stages if x not in early]):
        fills = dict.fromkeys(stage for stage in part if not stage.loads and not needs[stage])
        parts.append([])
        for stage in [stage for stage in part if stage not in fills]:
            due = [fill for fill in dict.fromkeys(needs[stage]) if fill in fills]
            parts[-1] += [*due, stage]
            for fill in due:
                del fills[fill]
        parts[-1] += fills
    return parts[0], parts[1]
