"""Widen two neighbouring vectors of bfloat16 from one load, with one instruction for each.

The sums then hold the even and the odd columns, and are put back in order when they are done.
Each column still adds the same terms in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorweld._core import dtypes
from tensorweld._core.dtypes import float32, uint32
from tensorweld._loops.cpu.lanes import Lane, lane_in
from tensorweld._loops.cpu.values import Words
from tensorweld._loops.ir import Register
from tensorweld._stages.expression import Apply, Load, Rewriter, Value, apply, number, walk
from tensorweld._stages.stage import stride


def in_pairs(
    terms: Sequence[Value], add_up: Callable[[list[Value]], list[Register]]
) -> list[Register]:
    """What `add_up` would give for `terms`, whose lanes run along a loop."""
    changed, partners = {term: term for term in terms}, {}
    for term in terms:
        along = lane_in(term.variables)
        if along and changed[term] is term and (loads := _widened_loads(term, along)):
            later = Rewriter({along: along.index + along.extent}).value(term)
            if changed.get(later) is later:
                partners[term] = later
                changed[term], changed[later] = (_half(term, loads, odd) for odd in (False, True))
    totals = dict(zip(terms, add_up([*changed.values()]), strict=True))
    for first, second in partners.items():
        even, odd = totals[first], totals[second]
        order = [n + side for n in range(even.lanes) for side in (0, even.lanes)]
        totals[first] = even.shuffled(order[: even.lanes], odd)
        totals[second] = even.shuffled(order[even.lanes :], odd)
    return [*totals.values()]


def _widened_loads(term: Value, along: Lane) -> dict[Value, Load]:
    """By their casts, if the lanes of `term` differ in nothing else."""
    found: dict[Value, Load] = {}
    for item in walk([term]):
        if isinstance(item, Apply) and item.name == "cast" and item.dtype == float32:
            (load,) = item.operands
            is_narrow = dtypes.is_bfloat16(load.dtype)
            if isinstance(load, Load) and is_narrow and stride(load.offset, along) == 1:
                found[item] = load
    rest = Rewriter(dict.fromkeys(found, number(1, float32)))
    return found if found and along not in rest.value(term).variables else {}


def _half(term: Value, loads: dict[Value, Load], odd: bool) -> Value:
    def widened(load: Load) -> Value:
        name, operand = ("and", 0xFFFF0000) if odd else ("shift_left", 16)
        bits = apply(name, uint32, Words(load.buffer, load.offset), number(operand, uint32))
        return apply("bitcast", float32, bits)

    return Rewriter({cast: widened(load) for cast, load in loads.items()}).value(term)
