"""Elementwise functions. Operands are promoted and broadcast; float functions take integers."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from functools import partial

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError
from tensorweld._graph.node import Node, Op
from tensorweld._tensor import operators
from tensorweld._tensor.immediate import at_once
from tensorweld._tensor.operands import (
    DTypeLike,
    Operand,
    aligned,
    floating,
    node_of,
    promoted,
    widened,
)
from tensorweld._tensor.tensor import Tensor


def _unary(name: str, build: Callable[[Node], Node], doc: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand, /) -> Tensor:
        return Tensor(build(node_of(x)))

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return at_once(function)


def _binary(name: str, build: operators.Binary, doc: str) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return Tensor(build(x1, x2))

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _of_floats(op: Op, doc: str) -> Callable[[Operand], Tensor]:
    return _unary(op.name, lambda x: op(floating(x)), doc)


def _rounding(op: Op, doc: str) -> Callable[[Operand], Tensor]:
    return _unary(op.name, lambda x: op(x) if dtypes.is_float(x.dtype) else x, doc)


def _logical(op: Op) -> operators.Binary:
    return lambda x, y: operators.apply(op, node_of(x, dtypes.bool_), node_of(y, dtypes.bool_))


add = _binary("add", operators.add, "`x1 + x2`.")
subtract = _binary("subtract", operators.subtract, "`x1 - x2`.")
multiply = _binary("multiply", operators.multiply, "`x1 * x2`.")
divide = _binary("divide", operators.divide, "`x1 / x2`.")
floor_divide = _binary("floor_divide", operators.floor_divide, "`x1 // x2`.")
remainder = _binary("remainder", operators.remainder, "`x1 % x2`, with the sign of `x2`.")
pow = _binary("pow", operators.power, "`x1 ** x2`.")
maximum = _binary("maximum", operators.maximum, "The larger of each pair. NaN wins.")
minimum = _binary("minimum", operators.minimum, "The smaller of each pair. NaN wins.")
less = _binary("less", operators.less, "`x1 < x2`.")
less_equal = _binary("less_equal", operators.less_equal, "`x1 <= x2`.")
greater = _binary("greater", operators.greater, "`x1 > x2`.")
greater_equal = _binary("greater_equal", operators.greater_equal, "`x1 >= x2`.")
equal = _binary("equal", operators.equal, "`x1 == x2`.")
not_equal = _binary("not_equal", operators.not_equal, "`x1 != x2`.")
bitwise_and = _binary("bitwise_and", operators.bitwise_and, "`x1 & x2`.")
bitwise_or = _binary("bitwise_or", operators.bitwise_or, "`x1 | x2`.")
bitwise_xor = _binary("bitwise_xor", operators.bitwise_xor, "`x1 ^ x2`.")
bitwise_left_shift = _binary("bitwise_left_shift", operators.shift_left, "`x1 << x2`.")
bitwise_right_shift = _binary("bitwise_right_shift", operators.shift_right, "`x1 >> x2`.")
logical_and = _binary("logical_and", _logical(ops.And()), "Whether both are true.")
logical_or = _binary("logical_or", _logical(ops.Or()), "Whether either is true.")
logical_xor = _binary("logical_xor", _logical(ops.Xor()), "Whether exactly one is true.")
atan2 = _binary(
    "atan2", partial(operators.apply, ops.Atan2(), floating=True), "The angle of (`x2`, `x1`)."
)
hypot = _binary(
    "hypot", partial(operators.apply, ops.Hypot(), floating=True), "The length of (`x1`, `x2`)."
)

abs = _unary("abs", operators.absolute, "The magnitude.")
negative = _unary("negative", ops.negative, "`-x`.")
positive = _unary("positive", lambda x: x, "`+x`.")
real = _unary("real", lambda x: x, "`x` itself, since every dtype is real.")
conj = _unary("conj", lambda x: x, "`x` itself, since every dtype is real.")
square = _unary("square", lambda x: ops.multiply(x, x), "`x * x`.")
reciprocal = _unary("reciprocal", partial(operators.divide, 1), "`1 / x`.")
bitwise_invert = _unary("bitwise_invert", ops.Not(), "`~x`.")
bitwise_count = _unary(
    "bitwise_count",
    lambda x: ops.cast(ops.CountBits()(operators.absolute(x)), dtypes.uint8),
    "How many bits of the magnitude are set, as uint8.",
)
logical_not = _unary(
    "logical_not", lambda x: ops.Not()(ops.cast(x, dtypes.bool_)), "Whether `x` is false."
)
stop_gradient = _unary("stop_gradient", ops.StopGradient(), "`x`, with a derivative of zero.")
isnan = _unary("isnan", lambda x: ops.not_equal(x, x), "Whether `x` is NaN.")

ceil = _rounding(ops.Ceil(), "The nearest whole number that is not smaller.")
floor = _rounding(ops.Floor(), "The nearest whole number that is not larger.")
round = _rounding(ops.Round(), "The nearest whole number; halves go to the even one.")
trunc = _rounding(ops.Trunc(), "The nearest whole number that is not further from zero.")

acos = _of_floats(ops.Acos(), "The inverse cosine.")
acosh = _of_floats(ops.Acosh(), "The inverse hyperbolic cosine.")
asin = _of_floats(ops.Asin(), "The inverse sine.")
asinh = _of_floats(ops.Asinh(), "The inverse hyperbolic sine.")
atan = _of_floats(ops.Atan(), "The inverse tangent.")
atanh = _of_floats(ops.Atanh(), "The inverse hyperbolic tangent.")
cos = _of_floats(ops.Cos(), "The cosine.")
cosh = _of_floats(ops.Cosh(), "The hyperbolic cosine.")
erf = _of_floats(ops.Erf(), "The error function.")
exp = _of_floats(ops.Exp(), "`e ** x`.")
expm1 = _of_floats(ops.Expm1(), "`exp(x) - 1`, accurate near 0.")
log = _of_floats(ops.Log(), "The natural logarithm.")
log1p = _of_floats(ops.Log1p(), "`log(1 + x)`, accurate near 0.")
log2 = _of_floats(ops.Log2(), "The logarithm to base 2.")
log10 = _of_floats(ops.Log10(), "The logarithm to base 10.")
sin = _of_floats(ops.Sin(), "The sine.")
sinh = _of_floats(ops.Sinh(), "The hyperbolic sine.")
sqrt = _of_floats(ops.Sqrt(), "The square root.")
tan = _of_floats(ops.Tan(), "The tangent.")
tanh = _of_floats(ops.Tanh(), "The hyperbolic tangent.")


def rsqrt(x: Operand, /) -> Tensor:
    """`1 / sqrt(x)`."""
    node = floating(x)
    return (1 / sqrt(widened(node))).astype(node.dtype)


def imag(x: Operand, /) -> Tensor:
    """Zeros, since every dtype is real."""
    return where(False, x, False)


def isinf(x: Operand, /) -> Tensor:
    """Whether `x` is infinite."""
    return abs(floating(x)) == math.inf


def isfinite(x: Operand, /) -> Tensor:
    """Whether `x` is neither infinite nor NaN."""
    return abs(floating(x)) < math.inf


def nan_to_num(
    x: Operand,
    /,
    *,
    nan: Operand = 0.0,
    posinf: Operand | None = None,
    neginf: Operand | None = None,
) -> Tensor:
    """`x` with these in place of NaN and the infinities; by default, the largest finite floats."""
    result = value = Tensor(node_of(x))
    if not dtypes.is_float(value.dtype):
        return value
    largest = float(dtypes.finfo(value.dtype).max)
    for found, replacement in (
        (isnan(value), nan),
        (value == math.inf, largest if posinf is None else posinf),
        (value == -math.inf, -largest if neginf is None else neginf),
    ):
        result = where(found, node_of(replacement, value.dtype), result)
    return result


def sign(x: Operand, /) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    value = stop_gradient(x)
    steps = (value > 0).astype(value.dtype) - (value < 0).astype(value.dtype)
    return where(isnan(value), value, steps) if dtypes.is_float(value.dtype) else steps


def bitcast(x: Operand, dtype: DTypeLike, /) -> Tensor:
    """The same bits read as another dtype of the same size."""
    node, dtype = node_of(x), dtypes.as_dtype(dtype)
    return Tensor(node if node.dtype == dtype else ops.Bitcast(dtype)(node))


def bitwise_trailing_zeros(x: Operand, /) -> Tensor:
    """The place of the lowest set bit, as uint8. For 0 it is the dtype's width."""
    node = node_of(x)
    if not dtypes.is_integer(node.dtype):
        raise DTypeError(f"bitwise_trailing_zeros takes integers, not {node.type}")
    bits = bitcast(node, dtypes.unsigned_like(node.dtype))
    return bitwise_count(~bits & (bits - 1))


