"""Arithmetic, logic, casts and activations."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, Literal

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import cut_quotient, cut_remainder, is_float, widened
from tensorweld._frontends.onnx.errors import ModelError
from tensorweld._frontends.onnx.graphs import value
from tensorweld._frontends.onnx.operators.table import operator

_ALIKE = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater
IsNaN Less Log Log1p Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh Where"""
_RENAMED: dict[str, Any] = {
    "And": tw.logical_and,
    "BitwiseAnd": tw.bitwise_and,
    "BitwiseNot": tw.bitwise_invert,
    "BitwiseOr": tw.bitwise_or,
    "BitwiseXor": tw.bitwise_xor,
    "GreaterOrEqual": tw.greater_equal,
    "LessOrEqual": tw.less_equal,
    "Mul": tw.multiply,
    "Neg": tw.negative,
    "Not": tw.logical_not,
    "Or": tw.logical_or,
    "Sigmoid": nn.sigmoid,
    "Softplus": nn.softplus,
    "Sub": tw.subtract,
    "Xor": tw.logical_xor,
}
for _name, _function in ({x: getattr(tw, x.lower()) for x in _ALIKE.split()} | _RENAMED).items():
    operator(_name)(partial(_function))


def _folded(function: Any, *inputs: Tensor) -> Tensor:
    return reduce(function, inputs)


for _name, _function in {"Sum": tw.add, "Max": tw.maximum, "Min": tw.minimum}.items():
    operator(_name)(partial(_folded, _function))


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return (reduce(tw.add, map(widened, inputs)) / len(inputs)).astype(inputs[0].dtype)


@operator("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if is_float(x.dtype) else cut_quotient(x, y)


@operator("Mod")
def remainder(x: Tensor, y: Tensor, *, fmod: int) -> Tensor:
    return cut_remainder(x, y) if fmod else x % y


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if is_float(x.dtype):
        return (widened(x) ** y.astype(widened(x).dtype)).astype(x.dtype)
    return (x ** (y if is_float(y.dtype) else y.astype(x.dtype))).astype(x.dtype)


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return tw.erf(x).astype(x.dtype)


@operator("BitShift")
def shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return tw.isinf(x) & tw.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = (end.reshape(()) if isinstance(end, Tensor) else end for end in (min, max))
    return tw.clip(x, low, high)


# `saturate` and `round_mode` concern 8-bit floats, which are refused.
@operator("Cast")
def cast(x: Tensor, *, to: Any, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.astype(to)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.astype(like.dtype)


@operator("BitCast")
def bitcast(x: Tensor, *, to: Any) -> Tensor:
    if tw.bool in (x.dtype, to):
        return x.astype(to)
    return tw.bitcast(x, to)


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Dropout")
def dropout(
    x: Tensor, ratio: Any = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training is not None and value(training) and (ratio is None or value(ratio)):
        raise ModelError("random dropout is not supported; export the model in evaluation mode")
    return x, tw.ones(x.shape, dtype=tw.bool)


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return nn.relu(x) if is_float(x.dtype) else tw.maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return nn.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return tw.where(x < 0, x * slope, x)


@operator("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return nn.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return (nn.elu(widened(x), alpha) * gamma).astype(x.dtype)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return nn.gelu(x, approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return tw.clip(widened(x) * alpha + beta, 0, 1).astype(x.dtype)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return tw.where(x < -lambd, x + bias, tw.where(x > lambd, x - bias, 0)).astype(x.dtype)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return tw.where(x > alpha, x, 0)
