"""Every sort of a CPU is one of integers, into which the keys and the positions are packed."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._control.drafts import BranchDraft
from tensorweld._core.dtypes import int32, int64, is_float
from tensorweld._core.index import Dim
from tensorweld._graph.node import Node
from tensorweld._rewrite.expand.parts import (
    bits_of,
    by,
    filled,
    from_keys,
    keys_of,
    largest,
    places,
)


def order(x: Node, descending: bool, count: Dim) -> Node:
    keys, last = keys_of(x, descending), x.rank - 1
    if keys.dtype == int32:
        return _order(keys, count)
    # By the low halves, and then, keeping that order among equals, by the high halves.
    first = _order(by(ops.Xor(), ops.cast(keys, int32), ~largest(int32)), x.shape[-1])
    high = ops.cast(by(ops.ShiftRight(), ops.Gather(last)(keys, first), 32), int32)
    return ops.Gather(last)(first, _order(high, count))


def _order(keys: Node, count: Dim) -> Node:
    last = keys.rank - 1
    packed = ops.Or()(
        by(ops.ShiftLeft(), ops.cast(keys, int64), 32), places(keys.shape, last, int64)
    )
    return ops.cast(ops.Slice(last, 0, count)(ops.SortKeys(count)(packed)), int32)


def values(x: Node, descending: bool) -> Node:
    keys = ops.SortKeys(x.shape[-1])(keys_of(x, descending))
    result = from_keys(keys, x.dtype, descending)
    if not is_float(x.dtype):
        return result
    minus_zero = by(ops.equal, bits := bits_of(x), ~largest(bits.dtype))
    odd = ops.reshape(ops.cast(ops.Or()(minus_zero, ops.not_equal(x, x)), int32), (x.type.size,))
    some = ops.Max((0,))(ops.Concat(0)(odd, ops.full((1,), 0, int32)))
    draft = BranchDraft({}, [], some)
    plain = draft.constant(result)
    draft.branches = [[plain], [_with_own_bits(plain, draft.constant(x), descending)]]
    return draft.close()[0]


def _with_own_bits(result: Node, x: Node, descending: bool) -> Node:
    """Put the zeros and the NaNs of `x` where `result` has some, in the order that they came in."""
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
