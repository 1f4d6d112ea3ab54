"""Norms and ranks."""

from __future__ import annotations

import math
import numbers

from tensorweld._core import dtypes
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._core.index import bounds, maximum
from tensorweld._flags import check_flags
from tensorweld._runtime.devices import default_dtype
from tensorweld._tensor.elementwise import sqrt, stop_gradient, where
from tensorweld._tensor.inspection import finfo
from tensorweld._tensor.manipulation import broadcast_to, moveaxis, pad
from tensorweld._tensor.operands import Axes, Operand, as_axes, common_shape, floating, node_of
from tensorweld._tensor.tensor import Tensor
from tensorweld.linalg._factorisations import svdvals
from tensorweld.linalg._lapack import matrices


def _largest(x: Tensor, axes: tuple[int, ...], keepdims: bool = False) -> Tensor:
    """Of numbers that are not negative, so that of none is 0."""
    widths = [(0, int(n in axes and bounds(size)[0] < 1)) for n, size in enumerate(x.shape)]
    x = pad(x, widths) if any(after for _, after in widths) else x
    return x.max(axes, keepdims=keepdims)


def _power(x: Tensor, exponent: float) -> Tensor:
    """Its slope at 0 is taken as 0, which gives the zero vector's norm a gradient of zeros."""
    is_zero = x == 0
    safe = where(is_zero, 1, x)
    return where(is_zero, 0, sqrt(safe) if exponent == 0.5 else safe**exponent)


def vector_norm(
    x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, which is all of them by default.

    An `ord` of `inf` gives the largest magnitude, `-inf` the least, and 0 counts what is not zero.
    """
    check_flags("vector_norm", keepdims=keepdims)
    if not isinstance(ord, numbers.Real) or math.isnan(ord):
        raise InputError(f"vector_norm: ord must be a number, not {ord!r}")
    given, order = Tensor(floating(x)), float(ord)
    axes = as_axes("vector_norm", axis, given.ndim)
    x = given.astype(dtypes.working_dtype(given.dtype))
    if order == math.inf:
        result = _largest(abs(x), axes, keepdims)
    elif order == -math.inf:
        result = abs(x).min(axes, keepdims=keepdims)
    elif order in (0, 1):
        result = (abs(x) if order else (x != 0).astype(x.dtype)).sum(axes, keepdims=keepdims)
    elif order < 0:
        result = (abs(x) ** order).sum(axes, keepdims=keepdims) ** (1 / order)
    else:
        powers = x * x if order == 2 else _power(abs(x), order)
        result = _power(powers.sum(axes, keepdims=keepdims), 1 / order)
    return result.astype(given.dtype)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """A norm of each matrix.

    "fro" is that of all its elements as a vector, and "nuc" the sum of its singular values. The
    orders 2, 1 and `inf` give the largest singular value, sum of a column's magnitudes and sum of
    a row's. Their negatives give the least.
    """
    check_flags("matrix_norm", keepdims=keepdims)
    x, dtype = matrices("matrix_norm", x)
    if ord == "fro":
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = svdvals(x).sum(-1)
    elif isinstance(ord, numbers.Real) and (size := abs(float(ord))) in (1, 2, math.inf):
        each = svdvals(x) if size == 2 else abs(x).sum(-2 if size == 1 else -1)
        result = _largest(each, (each.ndim - 1,)) if size == ord else each.min(-1)
    else:
        raise InputError(f"matrix_norm: ord must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    return (result[..., None, None] if keepdims else result).astype(dtype)


def norm(
    x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """NumPy's: `vector_norm` over one axis and `matrix_norm` over two.

    Without `ord`, it is the root of the sum of squares over any number of axes.
    """
    check_flags("norm", keepdims=keepdims)
    x = Tensor(floating(x))
    axes = as_axes("norm", axis, x.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)  # type: ignore[arg-type]
    if len(axes) != 2:
        raise ShapeError(f"norm: ord={ord!r} needs one axis or two, not {len(axes)}")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
    return moveaxis(result, (-2, -1), axes) if keepdims else result


def tolerance(name: str, x: Tensor, rtol: Operand | None) -> Tensor:
    """For each matrix, the part of its largest singular value up to which another counts as 0."""
    if rtol is None:
        longest = Tensor(node_of(maximum(*x.shape[-2:]), x.dtype))
        return broadcast_to(longest * finfo(x.dtype).eps, x.shape[:-2])
    given = Tensor(node_of(rtol, x.dtype))
    if common_shape(given.shape, x.shape[:-2]) != x.shape[:-2]:
        raise ShapeError(f"{name}: rtol {given._node.type} does not fit the stack {x.shape[:-2]}")
    return broadcast_to(stop_gradient(given), x.shape[:-2])


def rank_of(values: Tensor, rtol: Tensor) -> Tensor:
    """How many of the singular `values` count."""
    counts = values > _largest(values, (values.ndim - 1,), True) * rtol[..., None]
    return counts.sum(-1, dtype=default_dtype(dtypes.int64, values.device))


def matrix_rank(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """How many singular values of each matrix are above `rtol` times the largest.

    By default `rtol` is the dtype's epsilon times the matrix's longer side.
    """
    x, _ = matrices("matrix_rank", x)
    return rank_of(svdvals(stop_gradient(x)), tolerance("matrix_rank", x, rtol))