def _bits(x: Node) -> Tensor:
    return bitcast(x, f"i{x.dtype.itemsize}")


def signbit(x: Operand, /) -> Tensor:
    """Whether the sign bit is set, as it is for -0.0."""
    return _bits(floating(x)) < 0


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    x, y = promoted(x1, x2, floating=True)
    return where(signbit(x) == signbit(y), x, negative(x))


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    x, y = map(stop_gradient, aligned(promoted(x1, x2, floating=True)))
    bits = _bits(x._node)
    stepped = bitcast(where((x < y) == (x > 0), bits + 1, bits - 1), x.dtype)
    smallest = copysign(bitcast(ops.full((), 1, bits.dtype), x.dtype), y)
    result = where(x == y, y, where(x == 0, smallest, stepped))
    return where(isnan(x) | isnan(y), math.nan, result)


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))` without overflow."""
    first, second = aligned(promoted(x1, x2, floating=True))
    x, y = Tensor(widened(first)), Tensor(widened(second))
    # One test orders both, so a tie is no kink and derivatives of every order hold there.
    ahead = x > y
    high, low = where(ahead, x, y), where(ahead, y, x)
    infinite = (x == y) & isinf(x)
    high, gap = where(infinite, 0.5 * (x + y), high), where(infinite, 0, low - high)
    return (high + log1p(exp(gap))).astype(first.dtype)


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    return Tensor(operators.where(condition, x1, x2))


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` held between `min` and `max`, in its own dtype if they are of its kind. NaN wins."""
    result = node = node_of(x)
    for bound, limit in ((min, operators.maximum), (max, operators.minimum)):
        if isinstance(bound, int) and dtypes.is_integer(node.dtype):
            low, high = dtypes.extremes(node.dtype)
            bound = builtins.min(builtins.max(bound, low), high)
        if bound is not None:
            result = limit(result, bound)
    for same_kind in (dtypes.is_float, dtypes.is_integer):
        if same_kind(node.dtype) and same_kind(result.dtype):
            result = ops.cast(result, node.dtype)
    return Tensor(result)
