"""Running totals, and the positions of true elements, as compositions of primitives."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import TraceError
from tensorweld._core.index import Dim, Index, bounds
from tensorweld._graph.node import Node, Op
from tensorweld._tensor import operators
from tensorweld._tensor.evaluation import value_of
from tensorweld._tensor.operands import counter

_LONGEST = 2**40  # no axis that fits into memory is longer


def doublings(size: Dim) -> list[int]:
    """The powers of two that are, or at run time may be, below `size`."""
    return [1 << n for n in range(max(min(bounds(size)[1], _LONGEST) - 1, 0).bit_length())]


def scan(combine: Op, x: Node, axis: int) -> Node:
    """Each element combined with all before it.

    In each round an element takes in the one twice as far back as before, so a sum has the
    error of a pairwise one, and a product needs no division to be differentiated.
    """
    size = x.shape[axis]
    if isinstance(size, Index):
        return ops.move_axis(_scan_any_length(combine, ops.move_axis(x, axis, 0)), 0, axis)
    for distance in doublings(size):
        earlier, later = (ops.Slice(axis, start, size - distance)(x) for start in (0, distance))
        x = ops.Concat(axis)(ops.Slice(axis, 0, distance)(x), combine(earlier, later))
    return x


def _scan_any_length(combine: Op, x: Node) -> Node:
    """The same rounds along axis 0. Those that reach past the front change nothing."""
    for distance in doublings(x.shape[0]):
        sources = operators.subtract(counter(x.shape[:1], 0), distance)
        inside = ops.broadcast(operators.less_equal(0, sources), x.shape, range(1, x.rank))
        x = ops.where(inside, combine(ops.Gather(masked=True)(x, sources), x), x)
    return x


def depends_on_data(name: str, cause: TraceError) -> TraceError:
    return TraceError(
        f"the shape of the result of {name} depends on the data, and under jit, vmap or a "
        "GraphBuilder shapes are fixed before there is any data. Keep the shape and use "
        f"where(mask, x, 0), or do this step outside. ({cause})"
    )


def count_true(name: str, mask: Node) -> int:
    """How many elements are true. That is a result's length, so it is computed at once."""
    try:
        return int(value_of(ops.Sum(tuple(range(mask.rank)))(ops.cast(mask, dtypes.int64))))
    except TraceError as error:
        raise depends_on_data(name, error) from None


def true_positions(name: str, mask: Node) -> Node:
    """The row-major offsets of the true elements."""
    count = count_true(name, mask)
    flat = ops.reshape(mask, (mask.type.size,))
    ranks = scan(ops.add, ops.cast(flat, dtypes.int64), 0)
    slots = operators.where(flat, operators.subtract(ranks, 1), -1)
    empty = ops.full((count,), 0, dtypes.int64)
    return ops.ScatterSet(masked=True)(empty, slots, counter(flat.shape, 0))
