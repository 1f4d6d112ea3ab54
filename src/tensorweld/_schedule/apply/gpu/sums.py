"""Accumulating stages: threads sum a chunk in registers, so that few atomics are left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorweld._core import dtypes
from tensorweld._core.index import Var, bounds, ceiling_divide, minimum, ravel, unravel
from tensorweld._schedule.apply.gpu.races import MOST_TRIPS, direct_axes, trips, unused_axes
from tensorweld._schedule.apply.reshape import collapsed
from tensorweld._schedule.launches import THREADS, Launch, Target, count
from tensorweld._schedule.policy.costs import iterations
from tensorweld._schedule.policy.gpu import BUSY_THREADS, mapped, power_of_two
from tensorweld._stages.expression import (
    TRUE,
    Buffer,
    Load,
    Rewriter,
    apply,
    holds,
    identity,
    lookups,
    reduce,
)
from tensorweld._stages.stage import Stage, Store

_MOST_BUCKETS = 16  # rows of a table that a thread can keep in registers


def accumulating(stage: Stage, target: Target) -> Iterator[Launch]:
    """The launches for a stage whose one store has a `combine`."""
    stage = _bucketed(stage)
    first = stage.stores[0]
    summed = [] if stage.reductions else unused_axes(first, stage.axes)
    owned = all(first.owned_along(axis) for axis in stage.axes if axis not in summed)
    stage = collapsed(stage)
    if not summed:
        yield mapped(stage, target, atomic=not owned)
        return
    summed = unused_axes(stage.stores[0], stage.axes)
    chunk = _chunk(stage, summed, target)
    whole = bounds(count(summed))[1] <= chunk
    stage = _chunked(stage, summed, chunk)
    if owned and not whole and first.buffer.dtype.itemsize == 8 and not target.wide_atomics:
        yield from _in_two_passes(stage, target)
    else:
        yield mapped(stage, target, atomic=not (owned and whole))


def _bucketed(stage: Stage) -> Stage:
    """Turn a scatter into a few rows, on which atomics would queue, into a sum for each row."""
    (store,) = stage.stores
    picks = set(lookups(store.offset))
    if len(picks) != 1 or stage.reductions:
        return stage
    (pick,), direct = picks, direct_axes(store, stage.axes)
    terms = iterations(axis for axis in stage.axes if axis not in direct)
    if not isinstance(pick.size, int) or not 1 < pick.size <= min(_MOST_BUCKETS, terms // 8):
        return stage
    stores = []
    for row in range(pick.size):
        guard = store.guard
        for margin in (pick.index - row, row - pick.index):
            guard = apply("and", dtypes.bool_, guard, holds(margin))
        stores.append(replace(store, offset=Rewriter({pick: row}).dim(store.offset), guard=guard))
    return replace(stage, stores=tuple(stores))


def _chunk(stage: Stage, summed: Sequence[Var], target: Target) -> int:
    """Terms to a chunk: few enough to keep a large GPU busy."""
    longest = power_of_two(MOST_TRIPS // trips(stage.stores[0].value))
    sample = mapped(_chunked(stage, summed, longest), target, atomic=True)
    chunks = -(-iterations(summed) // longest)
    threads = iterations([Var("groups", sample.groups)]) * THREADS / chunks  # on one chunk
    least = 32 * getattr(sample, "lanes", 8)
    return min(max(power_of_two(int(iterations(summed) * threads / BUSY_THREADS)), least), longest)


def _chunked(stage: Stage, summed: Sequence[Var], length: int) -> Stage:
    terms = count(summed)
    chunk = Var("chunk", 1 if bounds(terms)[1] <= length else ceiling_divide(terms, length))
    term = Var("term", minimum(length, terms - chunk.index * length))
    places = unravel(chunk.index * length + term.index, tuple(axis.extent for axis in summed))
    rewriter, stores = Rewriter(dict(zip(summed, places, strict=True))), []
    for store in stage.stores:
        assert store.combine
        value, guard = store.value, store.guard
        if not guard.variables.isdisjoint(summed):
            value = apply("where", value.dtype, guard, value, identity(store.combine, value.dtype))
            guard = TRUE
        total = reduce(store.combine, [term], rewriter.value(value))
        stores.append(replace(store, value=total, guard=guard))
    axes = [axis for axis in (chunk, *stage.axes) if axis not in summed and axis.extent != 1]
    return replace(stage, axes=tuple(axes), stores=tuple(stores))


def _in_two_passes(stage: Stage, target: Target) -> Iterator[Launch]:
    """Without atomics of their width, the chunks' sums are stored and then summed in turn."""
    shape = tuple(axis.extent for axis in stage.axes)
    offset, chunk = ravel([axis.index for axis in stage.axes], shape), stage.axes[0]
    for store in stage.stores:
        assert store.combine
        partial = Buffer("partial", store.buffer.dtype, shape, "workspace")
        first = Stage(stage.name, stage.axes, (Store(partial, offset, store.value),))
        total = replace(store, value=reduce(store.combine, [chunk], Load(partial, offset)))
        yield mapped(first, target)
        yield mapped(replace(stage, name="merge", axes=stage.axes[1:], stores=(total,)), target)
