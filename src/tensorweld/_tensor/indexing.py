"""Reading and adding rows by index. A negative index counts from the end, as in NumPy."""

from __future__ import annotations

from typing import Any

from tensorweld import _ops as ops
from tensorweld._core.errors import IndexRangeError, ShapeError
from tensorweld._core.index import Dim, Shape, bounds
from tensorweld._graph.node import Node
from tensorweld._tensor.moving import MovingSlice
from tensorweld._tensor.operands import (
    Lazy,
    Operand,
    ShapeLike,
    as_axis,
    as_dim,
    as_shape,
    common_shape,
    node_of,
    promoted,
    with_size,
)
from tensorweld._tensor.subscripts import checked_indices, get, index_node, inverse, placement, put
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


def dynamic_slice(x: Operand, /, start_indices: Any, slice_sizes: ShapeLike) -> Tensor:
    """The block of shape `slice_sizes` that has a start on each axis, which may be traced.

    A negative start counts from the end. A block that does not fit raises `IndexError`.
    """
    node = node_of(x)
    return Tensor(get(node, _block("dynamic_slice", node, start_indices, as_shape(slice_sizes))))


def dynamic_update_slice(x: Operand, /, update: Operand, start_indices: Any) -> Tensor:
    """`x` with `update`, in the dtype of `x`, where `dynamic_slice` would read it."""
    node = node_of(x)
    new = node_of(update, node.dtype)
    return Tensor(put(node, _block("dynamic_update_slice", node, start_indices, new.shape), new))


def _block(name: str, x: Node, starts: Any, sizes: Shape) -> tuple[slice | MovingSlice, ...]:
    starts = list(starts) if isinstance(starts, list | tuple) or node_of(starts).rank else [starts]
    if not len(starts) == len(sizes) == x.rank:
        raise ShapeError(
            f"{name}: {x.type} needs a start and a size for each axis, but there are "
            f"{len(starts)} starts for a block of shape {sizes}"
        )
    return tuple(_side(name, *side) for side in zip(starts, sizes, x.shape, strict=True))


def _side(name: str, start: Any, length: Dim, size: Dim) -> slice | MovingSlice:
    if not isinstance(start, Lazy) and isinstance(start := as_dim(start), int):
        first = start + size if start < 0 else start
        if bounds(first)[1] < 0 or bounds(size - first - length)[1] < 0:
            raise IndexRangeError(
                f"{name}: {length} elements from {start} on do not fit into an axis of size {size}"
            )
        if isinstance(first, int):
            return slice(first, first + length)
    return MovingSlice(node_of(start), length, reaches_end=True) if length != 0 else slice(0, 0)
