"""Rewrite stages so that their iterations can run in any order, within a GPU's limits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.errors import DeviceError
from tensorweld._core.index import Dim, Symbol, Var, bounds, ravel, variables
from tensorweld._schedule.apply.reshape import accumulated, room_for
from tensorweld._schedule.launches import bindings, buffers_of, count
from tensorweld._schedule.target import MOST_TRIPS, GpuTarget
from tensorweld._stages.expression import (
    Apply,
    Buffer,
    Item,
    Load,
    Position,
    Reduce,
    Rewriter,
    Value,
    apply,
    atoms,
    lookups,
    number,
    walk,
)
from tensorweld._stages.stage import Stage, Store


def direct_axes(store: Store, axes: Iterable[Var]) -> list[Var]:
    """The axes that move the store's address, other than through a looked-up index."""
    found = set(atoms(store.offset))
    return [axis for axis in axes if axis in found]


def is_ragged(axes: Iterable[Var]) -> bool:
    """Whether an extent depends on more than the sizes of the call."""
    return not all(isinstance(x, Symbol) for axis in axes for x in atoms(axis.extent))


def separated(stage: Stage) -> Iterator[Stage]:
    """Give each store whose iterations may meet a stage of its own."""
    plain = []
    for store in stage.stores:
        contested = len(direct_axes(store, stage.axes)) < len(stage.axes)
        if store.combine:
            yield replace(stage, stores=(store,))
        elif contested and not store.distinct:
            yield from _last_wins(stage, store)
        else:
            plain.append(store)
    if plain:  # they come last, since they may overwrite what the others read
        yield replace(stage, stores=tuple(plain))


def _last_wins(stage: Stage, store: Store) -> Iterator[Stage]:
    """Of the iterations that overwrite one row, elect the last, as running in order would."""
    direct, picks = direct_axes(store, stage.axes), list(dict.fromkeys(lookups(store.offset)))
    deciding = store.guard.variables.union(*(pick.variables for pick in picks))
    keys = [axis for axis in direct if axis in deciding]
    rivals = [axis for axis in stage.axes if axis not in direct]
    shape = (*(axis.extent for axis in keys), *(pick.size for pick in picks))
    winners = Buffer("winners", dtypes.int32, shape, "workspace")
    row = ravel([*(axis.index for axis in keys), *(pick.index for pick in picks)], shape)
    serial = apply("cast", dtypes.int32, Position(_offset(rivals)))
    axes, nobody = (*keys, *rivals), number(0, dtypes.int32)
    yield Stage("clear", axes, (Store(winners, row, nobody, None, store.guard),))
    yield Stage("elect", axes, (Store(winners, row, serial, "maximum", store.guard),))
    won = apply("equal", dtypes.bool_, Load(winners, row), serial)
    yield replace(stage, stores=(replace(store, guard=apply("and", won.dtype, store.guard, won)),))


def _offset(axes: Sequence[Var]) -> Dim:
    return ravel([axis.index for axis in axes], tuple(axis.extent for axis in axes))


def trips(value: Value) -> int:
    """A bound on the loop iterations that one evaluation of `value` takes."""
    found = 1
    for item in walk([value]):
        if isinstance(item, Apply) and dtypes.is_float(item.dtype):
            if item.name in ("remainder", "floor_divide"):  # a step for each power of two
                found += 2 * np.finfo(max(item.dtype, dtypes.float32)).maxexp
        elif isinstance(item, Apply) and item.name == "power":
            found += 8 * item.dtype.itemsize
    return found


def without_long_sums(stage: Stage) -> Iterator[Stage]:
    """Move reductions that are, or may be, long into stages that many workgroups share."""
    lengths = {x: bounds(count(x.axes))[1] * trips(x.body) for x in stage.reductions}
    while sum(lengths.values()) > MOST_TRIPS:
        total = max(lengths, key=lengths.__getitem__)
        del lengths[total]
        fill, adding, stage = accumulated(stage, total)
        yield from (fill, adding)
    yield stage


def within_bindings(stage: Stage, target: GpuTarget) -> Iterator[Stage]:
    """Store parts of an expression that reads more buffers than a kernel can be given."""
    most = target.most_buffers
    while bindings(buffers_of(stage), target) > most:
        reads: dict[Item, frozenset[Buffer]] = {}
        for item in stage.items:
            own = [item.buffer] if isinstance(item, Load) else []
            reads[item] = frozenset(own).union(*(reads[child] for child in item.children))
        room_needs = max(target.bindings(buffer.bytes) for buffer in stage.buffers)
        parts = [x for x in reads if isinstance(x, Apply | Reduce) and len(reads[x]) > 1]
        parts = [x for x in parts if bindings(reads[x], target) + room_needs <= most]
        if not parts and len(stage.stores) > 1:
            yield from _store_by_store(stage, target)
            return
        if not parts:
            raise DeviceError(f"{target.name} gives a kernel only {most} buffers, which is too few")
        part = max(parts, key=lambda x: len(reads[x]))
        around = [*stage.axes, *(axis for total in stage.reductions for axis in total.axes)]
        axes = tuple(axis for axis in dict.fromkeys(around) if axis in part.variables)
        room = room_for("part", part, axes)
        yield Stage(stage.name, axes, (Store(room.buffer, room.offset, part),))
        stage = stage.rewritten(Rewriter({part: room}))
    yield stage


def _store_by_store(stage: Stage, target: GpuTarget) -> Iterator[Stage]:
    """All values are put aside first, because a store may overwrite what another reads."""
    rooms = [room_for("part", store.value, stage.axes) for store in stage.stores]
    for store, room in zip(stage.stores, rooms, strict=True):
        aside = Stage(stage.name, stage.axes, (Store(room.buffer, room.offset, store.value),))
        yield from within_bindings(aside, target)
    for store, room in zip(stage.stores, rooms, strict=True):
        yield replace(stage, name="copy", stores=(replace(store, value=room),))


def unused_axes(store: Store, axes: Iterable[Var]) -> list[Var]:
    """The axes along which a store goes on combining into the same element."""
    return [axis for axis in axes if axis not in variables(store.offset)]
