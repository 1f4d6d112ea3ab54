"""A table's gradient as the few rows that are not zero, found without visiting the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.index import Dim, bounds, minimum, never_negative, total
from tensorweld._graph.node import Node


class Lookup(NamedTuple):
    ids: Node
    rows: Node  # the gradient of what was looked up


class Touched(NamedTuple):
    gradient: Node  # [places, *row]
    ids: Node  # [places]: each distinct row once, and -1 in the other places


def lookups_in(gradient: Node) -> list[Lookup]:
    """The scatters that add up to `gradient`, or none if anything else is part of it."""
    found, terms = [], [gradient]
    while terms:
        term = terms.pop()
        if isinstance(term.op, ops.Add):
            terms.extend(term.inputs)
        elif isinstance(term.op, ops.ScatterAdd) and not term.op.shared:
            terms.append(term.inputs[0])
            found.append(Lookup(*term.inputs[1:]))
        elif ops.uniform_value(term) != 0:
            return []
    return found


def touched_rows(lookups: Sequence[Lookup], rows: Dim) -> Touched:
    """Add up the gradients of equal ids, in a place for each entry or each row: the fewer."""
    counts = [lookup.ids.type.size for lookup in lookups]
    room = minimum(total(counts), rows)
    narrow = all(x.ids.dtype == dtypes.int32 for x in lookups) and bounds(rows)[1] < 2**31
    flat = [_flat(x.ids, dtypes.int32 if narrow else dtypes.int64) for x in lookups]
    places, first = _places(flat, rows), lookups[0]
    distinct = unused = ops.full((room,), -1, flat[0].dtype)
    for ids, place in zip(flat, places, strict=True):
        distinct = ops.ScatterSet(masked=True)(distinct, place, ids)
    # Most places stay unused where ids repeat, and clearing those would take longer than the rest.
    used = ops.less_equal(ops.full_like(distinct, 0), distinct)
    zeros = ops.full((room, *first.rows.shape[first.ids.rank :]), 0, first.rows.dtype)
    cleared = ops.where(used, ops.Iota(room, distinct.dtype)(), unused)
    gradient = ops.ScatterSet(masked=True, distinct=True, alone=True)(zeros, cleared, zeros)
    for lookup, place in zip(lookups, places, strict=True):
        shaped = ops.reshape(place, lookup.ids.shape)
        gradient = ops.ScatterAdd(masked=True)(gradient, shaped, lookup.rows)
    mask = ops.broadcast(used, zeros.shape, range(1, zeros.rank))
    return Touched(ops.where(mask, gradient, zeros), distinct)


def _places(lists: Sequence[Node], rows: Dim) -> Sequence[Node]:
    """Where each entry's gradient goes: to the last entry with its id, or else to its own row.

    Each entry writes its serial number into its row of a table and reads the row back. Only what
    was just written is read, so that table is never cleared.
    """
    counts = [ids.shape[0] for ids in lists]
    entries = total(counts)
    if never_negative(entries - rows):
        return lists
    ids = ops.Concat(0)(*lists)
    put, get = ops.ScatterSet(masked=True, alone=True), ops.Gather(masked=True)
    owners = put(ops.full((rows,), 0, ids.dtype), ids, ops.Iota(entries, ids.dtype)())
    by_entry = ops.less_equal(ops.full_like(ids, 0), ids)
    if not never_negative(rows - entries):
        few = ops.less_equal(ops.Size(entries)(), ops.Size(rows)())
        by_entry = ops.And()(by_entry, ops.broadcast_to(few, ids.shape))
    places = ops.where(by_entry, get(owners, ids), ids)
    return [ops.Slice(0, total(counts[:n]), count)(places) for n, count in enumerate(counts)]


def row_uses(lookups: Sequence[Lookup], rows: Dim, dtype: dtypes.DType) -> Node:
    """How often each of a table's `rows` is looked up."""
    uses = ops.full((rows,), 0, dtype)
    for ids, _ in lookups:
        uses = ops.ScatterAdd(masked=True)(uses, ids, ops.full(ids.shape, 1, dtype))
    return uses


def _flat(ids: Node, dtype: dtypes.DType) -> Node:
    return ops.cast(ops.reshape(ids, (ids.type.size,)), dtype)
