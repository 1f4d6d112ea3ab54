"""Generate a loop nest. Gathers, scatters, matrix products and elementwise work all come from here.

The body of the innermost loop is one register block: the stage, written out once for each vector
that the block covers. Expressions are interned, so the copies share their common loads.
"""

from __future__ import annotations

import itertools
import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from tensorweld._core.index import Dim, Var, bounds, product, variables
from tensorweld._loops.cpu.blocks import each_block, runs
from tensorweld._loops.cpu.byte_dots import chained
from tensorweld._loops.cpu.dots import Instructions
from tensorweld._loops.cpu.lanes import lane
from tensorweld._loops.cpu.pairs import in_pairs
from tensorweld._loops.cpu.sums import Summer
from tensorweld._loops.cpu.values import Computed, VectorEmitter, heed
from tensorweld._loops.ir import Builder, Cell, Function
from tensorweld._schedule.steps import Nest
from tensorweld._stages.expression import TRUE, Load, Rewriter, lookups

_LONG_TERMS = 1 << 19  # take at least ten microseconds, a thousand times as long as asking does


def generate_nest(nest: Nest, dots: Instructions) -> Function:
    emitter, nest = VectorEmitter(Builder(), dots), replace(nest, stage=chained(nest.stage))
    emitter.streams = {x.buffer: x.offset for x in nest.prefetches if isinstance(x.offset, int)}

    def descend(depth: int, places: dict[Var, list[Dim]]) -> None:
        if depth == len(nest.loops):
            _block(emitter, nest, places)
            return
        axis, lanes, copies = nest.loops[depth]
        extent = Rewriter({outer: at[0] for outer, at in places.items()}).dim(axis.extent)
        found = runs(axis.name, extent, lanes, copies, _may_repeat(nest, lanes))
        for positions in each_block(emitter, found):
            _heed_if_long(emitter, nest, depth)
            _prefetch(emitter, nest, places | {axis: positions})
            descend(depth + 1, places | {axis: positions})

    descend(0, {})
    return emitter.builder.function


def _prefetch(emitter: VectorEmitter, nest: Nest, places: dict[Var, list[Dim]]) -> None:
    """Those whose innermost loop is the last of `places`, from where the block begins."""
    inner = [loop.axis for loop in nest.loops[len(places) :]]
    for load in nest.prefetches:
        if nest.loops[len(places) - 1].axis in load.variables and load.variables.isdisjoint(inner):
            offset = Rewriter({axis: at[0] for axis, at in places.items()}).dim(load.offset)
            emitter.prefetch(load.buffer, offset)


def _heed_if_long(emitter: VectorEmitter, nest: Nest, depth: int) -> None:
    """Begin a long iteration of the loop at `depth` by asking whether the call is to stop."""
    inner = [loop.axis.extent for loop in nest.loops[depth + 1 :]]
    sums = [product(axis.extent for axis in total.axes) for total in nest.stage.reductions]
    terms = product([*inner, sum(sums) if sums else 1, *(x.block for x in nest.loops[: depth + 1])])
    if lookups(terms) or bounds(terms)[1] < _LONG_TERMS:  # a list is no longer than its tile
        return
    if any(isinstance(x, Var) for x in variables(terms)):  # nor is a strip
        return
    with emitter.builder.when(emitter.dim(terms) >= _LONG_TERMS):
        heed(emitter.builder)


def _may_repeat(nest: Nest, lanes: int) -> bool:
    """Whether one block can cover a position twice. With reductions, it loads before it stores."""
    stage = nest.stage
    if nest.summing.joins or any(store.combine for store in stage.stores):
        return False
    rereads = not stage.written.isdisjoint(load.buffer for load in stage.loads)
    return bool(stage.reductions) or (lanes > 1 and not rereads)


def _block(emitter: VectorEmitter, nest: Nest, places: dict[Var, list[Dim]]) -> None:
    # The axis with the fewest copies varies fastest, so that few loaded operands stay alive.
    axes = sorted(places, key=lambda axis: -len(places[axis]))
    copies: list[dict[Any, Any]] = [
        dict(zip(axes, at, strict=True)) for at in itertools.product(*(places[a] for a in axes))
    ]
    guard = Rewriter(copies[0]).value(nest.stage.stores[0].guard)
    with nullcontext() if guard is TRUE else emitter.builder.when(emitter.value(guard)):
        _add_sums(emitter, nest, copies)
        if nest.summing.joins and len(copies) > 1:
            copies = [_joined(emitter, nest, copies, axes[0])]
        if not nest.stage.reductions and sum(loop.block > 1 for loop in nest.loops) > 1:
            written = nest.stage.written
            loads = [load for load in nest.stage.loads if load.buffer not in written]
            offsets = ((x.buffer, Rewriter(copy).dim(x.offset)) for copy in copies for x in loads)
            emitter.load_squares(Load(*place) for place in offsets)
        if _is_scatter(nest):  # a load that follows a store to a looked-up row may wait for it
            emitter.store(*(nest.stage.stores[0].rewritten(Rewriter(copy)) for copy in copies))
            return
        # Copies may repeat a row of a buffer that is updated in place, if there are reductions.
        for together in [copies] if nest.stage.reductions else [[copy] for copy in copies]:
            rewriters = map(Rewriter, together)
            stores = [store.rewritten(each) for each in rewriters for store in nest.stage.stores]
            for store in stores:
                for value in (store.value, *(pick.value for pick in lookups(store.offset))):
                    emitter.value(value)
            for store in stores:
                emitter.store(store)


def _is_scatter(nest: Nest) -> bool:
    store, *others = nest.stage.stores
    return not (others or nest.stage.reductions) and bool(store.combine and lookups(store.offset))


def _joined(
    emitter: VectorEmitter, nest: Nest, copies: list[dict[Any, Any]], axis: Var
) -> dict[Any, Any]:
    """One copy whose lanes are the `copies`, which follow each other along `axis`."""
    joined = copies[0] | {axis: copies[0][axis] + lane(len(copies))}
    for total in nest.stage.reductions:
        joined[total] = Computed(emitter.builder.assemble([x[total].register for x in copies]))
    return joined


def _add_sums(emitter: VectorEmitter, nest: Nest, copies: list[dict[Any, Any]]) -> None:
    """Emit each reduction in turn, and tell every copy which register holds its result."""
    first, reductions = Rewriter(copies[0]), nest.stage.reductions
    cells: list[list[Cell]] = []
    summing = nest.summing
    if len(copies) < math.prod(loop.copies for loop in nest.loops):  # an axis's end is soon done
        summing = summing._replace(unrolled=1)
    for total in reductions:
        summed = [Var(axis.name, first.dim(axis.extent)) for axis in total.axes]
        renamed = {old: new.index for old, new in zip(total.axes, summed, strict=True)}
        terms = [Rewriter(copy | renamed).value(total.body) for copy in copies]
        distinct = list(dict.fromkeys(terms))
        summer = Summer(emitter, total.combine, summing, nest.stage.in_order)
        crowds = summing.spills and total is not reductions[-1]
        totals = in_pairs(distinct, partial(summer.totals, summed))
        results = [emitter.builder.cell(x, crowds) for x in totals]
        cells.append([results[distinct.index(term)] for term in terms])
    for total, held in zip(reductions, cells, strict=True):
        values = {cell: Computed(cell.get()) for cell in dict.fromkeys(held)}
        for copy, cell in zip(copies, held, strict=True):
            copy[total] = values[cell]
