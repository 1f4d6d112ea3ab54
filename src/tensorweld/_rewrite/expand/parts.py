"""What the expansions share."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import Dim, Shape, bounds
from tensorweld._graph.node import Node, Op

_SHORT = 16  # a line of up to so many costs little as elementwise work, which can be fused
_LONGEST = 2**40  # no axis that fits into memory is longer


def is_short(size: Dim) -> bool:
    return isinstance(size, int) and size <= _SHORT


def doublings(size: Dim) -> list[int]:
    """The powers of two that are, or at run time may be, below `size`."""
    return [1 << n for n in range(max(min(bounds(size)[1], _LONGEST) - 1, 0).bit_length())]


def filled(x: Node, value: Dim) -> Node:
    if isinstance(value, int):
        return ops.full_like(x, value)
    return ops.broadcast_to(ops.cast(ops.Size(value)(), x.dtype), x.shape)


def by(op: Op, x: Node, value: Dim) -> Node:
    return op(x, filled(x, value))


def places(shape: Shape, axis: int, dtype: DType = dtypes.int32) -> Node:
    """Each element's position along `axis`."""
    others = [other for other in range(len(shape)) if other != axis]
    return ops.broadcast(ops.Iota(shape[axis], dtype)(), shape, others)


def largest(dtype: DType) -> int:
    return int(dtypes.extremes(dtype)[1])


def bits_of(x: Node) -> Node:
    return ops.Bitcast(dtypes.as_dtype(f"i{x.dtype.itemsize}"))(x)


def keys_of(x: Node, descending: bool = False) -> Node:
    """Signed integers of 32 or 64 bits in the order of `x`: zeros equal, and NaN the largest."""
    if dtypes.is_float(x.dtype):
        bits = bits_of(x)
        top, infinity = largest(bits.dtype), bits_of(ops.full_like(x, float("inf")))
        size = by(ops.And(), bits, top)
        keys = ops.where(by(ops.less, bits, 0), ops.negative(size), size)
        keys = ops.where(ops.less(infinity, size), filled(keys, top), keys)
    elif dtypes.kind(x.dtype) == "u" and x.dtype.itemsize >= 4:
        keys = by(ops.Xor(), bits := bits_of(x), ~largest(bits.dtype))
    else:
        keys = x
    keys = ops.cast(keys, dtypes.int32) if keys.dtype.itemsize < 4 else keys
    return ops.Not()(keys) if descending else keys


def from_keys(keys: Node, dtype: DType, descending: bool) -> Node:
    """The reverse, for integers and bools."""
    keys = ops.Not()(keys) if descending else keys
    if dtypes.kind(dtype) == "u" and dtype.itemsize >= 4:
        return ops.Bitcast(dtype)(by(ops.Xor(), keys, ~largest(keys.dtype)))
    return ops.cast(keys, dtype)
