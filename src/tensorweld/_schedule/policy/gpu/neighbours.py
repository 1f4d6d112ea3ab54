"""The choices near a given one that a search tries on a GPU, the most promising first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tensorweld._core.index import bounds
from tensorweld._schedule.apply.gpu.holding import HoldingQuestion
from tensorweld._schedule.apply.gpu.mapping import WorkgroupsQuestion
from tensorweld._schedule.apply.gpu.sums import BucketsQuestion, ChunksQuestion
from tensorweld._schedule.choices import (
    Buckets,
    Choice,
    Chunks,
    Ends,
    Grouping,
    Holding,
    Link,
    Transposes,
    Waiting,
    Workgroups,
)
from tensorweld._schedule.chooser import Question
from tensorweld._schedule.launches import count
from tensorweld._schedule.target import WARP, GpuTarget

_MOST_BUCKETS = 32  # each reads all the ids
_MOST_COPIES = 16  # each of a thread's columns or terms is written out
_LARGEST_SIDE = 128  # of a tile, beyond which a thread's sums leave its registers
_FIRST_TILES = ((64, 64, 16), (32, 32, 16), (16, 16, 16))  # for a product that has none


def neighbours(question: Question[Any], choice: Choice, target: GpuTarget) -> Iterator[Choice]:
    """A kind of choice that has no entry in `_VARIATIONS` stays as the model made it."""
    vary = _VARIATIONS.get(question.kind)
    found = dict.fromkeys(vary(question, choice, target) if vary else ())
    return (x for x in found if x != choice and question.allows(x))


def _buckets(question: BucketsQuestion, choice: Buckets, target: GpuTarget) -> Iterator[Buckets]:
    if choice.summed or (question.pick and int(question.pick.size) <= _MOST_BUCKETS):
        yield Buckets(not choice.summed)


def _chunks(question: ChunksQuestion, choice: Chunks, target: GpuTarget) -> Iterator[Chunks]:
    most = bounds(count(question.summed))[1]
    for terms in (2 * choice.terms, choice.terms // 2, 4 * choice.terms, choice.terms // 4):
        if min(terms, choice.terms) < most:  # else both take all at once
            yield replace(choice, terms=terms)


def _workgroups(
    question: WorkgroupsQuestion, choice: Workgroups, target: GpuTarget
) -> Iterator[Workgroups]:
    if choice.tile:
        yield from _near_tiles(choice, choice.tile)
        yield Workgroups()
        return
    stage = question.stage
    if stage.reductions:
        near = (2 * choice.lanes, choice.lanes // 2, 1) if choice.lanes > 1 else (WARP, 4)
        yield from (Workgroups(lanes, unrolled=choice.unrolled) for lanes in near)
        for terms in (2 * choice.unrolled, choice.unrolled // 2):
            if terms * choice.copies <= _MOST_COPIES:
                yield replace(choice, unrolled=terms)
    for copies in (2 * choice.copies, choice.copies // 2):
        if copies <= _MOST_COPIES:
            yield replace(
                choice,
                copies=copies,
                adjacent=copies > 1 and (choice.adjacent or choice.copies == 1),
            )
    if question.atomic:  # a thread that walks an axis computes once what is the same along it
        value = stage.stores[0].value
        repeats = (n for n, axis in enumerate(stage.axes) if axis not in value.variables)
        yield from (replace(choice, serial=serial) for serial in (None, *repeats))
    if question.sides:
        yield from (Workgroups(tile=tile) for tile in _FIRST_TILES)


def _near_tiles(choice: Workgroups, tile: tuple[int, int, int]) -> Iterator[Workgroups]:
    height, width, depth = tile
    for near in (
        (2 * height, 2 * width, depth // 2),
        (height // 2, width // 2, 2 * depth),
        (2 * height, width, depth),
        (height, 2 * width, depth),
        (height // 2, width, depth),
        (height, width // 2, depth),
        (height, width, 2 * depth),
        (height, width, depth // 2),
    ):
        if max(near) <= _LARGEST_SIDE:
            yield replace(choice, tile=near)
    yield replace(choice, tensor_cores=not choice.tensor_cores)


def _holding(question: HoldingQuestion, choice: Holding, target: GpuTarget) -> Iterator[Holding]:
    """Less of a workgroup's memory lets more of them run at once."""
    yield from (replace(choice, rows=rows) for rows in (2 * choice.rows, choice.rows // 2))
    made = tuple(n for n in choice.buffers if not question.options[n].exported)
    yield replace(choice, buffers=made)


def _waiting(question: object, choice: Waiting, target: GpuTarget) -> Iterator[Waiting]:
    yield Waiting(not choice.longer)


def _left_out(question: object, choice: Choice, target: GpuTarget) -> Iterator[Choice]:
    """The model's preparation or chain may cost more than it saves."""
    yield type(choice)()


_VARIATIONS: dict[type[Choice], Callable[[Any, Any, GpuTarget], Iterator[Choice]]] = {
    Buckets: _buckets,
    Chunks: _chunks,
    Workgroups: _workgroups,
    Holding: _holding,
    Waiting: _waiting,
    **dict.fromkeys((Ends, Grouping, Link, Transposes), _left_out),
}
