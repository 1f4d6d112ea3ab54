"""Making tensors."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType, as_dtype
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import Dim, Index, ceiling_divide, maximum, minimum
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._runtime import devices
from tensorweld._tensor import dlpack, operators
from tensorweld._tensor.operands import (
    DTypeLike,
    Lazy,
    Operand,
    ShapeLike,
    as_dim,
    as_shape,
    counter,
    node_of,
    placed,
    promoted,
    stored,
)
from tensorweld._tensor.tensor import Tensor


def _optional(dtype: DTypeLike) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def _node_for(obj: Any, dtype: DTypeLike, device: str | None) -> Node:
    node = node_of(obj, _optional(dtype))
    if device is None or dtype is not None or hasattr(obj, "dtype"):
        return node
    default = devices.default_dtype(node.dtype, device)
    return node if default == node.dtype else node_of(obj, default)


def asarray(
    obj: Any, /, *, dtype: DTypeLike = None, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor with the values that `obj` has now: later writes to `obj` do not reach it."""
    check_flags("asarray", copy=copy)
    if hasattr(obj, "__dlpack__") and not isinstance(obj, Lazy | np.ndarray):
        obj = dlpack.imported(obj)
    if isinstance(obj, np.ndarray):
        node = stored(obj, _optional(dtype), device and devices.checked(device))
    else:
        node = placed(_node_for(obj, dtype, device), device)
    if copy is not False:
        return Tensor(node)
    if isinstance(obj, Tensor) and obj.dtype == node.dtype and device in (None, obj.device):
        return obj
    raise ValueError("asarray: copy=False is only possible for a tensor of this dtype and device")


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor with a copy of the values of another library's array."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; use asarray")
    if copy is False and not isinstance(x, Tensor):
        raise BufferError("from_dlpack: a tensor cannot share memory that others may write to")
    return asarray(x, device=device, copy=copy)


def full(
    shape: ShapeLike, fill_value: Operand, *, dtype: DTypeLike = None, device: str | None = None
) -> Tensor:
    """`fill_value` in every place."""
    value = _node_for(fill_value, dtype, device)
    return Tensor(placed(ops.broadcast_to(value, as_shape(shape)), device))


def zeros(shape: ShapeLike, *, dtype: DTypeLike = None, device: str | None = None) -> Tensor:
    """0 in every place."""
    return full(shape, 0.0 if dtype is None else 0, dtype=dtype, device=device)


def ones(shape: ShapeLike, *, dtype: DTypeLike = None, device: str | None = None) -> Tensor:
    """1 in every place."""
    return full(shape, 1.0 if dtype is None else 1, dtype=dtype, device=device)


