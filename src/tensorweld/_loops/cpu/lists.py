"""Generate the code that lists a tile's ids, by row or by id."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorweld._core import dtypes
from tensorweld._core.index import Dim, Var, bounds, ceiling_divide, ravel, variables
from tensorweld._loops.cpu.blocks import each_block, runs
from tensorweld._loops.cpu.lanes import lanes_of
from tensorweld._loops.cpu.values import VectorEmitter
from tensorweld._loops.ir import Builder, Cell, Function, Register
from tensorweld._schedule.steps import Listing, Sorting
from tensorweld._stages.expression import Buffer, Rewriter
from tensorweld._stages.stage import Stage

_LANES = 8
_WORD = 64  # keys that are looked through at once; the lists leave that much slack


def generate_listing(listing: Listing) -> Function:
    emitter = VectorEmitter(Builder())
    builder, stage, sorting = emitter.builder, listing.stage, listing.sorting
    count = builder.cell(builder.constant(0))
    columns = sorting.unsorted if sorting else [store.buffer for store in stage.stores]
    *rows, slot = stage.axes

    def descend(depth: int, places: dict[Var, Dim]) -> None:
        if depth < len(rows):
            for (position,) in each_block(
                emitter, runs(rows[depth].name, rows[depth].extent, 1, 1)
            ):
                descend(depth + 1, places | {rows[depth]: position})
            return
        start = count.get()
        for positions in each_block(emitter, runs(slot.name, slot.extent, _LANES, 4)):
            _append(emitter, stage, [places | {slot: at} for at in positions], columns, count)
        if not sorting:
            shape = tuple(bounds(row.extent)[1] for row in rows)
            group = emitter.dim(ravel([places[row] for row in rows], shape))
            builder.store(listing.starts, group, start.to(dtypes.int32))
            builder.store(listing.lengths, group, (count.get() - start).to(dtypes.int32))

    descend(0, {})
    if sorting:
        _sort(builder, listing, sorting, count.get())
    return builder.function


def _append(
    emitter: VectorEmitter,
    stage: Stage,
    places: Sequence[Mapping[Var, Dim]],
    columns: Sequence[Buffer],
    count: Cell,
) -> None:
    """Add a few vectors of entries. Unused slots usually come last, and then nothing need move."""
    builder, start = emitter.builder, count.get()
    mask, slots = builder.constant(0), 0
    for place in places:
        stores = [store.rewritten(Rewriter(place)) for store in stage.stores]
        lanes = lanes_of(variables(place[stage.axes[-1]]))
        for column, store in zip(columns, stores, strict=True):
            builder.store(column, start + slots, emitter.value(store.value).spread(lanes))
        mask |= _mask(emitter.value(stores[0].guard).spread(lanes)) << slots
        slots += lanes
    with builder.when((mask & mask + 1).differs(0)):
        kept = builder.cell(start)
        with _each_bit(mask) as slot:
            position = kept.get()
            for column in columns:
                builder.store(column, position, builder.load(column, start + slot))
            kept.set(position + 1)
    count.set(start + builder.apply("count_bits", mask))


def _mask(conditions: Register) -> Register:
    return conditions.builder.pure("mask", dtypes.int64, 1, conditions)


def _sort(builder: Builder, listing: Listing, sorting: Sorting, entries: Register) -> None:
    """A counting sort. It is stable, so sums keep the order of their rows."""
    keys, *unsorted = sorting.unsorted
    cursors, zero = sorting.cursors, builder.constant(0, dtypes.int32)
    with builder.loop(0, ceiling_divide(sorting.possible, _WORD)) as word:
        for n in range(0, _WORD, _LANES):
            builder.store(cursors, word * _WORD + n, zero.spread(_LANES))
    with builder.loop(0, entries) as entry:
        key = builder.load(keys, entry)
        builder.store(cursors, key, builder.load(cursors, key) + 1)
    groups, placed = builder.cell(zero), builder.cell(zero)
    with _each_counted(builder, cursors, sorting.possible) as key:
        group, start, length = groups.get(), placed.get(), builder.load(cursors, key)
        builder.store(sorting.keys, group, key.to(dtypes.int32))
        builder.store(listing.starts, group, start)
        builder.store(listing.lengths, group, length)
        builder.store(cursors, key, start)
        groups.set(group + 1)
        placed.set(start + length)
    builder.store(sorting.key_count, 0, groups.get())
    with builder.loop(0, entries) as entry:
        key = builder.load(keys, entry)
        position = builder.load(cursors, key)
        builder.store(cursors, key, position + 1)
        for source, store in zip(unsorted, listing.stage.stores[1:], strict=True):
            builder.store(store.buffer, position, builder.load(source, entry))


@contextmanager
def _each_counted(builder: Builder, counts: Buffer, size: int) -> Iterator[Register]:
    """A loop over the places of `counts` that are not zero. A large table has few."""
    with builder.loop(0, ceiling_divide(size, _WORD)) as word:
        mask = builder.constant(0)
        for n in range(0, _WORD, _LANES):
            mask |= _mask(builder.load(counts, word * _WORD + n, _LANES).differs(0)) << n
        with _each_bit(mask) as place:
            yield word * _WORD + place


@contextmanager
def _each_bit(mask: Register) -> Iterator[Register]:
    """A loop over the places of the bits that are set, from the lowest."""
    builder = mask.builder
    left = builder.cell(mask)
    with builder.loop(0, builder.apply("count_bits", mask)):
        bits = left.get()
        left.set(bits & bits - 1)
        yield builder.apply("count_bits", ~bits & bits - 1)
