"""Generate a loop nest. Gathers, scatters, matrix products and elementwise work all come from here.

The body of the innermost loop is one register block: the stage, written out once for each vector
that the block covers. Expressions are interned, so the copies share their common loads.
"""

from __future__ import annotations

import itertools
from contextlib import nullcontext
from typing import Any

from tensorweld._core.index import Dim, Var
from tensorweld._loops.blocks import each_block, runs
from tensorweld._loops.ir import Builder, Cell, Function
from tensorweld._loops.sums import Summer
from tensorweld._loops.values import Computed, Emitter
from tensorweld._schedule.steps import Nest
from tensorweld._stages.expression import TRUE, Rewriter, lookups


def generate_nest(nest: Nest) -> Function:
    emitter = Emitter(Builder())
    may_repeat = bool(nest.stage.reductions) and all(s.combine is None for s in nest.stage.stores)

    def descend(depth: int, places: dict[Var, list[Dim]]) -> None:
        if depth == len(nest.loops):
            _block(emitter, nest, places)
            return
        axis, lanes, copies = nest.loops[depth]
        extent = Rewriter({outer: at[0] for outer, at in places.items()}).dim(axis.extent)
        for positions in each_block(emitter, runs(axis.name, extent, lanes, copies, may_repeat)):
            descend(depth + 1, places | {axis: positions})

    descend(0, {})
    return emitter.builder.function


def _block(emitter: Emitter, nest: Nest, places: dict[Var, list[Dim]]) -> None:
    # The axis with the fewest copies varies fastest, so that few loaded operands stay alive.
    axes = sorted(places, key=lambda axis: -len(places[axis]))
    copies: list[dict[Any, Any]] = [
        dict(zip(axes, at, strict=True)) for at in itertools.product(*(places[a] for a in axes))
    ]
    guard = Rewriter(copies[0]).value(nest.stage.stores[0].guard)
    with nullcontext() if guard is TRUE else emitter.builder.when(emitter.value(guard)):
        _add_sums(emitter, nest, copies)
        # Copies may repeat a row of a buffer that is updated in place, if there are reductions.
        for together in [copies] if nest.stage.reductions else [[copy] for copy in copies]:
            rewriters = map(Rewriter, together)
            stores = [store.rewritten(each) for each in rewriters for store in nest.stage.stores]
            for store in stores:
                for value in (store.value, *(pick.value for pick in lookups(store.offset))):
                    emitter.value(value)
            for store in stores:
                emitter.store(store)


def _add_sums(emitter: Emitter, nest: Nest, copies: list[dict[Any, Any]]) -> None:
    """Emit each reduction in turn, and tell every copy which register holds its result."""
    first, reductions = Rewriter(copies[0]), nest.stage.reductions
    cells: list[list[Cell]] = []
    for total in reductions:
        summed = [Var(axis.name, first.dim(axis.extent)) for axis in total.axes]
        renamed = {old: new.index for old, new in zip(total.axes, summed, strict=True)}
        terms = [Rewriter(copy | renamed).value(total.body) for copy in copies]
        distinct = list(dict.fromkeys(terms))
        summer = Summer(emitter, total.combine, nest.sum_lanes, nest.sum_copies)
        crowds = total is not reductions[-1] and len(distinct) > 4
        results = [emitter.builder.cell(x, crowds) for x in summer.totals(summed, distinct)]
        cells.append([results[distinct.index(term)] for term in terms])
    for total, held in zip(reductions, cells, strict=True):
        values = {cell: Computed(cell.get()) for cell in dict.fromkeys(held)}
        for copy, cell in zip(copies, held, strict=True):
            copy[total] = values[cell]