def empty(shape: ShapeLike, *, dtype: DTypeLike = None, device: str | None = None) -> Tensor:
    """The same as `zeros`, which takes no memory until it is read."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Operand, /, fill_value: Operand, *, dtype: DTypeLike = None, device: str | None = None
) -> Tensor:
    """`fill_value` with the shape, dtype and device of `x`."""
    like = node_of(x)
    dtype = like.dtype if dtype is None else dtype
    return full(like.shape, fill_value, dtype=dtype, device=device or like.device)


def zeros_like(x: Operand, /, *, dtype: DTypeLike = None, device: str | None = None) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Operand, /, *, dtype: DTypeLike = None, device: str | None = None) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Operand, /, *, dtype: DTypeLike = None, device: str | None = None) -> Tensor:
    """The same as `zeros_like`."""
    return full_like(x, 0, dtype=dtype, device=device)


def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    *,
    dtype: DTypeLike = None,
    device: str | None = None,
) -> Tensor:
    """`start`, `start + step` and so on, up to but not including `stop`."""
    ends = (0, start) if stop is None else (start, stop)
    start, stop, step = (v.item() if hasattr(v, "item") else v for v in (*ends, step))
    if step == 0:
        raise ValueError("arange: the step cannot be zero")
    whole = all(isinstance(value, int | Index) for value in (start, stop, step))
    if whole:
        span = stop - start if step > 0 else start - stop
        count = maximum(ceiling_divide(span, abs(step)), 0)
    else:
        count = max(math.ceil((float(stop) - float(start)) / step), 0)
    wide = dtypes.int64 if whole else dtypes.float64
    dtype = devices.default_dtype(wide, device) if dtype is None else as_dtype(dtype)
    if whole and dtypes.is_integer(dtype) and isinstance(count, int) and count:
        for end in (start, start + (count - 1) * step):
            node_of(end, dtype)  # raises if it does not fit
        start, step = (v if isinstance(v, Index) else _wrapped(v) for v in (start, step))
    if (start, step) == (0, 1):
        return Tensor(placed(ops.Iota(count, dtype)(), device))
    values = operators.add(operators.multiply(ops.Iota(count, wide)(), step), start)
    return Tensor(placed(ops.cast(values, dtype), device))


def _wrapped(value: int) -> int:
    """The int64 with the same low bits, in which arithmetic gives those of a uint64 too."""
    return (value + 2**63) % 2**64 - 2**63


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int,
    *,
    dtype: DTypeLike = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, along a new first axis."""
    check_flags("linspace", endpoint=endpoint)
    ends = promoted(start, stop, floating=True)
    first, last = (Tensor(ops.cast(end, dtypes.float64)) for end in ends)
    span = last - first
    shape = as_shape((num, *span.shape))
    position = Tensor(counter(shape, 0, dtypes.float64))
    intervals = maximum(shape[0] - 1 if endpoint else shape[0], 1)
    values = (position * (span / intervals) + first)._node
    if endpoint:
        values = operators.where(position == intervals, last, values)
    dtype = devices.default_dtype(ends[0].dtype, device) if dtype is None else as_dtype(dtype)
    values = ops.Floor()(values) if dtypes.is_integer(dtype) else values
    return Tensor(placed(ops.cast(values, dtype), device))


def _diagonal(shape: tuple[Dim, ...]) -> Tensor:
    """Which diagonal of the last two axes each element lies on."""
    return Tensor(ops.subtract(counter(shape[-2:], 1), counter(shape[-2:], 0)))


def eye(
    n_rows: Dim,
    n_cols: Dim | None = None,
    /,
    *,
    k: Dim = 0,
    dtype: DTypeLike = None,
    device: str | None = None,
) -> Tensor:
    """Ones on diagonal `k`, and zeros elsewhere."""
    on = _diagonal(as_shape((n_rows, n_rows if n_cols is None else n_cols))) == as_dim(k)
    default = devices.default_dtype(dtypes.float64, device)
    return asarray(on, dtype=default if dtype is None else dtype, device=device)


def diag(x: Operand, /, k: int = 0) -> Tensor:
    """The matrix that has the vector `x` on diagonal `k`, or that diagonal of the matrix `x`."""
    node, offset = node_of(x), int(as_dim(k))
    if node.rank == 1:
        size = node.shape[0] + abs(offset)
        lines = ops.broadcast(ops.Pad(0, 0, size)(node), (size, size), [int(offset >= 0)])
        return Tensor(operators.where(_diagonal((size, size)) == offset, lines, False))
    if node.rank != 2:
        raise ShapeError(f"diag takes a vector or a matrix, not {node.type}; use vmap for several")
    (rows, columns), row, column = node.shape, max(-offset, 0), max(offset, 0)
    steps = Tensor(counter((maximum(minimum(rows - row, columns - column), 0),), 0))
    places = (steps + row) * columns + steps + column
    return Tensor(ops.Gather()(ops.reshape(node, (node.type.size,)), places._node))


def _triangle(name: str, x: Operand, keep: operators.Binary, k: Dim) -> Tensor:
    node = node_of(x)
    if node.rank < 2:
        raise ShapeError(f"{name} needs two axes, but was given {node.type}")
    return Tensor(operators.where(keep(_diagonal(node.shape), as_dim(k)), node, False))


def tril(x: Operand, /, *, k: Dim = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return _triangle("tril", x, operators.less_equal, k)


def triu(x: Operand, /, *, k: Dim = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return _triangle("triu", x, operators.greater_equal, k)


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    """Each vector repeated over the grid that they span. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    vectors = [ops.reshape(node, (node.type.size,)) for node in map(node_of, arrays)]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].shape[0] for axis in axes]
    pairs = zip(vectors, axes, strict=True)
    return [Tensor(ops.broadcast(x, shape, set(axes) - {axis})) for x, axis in pairs]
