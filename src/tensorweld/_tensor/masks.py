"""The positions of true elements, whose number depends on the data."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import TraceError
from tensorweld._graph.node import Node
from tensorweld._tensor import operators
from tensorweld._tensor.evaluation import value_of
from tensorweld._tensor.operands import counter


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
    ranks = ops.RunningSum(0)(ops.cast(flat, dtypes.int64))
    slots = operators.where(flat, operators.subtract(ranks, 1), -1)
    empty = ops.full((count,), 0, dtypes.int64)
    return ops.ScatterSet(masked=True)(empty, slots, counter(flat.shape, 0))
