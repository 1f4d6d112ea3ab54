"""Class numbers as vectors."""

from __future__ import annotations

from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError
from tensorweld._core.index import Dim
from tensorweld._tensor.manipulation import expand_dims
from tensorweld._tensor.operands import DTypeLike, Operand, as_axis, as_shape, counter
from tensorweld._tensor.subscripts import index_node
from tensorweld._tensor.tensor import Tensor


def one_hot(
    x: Operand, num_classes: Dim, *, dtype: DTypeLike = dtypes.float32, axis: int = -1
) -> Tensor:
    """1 at each class and 0 elsewhere, along a new `axis`. A class out of range gives zeros."""
    classes = index_node(x)
    if dtypes.is_float(classes.dtype):
        raise DTypeError(f"one_hot: the classes must be integers, not {classes.type}")
    along, (count,) = as_axis("one_hot", axis, classes.rank + 1), as_shape([num_classes])
    numbers = counter((count, *(1,) * (classes.rank - along)), 0)
    return (expand_dims(classes, axis=along) == Tensor(numbers)).astype(dtype)
