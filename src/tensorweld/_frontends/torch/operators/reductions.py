"""Operations along axes. To torch, no axes means all, and a scalar has an axis 0."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import best, extremum, widened
from tensorweld._frontends.sizes import Dim, same
from tensorweld._frontends.torch.operators.table import operator

Axes = int | Sequence[int] | None


def _axes(x: Tensor, given: Axes) -> tuple[int, ...]:
    listed = [given] if isinstance(given, int) else given or range(x.ndim)
    return tuple(listed) if x.ndim else ()


def _accumulating(names: str, function: Callable[..., Tensor]) -> None:
    @operator(names)
    def translation(x: Tensor, axes: Axes = None, keep: bool = False, *, dtype: Any) -> Tensor:
        return function(widened(x.astype(dtype)), axis=_axes(x, axes), keepdims=keep)


_accumulating("sum sum.dim_IntList", tw.sum)
_accumulating("mean mean.dim", tw.mean)
_accumulating("prod prod.dim_int", tw.prod)


def _logical(name: str) -> None:
    @operator(f"{name} {name}.dim {name}.dims")
    def translation(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
        chosen = () if axes == [] else _axes(x, axes)
        result: Tensor = getattr(tw, name)(x.astype(tw.bool), axis=chosen, keepdims=keep)
        return result


def _extreme(name: str) -> None:
    @operator(f"{name} a{name}")
    def value(x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
        return extremum(x, _axes(x, axes), keep, largest=name == "max")

    @operator(f"arg{name}")
    def place(x: Tensor, axis: int | None, keep: bool) -> Tensor:
        function = tw.argmax if name == "max" else tw.argmin
        return function(x, axis=axis if x.ndim else None, keepdims=keep)

    operator(f"{name}.dim")(lambda *given: (value(*given), place(*given)))


_logical("any")
_logical("all")
_extreme("max")
_extreme("min")


@operator("var_mean.correction")
def variance_and_mean(
    x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    x, chosen = widened(x), _axes(x, axes)
    mean = x.mean(chosen, keepdims=True)
    count = tw.asarray(math.prod(x.shape[axis] for axis in chosen)).astype(x.dtype)
    total = tw.square(x - mean).sum(chosen, keepdims=keepdim)
    freedom = tw.maximum(count - (1 if correction is None else correction), 0)
    return total / freedom, mean.reshape(total.shape)


@operator("var.correction")
def variance(x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool) -> Tensor:
    return variance_and_mean(x, axes, correction=correction, keepdim=keepdim)[0]


def _running(name: str, function: Callable[..., Tensor]) -> None:
    @operator(name)
    def translation(x: Tensor, axis: int, *, dtype: Any) -> Tensor:
        total = tw.float64 if dtype == tw.float32 else None  # as torch does
        x = widened(x.astype(dtype))
        return function(x, axis=axis, dtype=total) if x.ndim else x


_running("cumsum", tw.cumulative_sum)
_running("cumprod", tw.cumulative_prod)


def _normalising(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def translation(x: Tensor, axis: int, widen: bool) -> Tensor:
        if same(x.size, 0):
            return x
        return function(widened(x if x.ndim else x[None]), axis).reshape(x.shape)


_normalising("_softmax", nn.softmax)
_normalising("_log_softmax", nn.log_softmax)


@operator("sort sort.stable")
def sort(
    x: Tensor, *given: Any, stable: bool = True, dim: int = -1, descending: bool = False
) -> tuple[Tensor, Tensor]:
    axis, falling = given or (dim, descending)
    if not x.ndim:
        return x, tw.asarray(0)
    order = tw.argsort(x, axis=axis, descending=falling)
    return tw.take_along_axis(x, order, axis=axis), order


@operator("topk")
def top(x: Tensor, count: Dim, axis: int, largest: bool, ordered: bool) -> tuple[Tensor, Tensor]:
    return best(x, count, axis, largest) if x.ndim else (x, tw.asarray(0))
