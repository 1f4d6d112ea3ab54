"""Layers that choose by index: sparse vectors times a table, and output buckets."""

from __future__ import annotations

import operator

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._core.index import Dim, Shape
from tensorweld._graph.node import Node
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.tensor import Tensor


class SparseTensor:
    """Vectors of `size` elements, each given as a list of its non-zero places.

    The last axis of `indices` holds one vector's list. -1 is an unused slot wherever it stands,
    and an index that stands twice counts twice. Any other index outside the vector raises
    `IndexRangeError`, which mentions `name`. The listed elements are 1, unless `values`, of the
    same shape as `indices`, says otherwise. `sparse @ table` sums the listed rows of `table`.
    """

    def __init__(
        self, indices: Tensor, size: int, values: Tensor | None = None, name: str | None = None
    ) -> None:
        ids = asarray(indices)._node
        self._subject = "sparse tensor" if name is None else f"input {name!r}"
        if ids.dtype not in dtypes.SIGNED:
            raise DTypeError(f"{self._subject}: indices must be signed integers, not {ids.type}")
        if ids.rank == 0 or operator.index(size) < 1:
            raise ShapeError(
                f"{self._subject} needs indices with an axis and a size of 1 or more, "
                f"not {ids.type} and {size}"
            )
        self.size = operator.index(size)
        self._ids = ops.CheckIndex(-1, self.size, self._subject)(ids)
        self._values = None if values is None else asarray(values)._node
        if self._values is not None and self._values.shape != ids.shape:
            raise ShapeError(
                f"{self._subject}: the values, {self._values.type}, must have the shape of "
                f"the indices, {ids.type}"
            )

    @property
    def indices(self) -> Tensor:
        """The indices, which have been checked against `size`."""
        return Tensor(self._ids)

    @property
    def values(self) -> Tensor | None:
        """The value at each index, or None if all are 1."""
        return None if self._values is None else Tensor(self._values)

    @property
    def shape(self) -> Shape:
        """The shape that it would have as a dense tensor."""
        return (*self._ids.shape[:-1], self.size)

    def __matmul__(self, table: Tensor) -> Tensor:
        weights, ids = asarray(table)._node, self._ids
        if weights.rank not in (1, 2) or weights.shape[0] != self.size:
            raise ShapeError(
                f"matmul: {self._subject} has size {self.size}, so it needs a matrix or a vector "
                f"with that many rows, not {weights.type}"
            )
        rows = ops.Gather(masked=True)(weights, ids)
        if self._values is not None:
            columns = range(ids.rank, rows.rank)
            values = Tensor(ops.broadcast(self._values, rows.shape, columns))
            used = ops.broadcast(ops.less_equal(ops.full_like(ids, 0), ids), rows.shape, columns)
            scaled = (Tensor(rows) * values)._node
            # An unused slot's value may be anything, NaN included.
            rows = ops.where(used, scaled, ops.full_like(scaled, 0))
        return Tensor(ops.Sum((ids.rank - 1,))(rows))

    def __repr__(self) -> str:
        return f"<{self._subject}: size {self.size}, indices {self._ids.type}>"


def select(x: Tensor, bucket: Tensor, buckets: int) -> Tensor:
    """One of the `buckets` equal parts of the last axis of `x`, chosen for each sample.

    `bucket` holds integers, in the shape of the leading axes of `x`; a last axis of size 1 is
    allowed too. Of a layer's output, only the chosen part is computed.
    """
    node, ids = asarray(x)._node, asarray(bucket)._node
    subject = f"input {ids.op.title!r}" if isinstance(ids.op, ops.Parameter) else "select"
    width, buckets = node.shape[-1] if node.rank else None, operator.index(buckets)
    if not isinstance(width, int) or buckets < 1 or width % buckets:
        raise ShapeError(f"select: the last axis of {node.type} is not {buckets} equal parts")
    if not dtypes.is_integer(ids.dtype):
        raise DTypeError(f"select: the bucket must be an integer, not {ids.type}")
    lead = node.shape[:-1]
    if ids.rank > 1 and ids.shape[-1] == 1:
        ids = ops.reshape(ids, ids.shape[:-1])
    elif not lead and ids.shape == (1,):
        ids = ops.reshape(ids, ())
    if ids.shape != lead[: ids.rank]:
        raise ShapeError(f"select: {node.type} needs a bucket of shape {lead}, not {ids.type}")
    parts = ops.reshape(node, (*lead, buckets, width // buckets))
    return Tensor(pick(parts, ops.broadcast(ids, lead, range(ids.rank, len(lead))), subject))


def pick(x: Node, ids: Node, subject: str) -> Node:
    """`x[*i, ids[*i]]` for every place `i` in `ids`."""
    size: Dim = x.shape[ids.rank]
    return ops.Gather(shared=ids.rank)(x, ops.CheckIndex(0, size, subject)(ids))
