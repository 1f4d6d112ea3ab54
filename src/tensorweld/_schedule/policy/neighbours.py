"""The choices near a given one that a search tries, the most promising first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from tensorweld._schedule.access import loads_in
from tensorweld._schedule.apply.cpu.blocks import BlocksQuestion
from tensorweld._schedule.apply.cpu.columns import ColumnsQuestion, SlabsQuestion
from tensorweld._schedule.apply.cpu.dots import DotsQuestion
from tensorweld._schedule.apply.cpu.lists import SlotsQuestion, SortQuestion, StripsQuestion
from tensorweld._schedule.apply.cpu.packing import PacksQuestion, is_settled
from tensorweld._schedule.apply.cpu.partial_sums import SharingQuestion
from tensorweld._schedule.apply.cpu.prefetch import PrefetchQuestion
from tensorweld._schedule.apply.cpu.recompute import RecomputeQuestion
from tensorweld._schedule.apply.cpu.regions import RowsQuestion
from tensorweld._schedule.apply.cpu.routines import LinesQuestion
from tensorweld._schedule.apply.cpu.tiles import TilesQuestion
from tensorweld._schedule.apply.reshape import SpellingQuestion
from tensorweld._schedule.choices import (
    Blocks,
    Choice,
    Columns,
    Dots,
    Lines,
    Pack,
    Packs,
    Prefetch,
    Recompute,
    Rows,
    Sharing,
    Slabs,
    Slots,
    Sort,
    Spelling,
    Strips,
    Sum,
    Tiles,
)
from tensorweld._schedule.chooser import Question
from tensorweld._schedule.policy.costs import usual, work
from tensorweld._schedule.policy.cpu.blocking import ranked_blocks
from tensorweld._schedule.policy.cpu.packing import Reuse
from tensorweld._schedule.policy.cpu.sums import owned
from tensorweld._schedule.policy.cpu.units import TASK_WORK, noticed_bytes
from tensorweld._schedule.target import CpuTarget

_T = TypeVar("_T")

_RUNNERS_UP = 6  # register blocks; the model's estimates of later ones are far off the best
_DISTANCES = (16, 0, 48, 32, 8)  # of prefetches
_UNROLLINGS = (1, 4, 2)
_MOST_COPIES = 16  # in a block, beyond which code only grows


def neighbours(question: Question[Any], choice: Choice, target: CpuTarget) -> Iterator[Choice]:
    vary = _VARIATIONS.get(question.kind)
    found = vary(question, choice, target) if vary else ()
    return (x for x in found if x != choice and question.allows(x))


def _with(items: tuple[_T, ...], position: int, *new: _T) -> tuple[_T, ...]:
    return (*items[:position], *new, *items[position + 1 :])


def _columns(question: ColumnsQuestion, choice: Columns, target: CpuTarget) -> Iterator[Columns]:
    large = (n for n, x in enumerate(question.tables) if usual(x.bytes) > target.second_cache)
    yield Columns(() if choice.tables else tuple(large))


def _slabs(_: SlabsQuestion, choice: Slabs, target: CpuTarget) -> Iterator[Slabs]:
    yield replace(choice, trimmed=())


def _strips(_: StripsQuestion, choice: Strips, target: CpuTarget) -> Iterator[Strips]:
    if choice.rows:
        yield from (Strips(2 * choice.rows), Strips(choice.rows // 2))


def _rows(question: RowsQuestion, choice: Rows, target: CpuTarget) -> Iterator[Rows]:
    """A stage that follows its producer's tiles has reason to, and others inherit from it."""
    follows = any(choice in feed.rows for feed in question.feeds)
    if question.stage.reductions and not follows and work(question.stage) > TASK_WORK:
        for rows, axis in question.options.items():
            if rows.total is None and usual(axis.extent) >= target.threads:
                yield rows


def _recompute(_: RecomputeQuestion, choice: Recompute, target: CpuTarget) -> Iterator[Recompute]:
    yield Recompute()


