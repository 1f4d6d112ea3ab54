"""Accumulating stages: threads sum a chunk in registers, so that few atomics are left."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensorweld._core import dtypes
from tensorweld._core.index import Var, bounds, ceiling_divide, minimum, ravel, unravel
from tensorweld._schedule.apply.gpu.mapping import Mapper
from tensorweld._schedule.apply.gpu.races import trips, unused_axes
from tensorweld._schedule.apply.reshape import collapsed
from tensorweld._schedule.choices import Buckets, Chunks
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._schedule.launches import Grid, Tiles, count
from tensorweld._schedule.target import MOST_TRIPS
from tensorweld._stages.canonical import form
from tensorweld._stages.expression import (
    TRUE,
    Buffer,
    Load,
    Lookup,
    Rewriter,
    apply,
    holds,
    identity,
    lookups,
    reduce,
)
from tensorweld._stages.stage import Stage, Store

_BUCKET = "bucket"


class BucketsQuestion(StageQuestion[Buckets]):
    kind = Buckets

    @property
    def pick(self) -> Lookup | None:
        """The one id by which a scatter goes into a table of a fixed size."""
        picks = set(lookups(self.stage.stores[0].offset))
        pick = picks.pop() if len(picks) == 1 and not self.stage.reductions else None
        return pick if pick and isinstance(pick.size, int) else None

    def allows(self, choice: Buckets) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class ChunksQuestion(StageQuestion[Chunks]):
    kind = Chunks

    buckets: int  # among which the terms are shared out

    @property
    def key(self) -> Hashable:
        return form(self.stage), self.buckets

    @property
    def summed(self) -> list[Var]:
        return unused_axes(self.stage.stores[0], self.stage.axes)

    @property
    def longest(self) -> int:
        return MOST_TRIPS // trips(self.stage.stores[0].value)

    def allows(self, choice: Chunks) -> bool:
        return 1 <= choice.terms <= max(self.longest, 1)


def accumulating(stage: Stage, mapper: Mapper) -> Iterator[Grid | Tiles]:
    """The loop nests for a stage whose one store has a `combine`."""
    stage = bucketed(stage, mapper.chooser)
    first, buckets = stage.stores[0], count(x for x in stage.axes if x.name == _BUCKET)
    summed = [] if stage.reductions else unused_axes(first, stage.axes)
    owned = all(first.owned_along(axis) for axis in stage.axes if axis not in summed)
    stage = collapsed(stage)
    if not summed:
        yield mapper.mapped(stage, atomic=not owned)
        return
    chunks = ChunksQuestion(stage, int(buckets))
    length, terms = mapper.chooser.ask(chunks).terms, count(chunks.summed)
    whole = bounds(terms)[1] <= length
    stage = chunked(stage, chunks.summed, length)
    dtype, target = first.buffer.dtype, mapper.target
    ordered = target.deterministic and dtypes.is_float(dtype)
    if owned and not whole and (ordered or (dtype.itemsize == 8 and not target.wide_atomics)):
        nests = list(_in_two_passes(stage, mapper))
    else:
        nests = [mapper.mapped(stage, atomic=not (owned and whole))]
    yield from (replace(nest, terms=terms + length) for nest in nests)


def bucketed(stage: Stage, chooser: Chooser) -> Stage:
    """Turn a scatter into a few rows, on which atomics would queue, into a sum for each row.

    A row's threads look at every id, but load only the terms that are theirs.
    """
    store, question = stage.stores[0], BucketsQuestion(stage)
    if not (store.combine and (pick := question.pick) and chooser.ask(question).summed):
        return stage
    row, guard = Var(_BUCKET, pick.size), store.guard
    for margin in (pick.index - row.index, row.index - pick.index):
        guard = apply("and", dtypes.bool_, guard, holds(margin))
    store = replace(store.rewritten(Rewriter({pick: row.index})), guard=guard)
    return replace(stage, axes=(row, *stage.axes), stores=(store,))


def chunked(stage: Stage, summed: Sequence[Var], length: int) -> Stage:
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


def _in_two_passes(stage: Stage, mapper: Mapper) -> Iterator[Grid | Tiles]:
    """Without atomics of their width, the chunks' sums are stored and then summed in turn."""
    shape = tuple(axis.extent for axis in stage.axes)
    offset, chunk = ravel([axis.index for axis in stage.axes], shape), stage.axes[0]
    for store in stage.stores:
        assert store.combine
        partial = Buffer("partial", store.buffer.dtype, shape, "workspace")
        first = Stage(stage.name, stage.axes, (Store(partial, offset, store.value),))
        total = replace(store, value=reduce(store.combine, [chunk], Load(partial, offset)))
        yield mapper.mapped(first)
        yield mapper.mapped(replace(stage, name="merge", axes=stage.axes[1:], stores=(total,)))
