"""A table's gradient as the few rows that are not zero, found without visiting the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.index import Dim, total
from tensorweld._graph.node import Node


class Lookup(NamedTuple):
    ids: Node
    rows: Node  # the gradient of what was looked up


class Touched(NamedTuple):
    ids: Node  # [entries]: each distinct row once, and -1 in the other places
    gradient: Node  # [entries, *row]
    owners: Node  # the next value of the scratch table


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


def touched_rows(lookups: Sequence[Lookup], owners: Node) -> Touched:
    """Add up the gradients of equal ids. `owners` has an integer for each row of the table.

    Each entry writes its serial number into its row of `owners` and reads the row back. Entries
    with equal ids then agree on one of their number, which collects their gradients. Only what
    was just written is read, so `owners` is never cleared and carries nothing between steps.
    """
    counts = [lookup.ids.type.size for lookup in lookups]
    entries = total(counts)
    ids = ops.Concat(0)(*(_flat(lookup.ids) for lookup in lookups))
    serials, unused = ops.Iota(entries, owners.dtype)(), ops.full((entries,), -1, owners.dtype)
    owners = ops.ScatterSet(masked=True)(owners, ids, serials)
    used = ops.less_equal(ops.full_like(ids, 0), ids)
    owner = ops.where(used, ops.Gather(masked=True)(owners, ids), unused)
    first = lookups[0]
    gradient = ops.full((entries, *first.rows.shape[first.ids.rank :]), 0, first.rows.dtype)
    start: Dim = 0
    for lookup, count in zip(lookups, counts, strict=True):
        places = ops.reshape(ops.Slice(0, start, count)(owner), lookup.ids.shape)
        gradient = ops.ScatterAdd(masked=True)(gradient, places, lookup.rows)
        start = start + count
    distinct = ops.where(ops.equal(owner, serials), ids, ops.full_like(ids, -1))
    return Touched(distinct, gradient, owners)


def row_uses(lookups: Sequence[Lookup], rows: Dim, dtype: dtypes.DType) -> Node:
    """How often each of a table's `rows` is looked up."""
    uses = ops.full((rows,), 0, dtype)
    for ids, _ in lookups:
        uses = ops.ScatterAdd(masked=True)(uses, ids, ops.full(ids.shape, 1, dtype))
    return uses


def _flat(ids: Node) -> Node:
    return ops.cast(ops.reshape(ids, (ids.type.size,)), dtypes.int64)
