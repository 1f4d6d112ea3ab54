"""Reading and adding rows by index. A negative index counts from the end, as in NumPy."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._core.errors import ShapeError
from tensorweld._graph.node import Node
from tensorweld._tensor.operands import (
    Operand,
    as_axis,
    common_shape,
    node_of,
    promoted,
    with_size,
)
from tensorweld._tensor.subscripts import checked_indices, index_node, inverse, placement
from tensorweld._tensor.tensor import Tensor


def _rows(name: str, table: Node, indices: Operand, axis: int) -> Tensor:
    along = as_axis(name, axis, table.rank)
    ids = checked_indices(name, index_node(indices), table.shape[along])
    rows = ops.Gather()(ops.move_axis(table, along, 0), ids)
    return Tensor(ops.transpose(rows, placement(ids.rank, along, rows.rank)))


def take(x: Operand, indices: Operand, /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or with None, of the flattened `x`."""
    node = node_of(x)
    node = ops.reshape(node, (node.type.size,)) if axis is None else node
    return _rows("take", node, indices, axis or 0)


def gather(table: Operand, ids: Operand, axis: int = 0) -> Tensor:
    """The rows of `table` that `ids` names: the axes of `ids` take the place of `axis`."""
    return _rows("gather", node_of(table), ids, axis)


def scatter_add(table: Operand, ids: Operand, rows: Operand, axis: int = 0) -> Tensor:
    """`table` with `rows` added where `gather` would read them. Repeated ids add up."""
    return _scattered(ops.ScatterAdd(), table, ids, rows, axis)


def scatter_max(table: Operand, ids: Operand, rows: Operand, axis: int = 0) -> Tensor:
    """Like `scatter_add`, but the largest value stays. Ties share the gradient equally."""
    return _scattered(ops.ScatterMax(), table, ids, rows, axis)


def scatter_min(table: Operand, ids: Operand, rows: Operand, axis: int = 0) -> Tensor:
    """Like `scatter_add`, but the smallest value stays. Ties share the gradient equally."""
    return _scattered(ops.ScatterMin(), table, ids, rows, axis)


def _scattered(op: ops.Scatter, table: Operand, ids: Operand, rows: Operand, axis: int) -> Tensor:
    base, updates = promoted(table, rows)
    along = as_axis(op.name, axis, base.rank)
    picks = checked_indices(op.name, index_node(ids), base.shape[along])
    updates = ops.broadcast_to(updates, with_size(base.shape, along, *picks.shape))
    updates = ops.transpose(updates, inverse(placement(picks.rank, along, updates.rank)))
    result = op(ops.move_axis(base, along, 0), picks, updates)
    return Tensor(ops.move_axis(result, 0, along))


def take_along_axis(x: Operand, indices: Operand, /, *, axis: int = -1) -> Tensor:
    """For each line of `x` along `axis`, the elements that the same line of `indices` names."""
    node, ids = node_of(x), index_node(indices)
    if node.rank != ids.rank:
        raise ShapeError(f"take_along_axis: {node.type} and indices {ids.type} differ in rank")
    along, last = as_axis("take_along_axis", axis, node.rank), node.rank - 1
    ids = checked_indices("take_along_axis", ids, node.shape[along])
    node, ids = ops.move_axis(node, along, last), ops.move_axis(ids, along, last)
    lines = common_shape(node.shape[:-1], ids.shape[:-1])
    node, ids = (ops.broadcast_to(v, (*lines, v.shape[-1])) for v in (node, ids))
    return Tensor(ops.move_axis(ops.Gather(last)(node, ids), last, along))
