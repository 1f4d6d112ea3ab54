"""While a kernel works through its ids, fetch the rows that it or its lists will need next."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld._core.index import Dim, Var, ceiling_divide, minimum, variables
from tensorweld._schedule.access import indices, range_of, streams
from tensorweld._schedule.choices import Prefetch
from tensorweld._schedule.chooser import Chooser, Question
from tensorweld._schedule.steps import TILE_START, Listing, Loop, Nest, Tiling
from tensorweld._schedule.target import CACHE_LINE
from tensorweld._stages.canonical import form, spelled
from tensorweld._stages.expression import Load, Rewriter, lookups
from tensorweld._stages.stage import stride

_AHEAD = Var("ahead", 64)  # stands for the distance until that is chosen
_LONGEST_PICK = 128  # elements; a processor has noticed a stream by then


class Option(NamedTuple):
    own: bool  # an operand of the kernel itself, and not of one of its lists
    outer: tuple[Loop, ...]  # the loops around the one that would fetch it
    lines: int  # that each iteration of that one would fetch
    table: Dim = 0  # its bytes, if ids pick the rows
    stream: Dim = 0  # or if a sum reads it once, in order


@dataclass(frozen=True, eq=False)
class PrefetchQuestion(Question[Prefetch]):
    kind = Prefetch

    nest: Nest
    options: Sequence[Option]
    is_owned: bool  # whether its task owns some columns only, of a sum or of a table

    @property
    def key(self) -> Hashable:
        stage = self.nest.stage
        loops = tuple((stage.axes.index(x.axis), x.block) for x in self.nest.loops)
        options = tuple((x.own, x.lines, spelled(x.table + x.stream)) for x in self.options)
        return form(stage), loops, options, self.is_owned

    @property
    def subject(self) -> str:
        return self.nest.stage.name

    def allows(self, choice: Prefetch) -> bool:
        return set(choice.loads) <= set(range(len(self.options)))


def prefetching(nest: Nest, listings: Sequence[Listing], tiling: Tiling, chooser: Chooser) -> Nest:
    """`listings` are those that are made just before `nest`."""
    found = [*_next_ids(nest, listings, tiling.length), *_next_rows(nest, tiling.length)]
    return _chosen(nest, found, tiling.owning.owners > 1, chooser)


def prefetching_slabs(nest: Nest, tiling: Tiling, chooser: Chooser) -> Nest:
    """Where a tile is a slab of columns, its rows lie too far apart for the processor to follow."""
    return _chosen(nest, list(_next_pieces(nest, tiling.tile)), True, chooser)


def prefetching_picks(nest: Nest, chooser: Chooser) -> Nest:
    """Where each row of a kernel reads or writes the row that an id picks."""
    return _chosen(nest, list(_next_picks(nest)), False, chooser)


def prefetching_streams(nest: Nest, chooser: Chooser) -> Nest:
    """Where sums read matrices once. The distance is then counted in cache lines."""
    found = []
    for buffer in dict.fromkeys(x.buffer for x in streams(nest.stage)):
        ahead = Load(buffer, _AHEAD.index * (CACHE_LINE // buffer.dtype.itemsize))
        found.append((Option(True, (), 1, stream=buffer.bytes), [ahead]))
    return _chosen(nest, found, False, chooser)


def _chosen(
    nest: Nest, found: Sequence[tuple[Option, list[Load]]], is_apart: bool, chooser: Chooser
) -> Nest:
    if not found:
        return nest
    question = PrefetchQuestion(nest, [option for option, _ in found], is_apart)
    choice = chooser.ask(question)
    ahead = Rewriter({_AHEAD: choice.rows})
    loads = (Load(x.buffer, ahead.dim(x.offset)) for n in choice.loads for x in found[n][1])
    return replace(nest, prefetches=tuple(loads))


def _lines(load: Load, start: Dim, elements: int) -> list[Load]:
    steps = range(0, elements, CACHE_LINE // load.dtype.itemsize)
    return [Load(load.buffer, start + n) for n in steps]


def _next_pieces(nest: Nest, tile: int) -> Iterator[tuple[Option, list[Load]]]:
    """The slab's part of a later row, of each buffer whose rows are taken in order."""
    places = (Load(x.buffer, x.offset) for x in nest.stage.accesses if not x.buffer.per_thread)
    for load in dict.fromkeys(x for x in places if TILE_START in x.variables):
        steps = {
            x.axis: stride(load.offset, x.axis) for x in nest.loops if x.axis in load.variables
        }
        columns = [axis for axis, step in steps.items() if step == 1]
        rows = [axis for axis, step in steps.items() if step != 1]
        if len(columns) == 1 and rows and indices(load.offset) and not lookups(load.offset):
            later = Rewriter({rows[-1]: rows[-1].index + _AHEAD.index, columns[0]: 0})
            start = later.dim(load.offset)
            if variables(start).isdisjoint(x for y in nest.stage.reductions for x in y.axes):
                lines = _lines(load, start, tile)
                yield Option(True, (), len(lines)), lines


