"""Logarithms and powers. Each starts from x = 2**n (1 + f), with 1 + f between √½ and √2."""

from __future__ import annotations

import math

import numpy as np

from tensorweld._core.dtypes import float32, float64, int32, unsigned_like
from tensorweld._loops.ir import Register
from tensorweld._loops.maths.coefficients import LOG, LOG_OF_TWO
from tensorweld._loops.maths.exponentials import moderate_exp
from tensorweld._loops.maths.parts import (
    at_most,
    bits_of,
    exponent_bias,
    fma,
    fraction_bits,
    polynomial,
    with_sign_of,
)


def log(x: Register) -> Register:
    whole, fraction = _split(x)
    return _with_edges(x, _joined(whole, _small_log1p(fraction)))


def log1p(x: Register) -> Register:
    total = 1 + x
    whole, fraction = _split(total)
    lost = (x - (total - 1)) / total  # what rounding the sum took from its logarithm
    return x.equals(0).choose(x, _with_edges(total, _joined(whole, _small_log1p(fraction) + lost)))


def log2(x: Register) -> Register:
    return _with_edges(x, (_wide_log(*_split(x)) * (1 / math.log(2))).to(float32))


def log10(x: Register) -> Register:
    return _with_edges(x, (_wide_log(*_split(x)) * (1 / math.log(10))).to(float32))


def power(x: Register, y: Register) -> Register:
    size = _positive_power(abs(x), y)
    whole = _is_whole(y)
    result = (whole & (abs(y) >= 1) & ~_is_whole(y * 0.5)).choose(with_sign_of(x, size), size)
    result = ((x < 0) & (x > -math.inf) & ~whole).choose(math.nan, result)
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf))
    return is_one.choose(1, result)


def _positive_power(x: Register, y: Register) -> Register:
    whole, fraction = _split(x)
    logarithm = _wide_log(_with_edges(x, whole), fraction) * y.to(float64)
    # Beyond 110 the float32 result is 0 or infinite anyway.
    wide = moderate_exp(at_most((logarithm < -110).choose(-110, logarithm), 110))
    # Dropping the bits that may be wrong lets a result halfway between two floats round to even.
    general = (bits_of(wide) + 0x800 & -0x1000).bits_as(float64).to(float32)
    # With 2, 3 or 4 as a constant exponent, LLVM leaves nothing but this product.
    third, fourth = ((y > n).choose(x, 1).to(float64) for n in (2, 3))
    product = (x.to(float64) * x.to(float64) * (third * fourth)).to(float32)
    return (y.equals(2) | y.equals(3) | y.equals(4)).choose(product, general)


def _is_whole(x: Register) -> Register:
    """Without `floor`, which is a library call before SSE4."""
    size, large = abs(x), 2.0 ** fraction_bits(x.dtype)
    return (size >= large) | (size + large - large).equals(size)


def _wide_log(whole: Register, fraction: Register) -> Register:
    """The logarithm of a float32 as a float64, which leaves exact results exact once rounded."""
    return fma(whole.to(float64), math.log(2), _small_log1p(fraction.to(float64)))


def _split(x: Register) -> tuple[Register, Register]:
    """n and f, both exact, for a positive finite x."""
    dtype, width, bias = x.dtype, fraction_bits(x.dtype), exponent_bias(x.dtype)
    subnormal = x < float(np.finfo(dtype).smallest_normal)
    lowest = int(np.asarray(math.sqrt(0.5), dtype).view(unsigned_like(dtype)))
    moved = bits_of(subnormal.choose(x * 2.0**width, x)) + ((bias << width) - lowest)
    offset = subnormal.choose(x.builder.constant(bias + width, dtype), bias)
    fraction = ((moved & (1 << width) - 1) + lowest).bits_as(dtype) - 1
    return (moved >> width).to(int32).to(dtype) - offset, fraction


def _small_log1p(f: Register) -> Register:
    """This is 2 atanh(s) for s = f / (2 + f). As 2s = f - sf, the largest term can be exact."""
    s = f / (2 + f)
    square = s * s
    return fma(s, fma(square, polynomial(square, LOG[f.dtype.name]), -f), f)


def _joined(whole: Register, rest: Register) -> Register:
    high, low = LOG_OF_TWO[whole.dtype.name]
    return fma(whole, high, fma(whole, low, rest))


def _with_edges(x: Register, logarithm: Register) -> Register:
    return ((x > 0) & (x < math.inf)).choose(logarithm, _edge(x))


def _edge(x: Register) -> Register:
    """The logarithm of anything but a positive finite number."""
    return x.equals(0).choose(-math.inf, (x >= 0).choose(x, math.nan))
