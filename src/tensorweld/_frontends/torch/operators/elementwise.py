"""Operations on each element. As in torch, 16-bit floats are worked on in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import cut_quotient, cut_remainder, is_float, widened
from tensorweld._frontends.torch.operators.table import LackingError, operator


def typed(x: Any, dtype: Any) -> Tensor:
    """A tensor or a number as `dtype`. An integer that is too large wraps round."""
    if isinstance(x, complex):
        raise LackingError("of a complex number")
    if isinstance(x, int | float):
        with np.errstate(all="ignore"):
            return tw.asarray(np.asarray(x).astype(dtype).item(), dtype=dtype)
    return tw.asarray(x).astype(dtype)


def working(dtype: Any) -> Any:
    return tw.float32 if is_float(dtype) and dtype.itemsize == 2 else dtype


def promoted(x: Any, dtype: Any) -> Tensor:
    """A tensor is rounded to `dtype` first, and a number is not."""
    return typed(x.astype(dtype) if isinstance(x, Tensor) and x.ndim else x, working(dtype))


def _promoting(names: str, function: Callable[..., Tensor]) -> None:
    @operator(names)
    def translation(*operands: Any, dtype: Any) -> Tensor:
        return function(*(promoted(x, dtype) for x in operands))


def _comparing(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(f"{name}.Tensor {name}.Scalar")
    def translation(x: Tensor, y: Any, *, common: Any) -> Tensor:
        return function(typed(x, common), typed(y, common))


def _logical(name: str) -> None:
    operator(name)(lambda *operands: getattr(tw, name)(*(x.astype(tw.bool) for x in operands)))


_ALIKE = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor hypot log
log10 log1p log2 maximum minimum reciprocal round rsqrt sin sinh sqrt tan tanh trunc"""
_OVERLOADS = "Tensor", "Scalar", "Scalar_Tensor", "Tensor_Scalar"
for _name in _ALIKE.split():
    _promoting(_name, getattr(tw, _name))
for _name in ("and", "or", "xor", "left_shift", "right_shift"):
    _overloads = (f"bitwise_{_name}.{x}" for x in _OVERLOADS)
    _promoting(" ".join(_overloads), getattr(tw, f"bitwise_{_name}"))
for _name in ("and", "or", "xor", "not"):
    _logical(f"logical_{_name}")
for _name, _function in [
    ("eq", tw.equal),
    ("ne", tw.not_equal),
    ("lt", tw.less),
    ("le", tw.less_equal),
    ("gt", tw.greater),
    ("ge", tw.greater_equal),
]:
    _comparing(_name, _function)

_promoting("neg", tw.negative)
_promoting("bitwise_not", tw.bitwise_invert)
_promoting("__lshift__.Tensor __lshift__.Scalar", tw.bitwise_left_shift)
_promoting("__rshift__.Tensor __rshift__.Scalar", tw.bitwise_right_shift)
_promoting("mul.Tensor mul.Scalar", lambda x, y: x & y if x.dtype == tw.bool else x * y)
_promoting("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar", tw.divide)
_promoting("floor_divide floor_divide.Scalar", tw.floor_divide)
_promoting("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", tw.remainder)
_promoting("fmod.Tensor fmod.Scalar", cut_remainder)
_promoting("copysign.Tensor copysign.Scalar", tw.copysign)
_promoting("pow.Tensor_Tensor pow.Scalar", tw.pow)
_promoting("exp2", lambda x: 2**x)
_promoting("fmax", lambda x, y: tw.where((x > y) | (y != y), x, y))
_promoting("fmin", lambda x, y: tw.where((x < y) | (y != y), x, y))
_promoting("sign", lambda x: (x > 0).astype(tw.int8) - (x < 0).astype(tw.int8))
_promoting("relu", lambda x: tw.where(x < 0, 0, x))
_promoting("sigmoid", nn.sigmoid)
_promoting("silu", nn.silu)
operator("isnan")(lambda x: x != x)
operator("isinf")(lambda x: tw.isinf(x))
operator("signbit")(lambda x: tw.signbit(x) if is_float(x.dtype) else x < 0)


@operator("add.Tensor add.Scalar")
def add(x: Any, y: Any, scale: Any = None, *, alpha: Any = 1, dtype: Any) -> Tensor:
    x, y = promoted(x, dtype), _scaled(y, alpha if scale is None else scale, dtype)
    return x | y if dtype == tw.bool else x + y  # type: ignore[no-any-return]


@operator("sub.Tensor sub.Scalar")
def subtract(x: Any, y: Any, scale: Any = None, *, alpha: Any = 1, dtype: Any) -> Tensor:
    return promoted(x, dtype) - _scaled(y, alpha if scale is None else scale, dtype)


def _scaled(x: Any, scale: Any, dtype: Any) -> Tensor:
    if isinstance(scale, int | float) and scale == 1:
        return promoted(x, dtype)
    return (tw.logical_and if dtype == tw.bool else tw.multiply)(
        promoted(x, dtype), promoted(scale, dtype)
    )


@operator("div.Tensor_mode div.Scalar_mode")
def divide(x: Any, y: Any, *, rounding_mode: str | None, dtype: Any) -> Tensor:
    first, second = promoted(x, dtype), promoted(y, dtype)
    if rounding_mode == "trunc":
        if is_float(dtype):
            return tw.trunc((first / second).astype(dtype))
        return cut_quotient(first, second)
    return first // second if rounding_mode else first / second


@operator("pow.Tensor_Scalar")
def power(x: Tensor, exponent: Any, *, dtype: Any) -> Tensor:
    x = promoted(x, dtype)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return tw.sqrt(x) if exponent > 0 else tw.rsqrt(x)
    if isinstance(exponent, int | float) and exponent in (2, 3) and dtype != tw.bool:
        return x * x if exponent == 2 else x * x * x
    return x ** promoted(exponent, dtype)


@operator("where.self")
def where(condition: Tensor, x: Tensor, y: Tensor, *, dtype: Any) -> Tensor:
    return tw.where(condition.astype(tw.bool), typed(x, dtype), typed(y, dtype))


@operator("clamp clamp.Tensor")
def clamp(x: Tensor, low: Any, high: Any, *, dtype: Any) -> Tensor:
    x = typed(x, dtype)
    x = x if low is None else tw.maximum(x, typed(low, dtype))
    return x if high is None else tw.minimum(x, typed(high, dtype))


@operator("gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return nn.gelu(widened(x), approximate)


@operator("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = widened(x)
    return tw.where(x > 0, x * scale, tw.expm1(x * input_scale) * (alpha * scale))


@operator("round.decimals")
def round_to_digits(x: Tensor, *, decimals: int) -> Tensor:
    x, scale = widened(x), math.pow(10, abs(decimals))
    return tw.round(x * scale) / scale if decimals >= 0 else tw.round(x / scale) * scale