def _next_picks(nest: Nest) -> Iterator[tuple[Option, list[Load]]]:
    if len(nest.loops) < 2 or nest.stage.reductions:
        return
    *outer, row, column = nest.loops
    width, count = column.axis.extent, row.axis.extent
    if row.block > 1 or lookups(count) or not isinstance(width, int):
        return
    # The id must be read, and so from within the loop.
    later = Rewriter({row.axis: minimum(row.axis.index + _AHEAD.index, count - 1), column.axis: 0})
    for load in dict.fromkeys(Load(x.buffer, x.offset) for x in nest.stage.accesses):
        picking = frozenset().union(*(x.variables for x in lookups(load.offset)))
        whole = stride(load.offset, column.axis) == 1 and column.axis not in picking
        if whole and row.axis in picking:
            lines = _lines(load, later.dim(load.offset), min(width, _LONGEST_PICK))
            yield Option(True, tuple(outer), len(lines), load.buffer.bytes), lines


def _next_ids(
    nest: Nest, listings: Sequence[Listing], tile: Dim
) -> Iterator[tuple[Option, list[Load]]]:
    """With each row, the ids of the same row of the next tile."""
    depth = next((n for n, loop in enumerate(nest.loops) if loop.axis.extent == tile), None)
    if depth is None or nest.loops[depth].lanes > 1:
        return
    row, _, copies = nest.loops[depth]
    for stage in (x.stage for x in listings if x.stage.axes[0].extent == tile):
        later = Rewriter({**dict.fromkeys(stage.axes, 0), stage.axes[0]: row.index + tile})
        for load in stage.loads:
            if load.buffer.role == "external" and not lookups(load.offset):
                width = (stride(load.offset, stage.axes[0]) or 0) * copies
                lines = _lines(load, later.dim(load.offset), width)
                yield Option(False, nest.loops[:depth], len(lines)), lines


def _next_rows(nest: Nest, tile: Dim) -> Iterator[tuple[Option, list[Load]]]:
    """One block of columns of later rows, of an operand that holds more than this tile.

    Rows that are read in order are fetched a few ahead. If a list gives their order, the next
    tile's are fetched, a line with each of the list's groups.
    """
    column = next((loop for loop in nest.loops if loop.lanes > 1), None)
    for load in nest.stage.loads:
        found = indices(load.offset)
        rows = [x for x in found if range_of(x) == tile]
        if not column or load.buffer.per_thread or stride(load.offset, column.axis) != 1:
            continue
        if len(found) != 2 or len(rows) != 1 or rows[0] is column.axis:
            continue
        (row,) = rows
        if isinstance(row, Var):
            start = Rewriter({row: row.index + _AHEAD.index}).dim(load.offset)
            lines = _lines(load, start, column.block)
            yield Option(True, (), len(lines)), lines
        elif group := next((x.axis for x in nest.loops if lookups(x.axis.extent)), None):
            line = CACHE_LINE // load.dtype.itemsize
            count = ceiling_divide(column.block, line)
            start = Rewriter({row: tile + group.index // count}).dim(load.offset)
            yield Option(True, (), 1), [Load(load.buffer, start + group.index % count * line)]
