"""Diagonals and products of vectors, which need no LAPACK."""

from __future__ import annotations

from tensorweld._core.dtypes import int64
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import maximum, minimum
from tensorweld._runtime.devices import default_dtype
from tensorweld._tensor import statistics
from tensorweld._tensor.creation import arange
from tensorweld._tensor.manipulation import moveaxis, stack
from tensorweld._tensor.operands import (
    DTypeLike,
    Operand,
    as_axis,
    as_dim,
    node_of,
)
from tensorweld._tensor.tensor import Tensor
from tensorweld.linalg._lapack import check_matrices


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """The diagonal of each matrix, or the one that lies `offset` places above it."""
    return _diagonal("diagonal", x, offset)


def trace(x: Operand, /, *, offset: int = 0, dtype: DTypeLike = None) -> Tensor:
    """The sum of each matrix's `diagonal`, in the dtype that `sum` would give."""
    return statistics.sum(_diagonal("trace", x, offset), axis=-1, dtype=dtype)


def _diagonal(name: str, x: Operand, offset: int) -> Tensor:
    tensor, shift = Tensor(node_of(x)), int(as_dim(offset))
    check_matrices(name, tensor)
    *others, rows, columns = tensor.shape
    down, right = max(-shift, 0), max(shift, 0)
    count = maximum(minimum(rows - down, columns - right), 0)
    flat, start = tensor.reshape(*others, rows * columns), down * columns + right
    if isinstance(count, int) and isinstance(columns, int):
        return flat[..., start : start + max((count - 1) * (columns + 1) + 1, 0) : columns + 1]
    return flat[
        ..., arange(count, dtype=default_dtype(int64, tensor.device)) * (columns + 1) + start
    ]


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix of each element of one vector times each of another."""
    first, second = Tensor(node_of(x1)), Tensor(node_of(x2))
    if first.ndim != 1 or second.ndim != 1:
        raise ShapeError(f"outer takes two vectors, not {first._node.type} and {second._node.type}")
    return first[:, None] * second


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The cross product of the vectors of three elements along `axis`; the other axes broadcast."""
    operands = Tensor(node_of(x1)), Tensor(node_of(x2))
    a, b = (moveaxis(x, as_axis("cross", axis, x.ndim), -1) for x in operands)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ShapeError(f"cross: the vectors have lengths {a.shape[-1]} and {b.shape[-1]}, not 3")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axis=axis)
