"""Running totals as work on all elements at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._graph.node import Node
from tensorweld._rewrite.expand.parts import bits_of, by, doublings, filled, places

Parts: TypeAlias = Sequence[Node]


def unrolled(op: ops.Running, operands: Parts) -> Node:
    """Every element takes in those of its line in turn, as far as its own. The bits are NumPy's."""
    shape, axis = operands[0].shape, op.axis

    def spread(x: Node, position: int) -> Node:
        one = ops.Slice(axis, position, 1)(x)
        return ops.broadcast(ops.reshape(one, shape[:axis] + shape[axis + 1 :]), shape, [axis])

    total = spread(operands[-1], 0)
    for position in range(1, int(shape[axis])):
        more = _step(op, total, [spread(x, position) for x in operands])
        total = ops.where(by(ops.less, places(shape, axis), position), total, more)
    return total


def _step(op: ops.Running, total: Node, operands: Parts) -> Node:
    if isinstance(op, ops.Recurrence):
        return ops.add(ops.multiply(total, operands[0]), operands[1])
    return (ops.add if isinstance(op, ops.RunningSum) else ops.multiply)(total, operands[0])


def by_doubling(op: ops.Running, operands: Parts) -> Node:
    """In each round an element takes in the one twice as far back as before.

    The product of an inner stretch may overflow where no running product does, so such a product
    keeps its exponent apart.
    """
    if isinstance(op, ops.RunningSum) or not dtypes.is_float(operands[0].dtype):
        if not isinstance(op, ops.Recurrence):
            return _doubled(lambda x, y: [_step(op, x[0], y)], operands, op.axis)[0]
        return _doubled(_plain_recurrences, operands, op.axis)[1]
    factors = _split(operands[0])
    if isinstance(op, ops.RunningProduct):
        return _scaled(*_doubled(_products, factors, op.axis))
    return _doubled(_recurrences, [*factors, operands[1]], op.axis)[2]


def _plain_recurrences(earlier: Parts, later: Parts) -> Parts:
    factors, terms = (ops.multiply(x, later[0]) for x in earlier)
    return factors, ops.add(terms, later[1])


def _products(earlier: Parts, later: Parts) -> Parts:
    fraction, exponent = _split(ops.multiply(earlier[0], later[0]))
    return fraction, ops.add(ops.add(earlier[1], later[1]), exponent)


def _recurrences(earlier: Parts, later: Parts) -> Parts:
    carried = _scaled(ops.multiply(earlier[2], later[0]), later[1])
    return *_products(earlier, later), ops.add(carried, later[2])


def _doubled(combine: Callable[[Parts, Parts], Parts], parts: Parts, axis: int) -> Parts:
    size = parts[0].shape[axis]
    if isinstance(size, int):
        for distance in doublings(size):
            ends = (map(ops.Slice(axis, start, size - distance), parts) for start in (0, distance))
            pairs = zip(parts, combine(*map(list, ends)), strict=True)
            parts = [ops.Concat(axis)(ops.Slice(axis, 0, distance)(x), y) for x, y in pairs]
        return parts
    parts = [ops.move_axis(x, axis, 0) for x in parts]
    shape = parts[0].shape
    for distance in (x for x in doublings(size) if x < 2**31):
        sources = by(ops.subtract, places((size,), 0), distance)
        early = ops.broadcast(by(ops.less, sources, 0), shape, range(1, len(shape)))
        joined = combine([ops.Gather(masked=True)(x, sources) for x in parts], parts)
        parts = [ops.where(early, x, y) for x, y in zip(parts, joined, strict=True)]
    return [ops.move_axis(x, 0, axis) for x in parts]


def _split(x: Node) -> Parts:
    """A fraction and an exponent of 2, which is a float so that no sum of them wraps round."""
    limits, bits = dtypes.finfo(x.dtype), bits_of(x)
    field = by(ops.And(), by(ops.ShiftRight(), bits, limits.nmant), 2 * limits.maxexp - 1)
    exponent = ops.cast(by(ops.subtract, field, limits.maxexp - 1), x.dtype)
    exponent = by(ops.Minimum(), exponent, limits.maxexp - 2)
    return ops.multiply(x, _power(ops.negative(exponent))), exponent


def _power(exponent: Node) -> Node:
    limits, dtype = dtypes.finfo(exponent.dtype), exponent.dtype
    field = ops.cast(by(ops.add, exponent, limits.maxexp - 1), bits_of(exponent).dtype)
    return ops.Bitcast(dtype)(by(ops.ShiftLeft(), field, limits.nmant))


def _scaled(x: Node, exponent: Node) -> Node:
    """`x` times a power of 2 that may be too large or too small for one float."""
    most = dtypes.finfo(x.dtype).maxexp - 2
    for _ in range(3):
        part = ops.Maximum()(by(ops.Minimum(), exponent, most), filled(exponent, -most))
        x, exponent = ops.multiply(x, _power(part)), ops.subtract(exponent, part)
    return x