def _sharing(question: SharingQuestion, choice: Sharing, target: CpuTarget) -> Iterator[Sharing]:
    rows = max(choice.round_rows, usual(question.group.rows) // 2)
    for n, (shared, how) in enumerate(zip(question.sums, choice.sums, strict=True)):
        if usual(shared.total.bytes) > noticed_bytes(target):
            other = Sum() if how.deferred else owned(shared, 0, target)
            sums = _with(choice.sums, n, replace(other, slab=how.slab, inline=how.inline))
            yield Sharing(sums, max(choice.tasks, target.threads), rows)
    for tasks in (2 * choice.tasks, choice.tasks // 2):
        if tasks >= target.threads and not all(how.deferred for how in choice.sums):
            yield replace(choice, tasks=tasks)
    if any(how.deferred for how in choice.sums):
        for rows in (2 * choice.round_rows, choice.round_rows // 2):
            yield replace(choice, round_rows=rows)


def _tiles(question: TilesQuestion, choice: Tiles, target: CpuTarget) -> Iterator[Tiles]:
    granule, rows = choice.granule, min(choice.rows, usual(question.group.rows))
    for wanted in (2 * rows, rows // 2, 4 * rows, rows * 2 // 3):
        yield replace(choice, rows=max(wanted // granule, 1) * granule, streams=False)
        if wanted == rows // 2:
            for tasks in (2 * choice.tasks, max(choice.tasks // 2, target.threads)):
                yield replace(choice, tasks=tasks)


def _sort(question: SortQuestion, choice: Sort, target: CpuTarget) -> Iterator[Sort]:
    yield Sort(0 if choice.pick is None else None)
    if choice.pick is not None:
        yield from (replace(choice, ahead=ahead) for ahead in _DISTANCES)


def _slots(question: SlotsQuestion, choice: Slots, target: CpuTarget) -> Iterator[Slots]:
    for ahead in (*_DISTANCES, None):
        yield Slots((ahead,) * len(choice.ahead))


def _prefetch(
    question: PrefetchQuestion, choice: Prefetch, target: CpuTarget
) -> Iterator[Prefetch]:
    yield Prefetch(() if choice.loads else tuple(range(len(question.options))), choice.rows)


def _spelling(
    question: SpellingQuestion, choice: Spelling, target: CpuTarget
) -> Iterator[Spelling]:
    yield Spelling(() if choice.totals else tuple(question.options))


def _dots(_: DotsQuestion, choice: Dots, target: CpuTarget) -> Iterator[Dots]:
    yield Dots()


def _blocks(question: BlocksQuestion, choice: Blocks, target: CpuTarget) -> Iterator[Blocks]:
    ranked = itertools.islice(ranked_blocks(question, target), _RUNNERS_UP + 1)
    for pair in itertools.zip_longest(_near_blocks(choice), (x for x in ranked if x != choice)):
        yield from filter(None, pair)


def _near_blocks(choice: Blocks) -> Iterator[Blocks]:
    loops = choice.loops
    blocked = [(n, loop) for n, loop in enumerate(loops) if loop.lanes * loop.copies > 1]
    for n, loop in blocked:
        others = _with(loops, n)
        for order in ((loop, *others), (*others, loop)):
            if order != loops:
                yield replace(choice, loops=order)
    for n, loop in blocked:
        for copies in (2 * loop.copies, loop.copies // 2):
            if copies <= _MOST_COPIES:
                yield replace(choice, loops=_with(loops, n, replace(loop, copies=copies)))
    if choice.sum_lanes > 1:
        for copies in (2 * choice.sum_copies, choice.sum_copies // 2):
            yield replace(choice, sum_copies=min(copies, _MOST_COPIES))
    elif choice.orders:
        yield from (replace(choice, unrolled=count) for count in _UNROLLINGS)


def _packs(question: PacksQuestion, choice: Packs, target: CpuTarget) -> Iterator[Packs]:
    stage, packs = question.nest.stage, choice.packs
    for n, pack in enumerate(packs):
        yield Packs(_with(packs, n))
        yield Packs(_with(packs, n, replace(pack, shared=not pack.shared)))
    reuse = Reuse(stage, question.setting)
    for number, total in enumerate(stage.reductions):
        for load, loop in itertools.product(loads_in(total), question.nest.loops):
            place = stage.loads.index(load)
            fresh = all(pack.load != place for pack in packs)
            if fresh and loop.block > 1 and reuse.pays_to_turn(load, loop.axis, total):
                axis, shared = stage.axes.index(loop.axis), is_settled(load, question.setting)
                yield Packs((*packs, Pack(place, axis, number, loop.block, shared=shared)))


def _lines(question: LinesQuestion, choice: Lines, target: CpuTarget) -> Iterator[Lines]:
    for change in (1, -1):
        yield replace(choice, halvings=choice.halvings + change)
    for least in (choice.least * 2, choice.least // 2):
        yield replace(choice, least=least)


_VARIATIONS: dict[type[Choice], Callable[[Any, Any, CpuTarget], Iterator[Choice]]] = {
    Columns: _columns,
    Slabs: _slabs,
    Strips: _strips,
    Rows: _rows,
    Recompute: _recompute,
    Sharing: _sharing,
    Tiles: _tiles,
    Sort: _sort,
    Slots: _slots,
    Prefetch: _prefetch,
    Spelling: _spelling,
    Dots: _dots,
    Blocks: _blocks,
    Packs: _packs,
    Lines: _lines,
}
