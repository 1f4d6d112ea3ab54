"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends import arrays
from tensorweld._frontends.arrays import extremum, widened
from tensorweld._frontends.onnx.graphs import integers
from tensorweld._frontends.onnx.operators.shapes import axis_of, flatten
from tensorweld._frontends.onnx.operators.table import operator

Axes = tuple[int, ...]


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    top = tw.stop_gradient(extremum(x, axes, True, largest=True))
    top = tw.where(tw.isfinite(top), top, 0)
    return tw.log(tw.exp(x - top).sum(axes, keepdims=True)) + top


_REDUCERS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "Sum": lambda x, axes: x.sum(axes, keepdims=True),
    "Prod": lambda x, axes: x.prod(axes, keepdims=True),
    "Mean": lambda x, axes: x.mean(axes, keepdims=True),
    "Max": lambda x, axes: extremum(x, axes, True, largest=True),
    "Min": lambda x, axes: extremum(x, axes, True, largest=False),
    "L1": lambda x, axes: abs(x).sum(axes, keepdims=True),
    "L2": lambda x, axes: tw.sqrt((x * x).sum(axes, keepdims=True)),
    "SumSquare": lambda x, axes: (x * x).sum(axes, keepdims=True),
    "LogSum": lambda x, axes: tw.log(x.sum(axes, keepdims=True)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(reducer: Callable[[Tensor, Axes], Tensor]) -> Callable[..., Tensor]:
    def reduced(
        x: Tensor, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        named = tuple({axis_of(axis, x.ndim) for axis in ([] if axes is None else integers(axes))})
        named = named if named or noop_with_empty_axes else tuple(range(x.ndim))
        y = reducer(widened(x), named).astype(x.dtype)
        return y if keepdims else y.squeeze(named)

    return reduced


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        found = find(
            tw.flip(x, axis=axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims)
        )
        return x.shape[axis] - 1 - found if select_last_index else found

    return position


def _running(total: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def running(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        (along,) = integers(axis)
        flipped = (along,) if reverse else ()
        y = total(
            tw.flip(x, axis=flipped), axis=along, dtype=x.dtype, include_initial=bool(exclusive)
        )
        return tw.flip(arrays.cut(y, along, 0, x.shape[along]), axis=flipped)

    return running


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return (arrays.positions(x.shape, axis) == tw.argmax(x, axis=axis, keepdims=True)).astype(
        x.dtype
    )


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The standard wants a result near 0 to its last digits, so the largest term is kept apart."""
    shifted = widened(x) - tw.stop_gradient(widened(x).max(axis, keepdims=True))
    top = (shifted == 0).astype(shifted.dtype)
    rest = (tw.exp(shifted) - top).sum(axis, keepdims=True) + (top.sum(axis, keepdims=True) - 1)
    return (shifted - tw.log1p(rest)).astype(x.dtype)


def _along_lines(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def applied(x: Tensor, *, axis: int, version: int) -> Tensor:
        if x.size == 0:
            return x
        if version >= 13 or axis_of(axis, x.ndim) == x.ndim - 1:
            return function(x, axis)
        return function(flatten(x, axis=axis), 1).reshape(x.shape)

    return applied


for _name, _reducer in _REDUCERS.items():
    operator(f"Reduce{_name}")(_reduction(_reducer))
operator("ArgMax")(_position(tw.argmax))
operator("ArgMin")(_position(tw.argmin))
operator("CumSum")(_running(tw.cumulative_sum))
operator("CumProd")(_running(tw.cumulative_prod))
operator("Softmax")(_along_lines(nn.softmax))
operator("LogSoftmax")(_along_lines(_log_softmax))
operator("Hardmax")(_along_lines(_hardmax))
