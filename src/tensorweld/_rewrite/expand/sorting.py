"""Every sort of a CPU is one of plain numbers, into which keys and positions are packed."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._control.drafts import BranchDraft
from tensorweld._core.dtypes import float64, int32, int64, is_float
from tensorweld._core.index import Dim, bounds
from tensorweld._graph.node import Node
from tensorweld._ops.elementwise import widened
from tensorweld._rewrite.expand.parts import (
    bits_of,
    by,
    filled,
    from_keys,
    keys_of,
    largest,
    places,
)

_PLACE_BITS = 29  # what a float64 has left beside 32 bits of key, if it is to be an ordinary number
_FEW = 8  # under one such part of a line, the elements that are wanted are picked out first


def order(x: Node, descending: bool, count: Dim) -> Node:
    keys, length, last = keys_of(x, descending), x.shape[-1], x.rank - 1
    if keys.dtype == int32:
        return _order(keys, count)
    if not isinstance(count, int) or bounds(length)[1] < _FEW * count:
        return _wide_order(keys, count)
    picked = _picked(keys, count)
    return ops.Gather(last)(picked, _wide_order(ops.Gather(last)(keys, picked), count))


def _picked(keys: Node, count: int) -> Node:
    """The positions of the `count` least keys. Those of equal keys are in order."""
    last, lead = keys.rank - 1, keys.shape[:-1]
    least = ops.Slice(last, 0, count)(ops.SortKeys(count)(keys))
    limit = ops.reshape(ops.Slice(last, count - 1, 1)(least), lead)
    limits = ops.broadcast(limit, keys.shape, [last])
    # Below the limit, at it, or above it.
    classes = ops.add(*(ops.cast(test(limits, keys), int32) for test in (ops.less, ops.less_equal)))
    return _order(classes, count)


def _wide_order(keys: Node, count: Dim) -> Node:
    """By the low halves, and then, keeping that order among equals, by the high halves."""
    read = ops.Gather(keys.rank - 1)
    first = _order(by(ops.Xor(), ops.cast(keys, int32), ~largest(int32)), keys.shape[-1])
    high = ops.cast(by(ops.ShiftRight(), read(keys, first), 32), int32)
    return read(first, _order(high, count))


def _order(keys: Node, count: Dim) -> Node:
    """Processors have a minimum and a maximum of float64, which many lack for int64."""
    last, as_floats = keys.rank - 1, bounds(keys.shape[-1])[1] <= 2**_PLACE_BITS
    bits = _PLACE_BITS if as_floats else 31
    packed = by(ops.ShiftLeft(), ops.cast(keys, int64), bits)
    packed = ops.Or()(packed, places(keys.shape, last, int64))
    if as_floats:
        packed = ops.Bitcast(float64)(by(ops.add, packed, 1 << 62))
    first = bits_of(ops.Slice(last, 0, count)(ops.SortKeys(count)(packed)))
    return ops.cast(by(ops.And(), first, 2**bits - 1), int32)


def values(x: Node, descending: bool) -> Node:
    sort = ops.SortKeys(x.shape[-1])
    if not is_float(x.dtype):
        return from_keys(sort(keys_of(x, descending)), x.dtype, descending)
    is_nan = ops.not_equal(wide := widened(x), wide)
    keys = ops.where(is_nan, ops.full_like(wide, float("inf")), wide)
    result = ops.cast(ops.negative(sort(ops.negative(keys))) if descending else sort(keys), x.dtype)
    minus_zero = by(ops.equal, bits := bits_of(x), ~largest(bits.dtype))
    odd = ops.reshape(ops.cast(ops.Or()(minus_zero, is_nan), int32), (x.type.size,))
    odd = odd if bounds(x.type.size)[0] else ops.Concat(0)(odd, ops.full((1,), 0, int32))
    draft = BranchDraft({}, [], ops.Max((0,))(odd))
    plain = draft.constant(result)
    draft.branches = [[plain], [_with_own_bits(plain, draft.constant(x), descending)]]
    return draft.close()[0]


def _with_own_bits(result: Node, x: Node, descending: bool) -> Node:
    """Put the zeros and the NaNs of `x` where they belong in `result`, each kind in its order."""
    keys, last = keys_of(x, descending), x.rank - 1
    ids = filled(places(x.shape, last), -1)
    for value in (0.0, float("nan")):
        key = keys_of(ops.full_like(x, value), descending)
        before = ops.broadcast(
            ops.Sum((last,))(ops.cast(ops.less(keys, key), int32)), x.shape, [last]
        )
        is_one = ops.equal(keys, key)
        count = ops.RunningSum(last)(ops.cast(is_one, int32))
        ids = ops.where(is_one, by(ops.subtract, ops.add(before, count), 1), ids)
    return ops.ScatterSet(last, masked=True)(result, ids, x)
