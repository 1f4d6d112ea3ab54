"""Generate the code that lists a tile's ids, by row or by id."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld._core import dtypes
from tensorweld._core.index import Dim, Var, bounds, ravel, variables
from tensorweld._loops.blocks import each_block, runs
from tensorweld._loops.ir import Builder, Cell, Function, Register
from tensorweld._loops.values import Emitter, lanes_of
from tensorweld._schedule.steps import Listing, Sorting
from tensorweld._stages.expression import Buffer, Rewriter
from tensorweld._stages.stage import Store

_LANES = 8


def generate_listing(listing: Listing) -> Function:
    emitter = Emitter(Builder())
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
        for (position,) in each_block(emitter, runs(slot.name, slot.extent, _LANES, 1)):
            rewriter = Rewriter(places | {slot: position})
            stores = [store.rewritten(rewriter) for store in stage.stores]
            _append(emitter, stores, columns, count, lanes_of(variables(position)))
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
    emitter: Emitter, stores: Sequence[Store], columns: Sequence[Buffer], count: Cell, lanes: int
) -> None:
    """Add a vector of entries. Unused slots usually come last, and then nothing need move."""
    builder = emitter.builder
    used = emitter.value(stores[0].guard).spread(lanes)
    values = [emitter.value(store.value).spread(lanes) for store in stores]
    start, mask = count.get(), builder.pure("mask", dtypes.int64, 1, used)
    for column, value in zip(columns, values, strict=True):
        builder.store(column, start, value)
    with builder.when((mask & mask + 1).differs(0)):
        position = start
        for n in range(lanes):
            for column, value in zip(columns, values, strict=True):
                builder.store(column, position, value.lane(n))
            position = position + (mask >> n & 1)
    count.set(start + builder.apply("count_bits", mask))


def _sort(builder: Builder, listing: Listing, sorting: Sorting, entries: Register) -> None:
    """A counting sort. It is stable, so sums keep the order of their rows."""
    keys, *unsorted = sorting.unsorted
    zero, cursors = builder.constant(0, dtypes.int32), sorting.cursors
    with builder.loop(0, sorting.possible) as key:
        builder.store(cursors, key, zero)
    with builder.loop(0, entries) as entry:
        key = builder.load(keys, entry)
        builder.store(cursors, key, builder.load(cursors, key) + 1)
    groups, placed = builder.cell(zero), builder.cell(zero)
    with builder.loop(0, sorting.possible) as key:
        # A key without entries is written too, and then overwritten: that needs no branch.
        group, start, length = groups.get(), placed.get(), builder.load(cursors, key)
        builder.store(sorting.keys, group, key.to(dtypes.int32))
        builder.store(listing.starts, group, start)
        builder.store(listing.lengths, group, length)
        builder.store(cursors, key, start)
        groups.set(group + length.differs(0).to(dtypes.int32))
        placed.set(start + length)
    builder.store(sorting.key_count, 0, groups.get())
    with builder.loop(0, entries) as entry:
        key = builder.load(keys, entry)
        position = builder.load(cursors, key)
        builder.store(cursors, key, position + 1)
        for source, store in zip(unsorted, listing.stage.stores[1:], strict=True):
            builder.store(store.buffer, position, builder.load(source, entry))
