"""Matrix products and their relatives. Each is one contraction, whatever its layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld import _ops as ops
from tensorweld._core.dtypes import DType, as_dtype, is_float
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._tensor import operators
from tensorweld._tensor.operands import Operand, as_axes, as_axis, node_of, promoted
from tensorweld._tensor.tensor import Tensor


def matmul(x1: Operand, x2: Operand, /, *, dtype: Any = None) -> Tensor:
    """`x1 @ x2`: the matrix product over the last two axes; the others broadcast.

    With a `dtype`, both are converted to it first, as in NumPy. That makes no wide copy: int8 into
    int32, and bfloat16 into float32, use the processor's dot instructions.
    """
    if dtype is not None:
        x1, x2 = (_widened(Tensor(node_of(x)), as_dtype(dtype)) for x in (x1, x2))
    # Through the operator, which a sparse input overrides.
    ours = type(x1).__module__.startswith("tensorweld.") and hasattr(x1, "__matmul__")
    first: Any = x1 if ours else Tensor(node_of(x1))
    result: Tensor = first @ (x2 if isinstance(x2, Tensor) else Tensor(node_of(x2)))
    return result


def _widened(x: Tensor, dtype: DType) -> Tensor:
    if is_float(x.dtype) and not is_float(dtype):
        raise DTypeError(f"matmul: dtype={dtype} would cut off the fractions of {x.dtype}")
    return x.astype(dtype)


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The dot product along `axis`; the other axes broadcast."""
    x, y = (
        ops.move_axis(node, as_axis("vecdot", axis, node.rank), node.rank - 1)
        for node in promoted(x1, x2)
    )
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError(f"vecdot: the vectors have lengths {x.shape[-1]} and {y.shape[-1]}")
    return Tensor(operators.stacked_product("vecdot", x, [-1], y, [-1]))


def tensordot(
    x1: Operand, x2: Operand, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Sum products over the last `axes` of `x1` and the first of `x2`, or over two lists."""
    x, y = promoted(x1, x2)
    if not isinstance(axes, tuple | list):
        if not 0 <= axes <= min(x.rank, y.rank):
            raise ShapeError(f"tensordot: {x.type} and {y.type} cannot share {axes} axes")
        axes = (range(x.rank - axes, x.rank), range(axes))
    mine, theirs = as_axes("tensordot", axes[0], x.rank), as_axes("tensordot", axes[1], y.rank)
    if [x.shape[axis] for axis in mine] != [y.shape[axis] for axis in theirs]:
        raise ShapeError(f"tensordot: axes {mine} of {x.type} do not match {theirs} of {y.type}")
    left = list(range(x.rank))
    right = [mine[theirs.index(a)] if a in theirs else x.rank + a for a in range(y.rank)]
    out = [label for label in left + right if label not in mine]
    return Tensor(ops.contract(x, left, y, right, out))
