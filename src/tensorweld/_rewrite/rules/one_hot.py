"""Recovering a gather from a product with a one-hot tensor.

These rules change special values: `0 * inf` no longer makes a NaN from a row that was not chosen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.index import Dim
from tensorweld._graph.node import Node
from tensorweld._ops import (
    And,
    Broadcast,
    Cast,
    Constant,
    Contract,
    Data,
    Equal,
    Gather,
    Iota,
    Multiply,
    Reshape,
    Sum,
    ToDevice,
    Transpose,
    Where,
    broadcast,
    broadcast_to,
    cast,
    contract,
    equal,
    full_like,
    less_equal,
    multiply,
    reshape,
    transpose,
    where,
)
from tensorweld._rewrite.patterns import is_filled_with, of
from tensorweld._rewrite.rule import rule, some

_MOST_VIEWS = 12


class _Labelled(NamedTuple):
    """A node with a label for each axis. Axes of size 1 have none: they tell nothing."""

    node: Node
    labels: tuple[int | None, ...]

    @property
    def present(self) -> list[int]:
        return [label for label in self.labels if label is not None]

    def arranged(self, order: Sequence[int], sizes: dict[int, Dim]) -> Node:
        """The node with exactly the axes of `order`, repeated along those that it lacks."""
        have = self.present
        x = reshape(self.node, [sizes[label] for label in have])
        x = transpose(x, [have.index(label) for label in order if label in have])
        absent = [axis for axis, label in enumerate(order) if label not in have]
        return broadcast(x, [sizes[label] for label in order], absent)


def _stripped(node: Node, labels: Sequence[int | None], casts: bool = False) -> _Labelled:
    """Look through the views that only add, drop or reorder axes, and if asked, through
    whatever turns bools into numbers.
    """
    labels = [None if size == 1 else n for n, size in zip(labels, node.shape, strict=True)]
    for _ in range(_MOST_VIEWS):
        match node.op:
            case Broadcast(axes=axes):
                labels = [label for axis, label in enumerate(labels) if axis not in axes]
            case Transpose(order=order):
                labels = [labels[order.index(axis)] for axis in range(node.rank)]
            case Reshape() if _squeezed(node) == _squeezed(node.inputs[0]):
                rest = iter([label for label in labels if label is not None])
                labels = [None if size == 1 else next(rest) for size in node.inputs[0].shape]
            case Cast() if casts:
                pass
            case Where() if casts and all(map(is_filled_with, node.inputs[1:], (1, 0))):
                pass
            case ToDevice() if node.inputs[0].device is None:
                pass
            case _:
                break
        node = node.inputs[0]
    return _Labelled(node, tuple(labels))


def _cast_first(x: _Labelled) -> _Labelled:
    """`x` with its cast moved before the views under it, where promotion tends to put one."""
    if not isinstance(x.node.op, Cast):
        return x
    inner = _stripped(x.node.inputs[0], x.labels)
    return _Labelled(cast(inner.node, x.node.dtype), inner.labels)


def _squeezed(node: Node) -> list[Dim]:
    return [size for size in node.shape if size != 1]


def _counts_exactly(dtype: dtypes.DType, size: int) -> bool:
    if dtypes.is_float(dtype):
        return bool(size <= 2 ** dtypes.finfo(dtype).nmant)
    return size - 1 <= dtypes.extremes(dtype)[1]


def _counter(x: _Labelled) -> int | None:
    """The label along which `x` is 0, 1, 2 and so on, without wrapping or rounding."""
    if len(x.present) != 1 or not isinstance(size := x.node.type.size, int) or size == 0:
        return None
    for _ in range(_MOST_VIEWS):
        if not _counts_exactly(x.node.dtype, size):
            return None
        if isinstance(x.node.op, Iota):
            return x.present[0]
        if isinstance(x.node.op, Constant | Data):
            counts = np.array_equal(x.node.op.array.ravel(), np.arange(size))
            return x.present[0] if counts else None
        if not isinstance(x.node.op, Cast):
            break
        x = _stripped(x.node.inputs[0], x.labels)
    return None


def _row_numbers(ids: Node, size: int) -> Node:
    """`ids` as integers, with -1 for each that equals none of 0 to `size - 1`."""
    inside = And()(less_equal(full_like(ids, 0), ids), less_equal(ids, full_like(ids, size - 1)))
    rows = cast(ids, dtypes.int32 if size < 2**31 else dtypes.int64)
    if dtypes.is_float(ids.dtype):
        inside = And()(inside, equal(cast(rows, ids.dtype), ids))
    return where(inside, rows, full_like(rows, -1))


def _gathered(
    hot: _Labelled, table: _Labelled, sizes: dict[int, Dim], out: Sequence[int]
) -> Node | None:
    """The sum of `hot * table` over the labels that are not in `out`."""
    if not isinstance(hot.node.op, Equal):
        return None
    first, second = (_cast_first(_stripped(x, hot.labels)) for x in hot.node.inputs)
    for counter, ids in (first, second), (second, first):
        axis = _counter(counter)
        if axis is None or axis in out or axis in ids.present:
            continue
        shared = [label for label in ids.present if label in table.present]
        picks = shared + [label for label in ids.present if label not in shared]
        row = [label for label in table.present if label != axis and label not in shared]
        rows = Gather(len(shared), masked=True)(
            table.arranged([*shared, axis, *row], sizes),
            _row_numbers(ids.arranged(picks, sizes), int(sizes[axis])),
        )
        summed = [label for label in sizes if label != axis and label not in out]
        result = _Labelled(rows, (*picks, *row)).arranged([*out, *summed], sizes)
        return Sum(tuple(range(len(out), result.rank)))(result) if summed else result
    return None


def _examples() -> list[Node]:
    def hot(ids: Node) -> Node:
        counter = broadcast_to(Iota(4, ids.dtype)(), (*ids.shape, 4))
        return equal(counter, broadcast(ids, counter.shape, [ids.rank]))

    table, ids = some(4, 3), some(9, dtype=dtypes.int32)
    spread = broadcast(hot(ids), (9, 4, 3), [2])
    tables, scores = broadcast_to(table, (9, 4, 3)), some(9, 4)
    return [
        Sum((1,))(multiply(cast(spread, table.dtype), tables)),
        Sum((1,))(where(spread, tables, full_like(tables, 0))),
        Sum((0, 1))(multiply(scores, cast(hot(ids), table.dtype))),
        contract(cast(hot(ids), table.dtype), [0, 1], table, [1, 2], [0, 2]),
        contract(table, [1, 2], cast(hot(cast(ids, table.dtype)), table.dtype), [0, 1], [2, 0]),
    ]


@rule(of((Sum, Contract)), examples=_examples, changes_rounding=True)
def one_hot_to_gather(node: Node) -> Node | None:
    """An id that matches no row still gives zeros."""
    if isinstance(node.op, Contract):
        sizes, out = node.op.extents(*(x.type for x in node.inputs)), list(node.op.out)
        factors = list(zip(node.inputs, (node.op.left, node.op.right), strict=True))
    else:
        assert isinstance(node.op, Sum)
        terms = node.inputs[0]
        sizes = dict(enumerate(terms.shape))
        out = [axis for axis in sizes if axis not in node.op.axes]
        masks = isinstance(terms.op, Where) and is_filled_with(terms.inputs[2], 0)
        if not (masks or isinstance(terms.op, Multiply)):
            return None
        factors = [(x, tuple(sizes)) for x in terms.inputs[:2]]
    for hot, table in factors, factors[::-1]:
        if table[0].dtype == node.dtype != dtypes.bool_:
            found = _gathered(_stripped(*hot, casts=True), _stripped(*table), sizes, out)
            if found is not None:
                return found
    return None
