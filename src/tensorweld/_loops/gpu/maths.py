"""Transcendental functions for GPUs.

WGSL's own are too rough (its sine may be off by 2**-11) and lack float64, so the functions that
the CPU takes from the C library, or computes in float64, are written out here for either width.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial

import numpy as np

from tensorweld._core.dtypes import DType, float32, float64, int32, unsigned_like
from tensorweld._loops.ir import Register
from tensorweld._loops.maths import FUNCTIONS
from tensorweld._loops.maths.parts import (
    at_most,
    bits_of,
    exponent_bias,
    fraction_bits,
    library,
    polynomial,
    with_sign_of,
)
from tensorweld._schedule.target import GpuTarget

Function = Callable[..., Register]
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_exp, _log, _log1p = (FUNCTIONS[name] for name in ("exp", "log", "log1p"))


def of(name: str, target: GpuTarget) -> Function | None:
    """The function of that name, where a GPU's differs from the CPU's."""
    if name not in FUNCTIONS or (name == "sigmoid" and not target.maths_library):
        return None
    if target.maths_library:
        if name == "sigmoid":
            return lambda x: 1 / (1 + library("exp", -x))
        return partial(library, "pow" if name == "power" else name)
    if name in ("power", "sin", "cos", "tan") and float64 not in target.lacking:
        return lambda *xs: _OURS[name](*(x.to(float64) for x in xs)).to(xs[0].dtype)
    return _OURS.get(name)


def _call(opcode: str, x: Register) -> Register:
    return x.builder.apply(opcode, x)


def _terms(x: Register, single: int, double: int) -> range:
    return range(single if x.dtype == float32 else double)


def _is_negative(x: Register) -> Register:
    return (bits_of(x) >> 8 * x.dtype.itemsize - 1).equals(1)


@cache
def _quarter_turn(dtype: DType) -> list[float]:
    """π/2 in pieces so short that their products with the number of turns are exact."""
    bits, count = (6, 7) if dtype == float32 else (18, 6)
    rest, pieces = _PI / 2, []
    for _ in range(count):
        fraction, exponent = math.frexp(rest)
        pieces.append(math.ldexp(round(fraction * 2**bits), exponent - bits))
        rest -= Fraction(pieces[-1])
    return [*pieces, float(rest)]


def _waves(x: Register) -> tuple[Register, Register]:
    """The sine and the cosine."""
    turns, angle = _call("round", x * (2 / math.pi)), x
    for piece in _quarter_turn(x.dtype):
        angle = angle - turns * piece
    angle = turns.equals(0).choose(x, with_sign_of(angle, at_most(abs(angle), 1)))
    square, orders = angle * angle, _terms(x, 6, 10)
    sine = angle * polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in orders])
    cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in orders])
    quarter = turns - _call("floor", turns * 0.25) * 4
    odd = quarter.equals(1) | quarter.equals(3)
    sine, cosine = odd.choose(cosine, sine), odd.choose(-sine, cosine)
    return (quarter >= 2).choose(-sine, sine), (quarter >= 2).choose(-cosine, cosine)


def _atan2(y: Register, x: Register) -> Register:
    steep = abs(y) > abs(x)
    low, high = steep.choose(abs(x), abs(y)), steep.choose(abs(y), abs(x))
    ratio = low.equals(high).choose(high.differs(0).to(x.dtype), low / high)
    halved = ratio > 0.4
    ratio = halved.choose(ratio / (1 + _call("sqrt", 1 + ratio * ratio)), ratio)
    angle = ratio * polynomial(ratio * ratio, [(-1) ** n / (2 * n + 1) for n in _terms(x, 10, 21)])
    angle = halved.choose(angle * 2, angle)
    angle = steep.choose(math.pi / 2 - angle, angle)
    return with_sign_of(y, abs(_is_negative(x).choose(math.pi - angle, angle)))


def _other_side(x: Register) -> Register:
    return _call("sqrt", (1 - x) * (1 + x))


def _hypot(x: Register, y: Register) -> Register:
    steep = abs(y) > abs(x)
    low, high = steep.choose(abs(x), abs(y)), steep.choose(abs(y), abs(x))
    ratio = high.equals(0).choose(low, low / high)
    infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return infinite.choose(math.inf, high * _call("sqrt", 1 + ratio * ratio))


def _asinh(x: Register) -> Register:
    size = abs(x)
    near = _log1p(size + size * size / (1 + _call("sqrt", 1 + size * size)))
    return with_sign_of(x, (size > 2.0**28).choose(_log(size) + math.log(2), near))


def _acosh(x: Register) -> Register:
    near = _log1p(x - 1 + _call("sqrt", (x - 1) * (x + 1)))
    return (x < 1).choose(math.nan, (x > 2.0**28).choose(_log(x) + math.log(2), near))


def _atanh(x: Register) -> Register:
    return with_sign_of(x, _log1p(abs(x) * 2 / (1 - abs(x))) * 0.5)


def _erf(x: Register) -> Register:
    if x.dtype == float32:
        return FUNCTIONS["erf"](x)
    size = at_most(abs(x), 6)
    series = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(100)]
    value = polynomial(size * size, series) * _exp(-(size * size)) * size * (2 / math.sqrt(math.pi))
    return with_sign_of(x, (size >= 6).choose(1, at_most(value, 1)))


def _exponent(x: Register) -> Register:
    """The stored exponent of a number that is not negative."""
    return (bits_of(x) >> fraction_bits(x.dtype)).to(int32)


def _with_exponent(x: Register, exponent: Register) -> Register:
    width = fraction_bits(x.dtype)
    stored = exponent.to(unsigned_like(x.dtype)) << width
    return (bits_of(x) & (1 << width) - 1 | stored).bits_as(x.dtype)


def _octaves(x: Register) -> tuple[Register, Register]:
    """The base-2 logarithm, as a whole number and a rest."""
    bias, limits = exponent_bias(x.dtype), np.finfo(x.dtype)
    fraction = _with_exponent(x, x.builder.constant(bias, int32))
    high, normal = fraction > math.sqrt(2), (x >= float(limits.tiny)) & (x < math.inf)
    whole = (_exponent(x) - bias + high.to(int32)).to(x.dtype)
    rest = _log(normal.choose(high.choose(fraction * 0.5, fraction), x)) * (1 / math.log(2))
    return normal.choose(whole, 0), rest


def _power(x: Register, y: Register) -> Register:
    builder, bias = x.builder, exponent_bias(x.dtype)
    whole, rest = _octaves(abs(x))
    whole, rest = (whole.equals(0).choose(0, y * whole)), (rest.equals(0).choose(0, y * rest))
    rough = y * _log(abs(x))
    octaves = _call("round", whole + rest)
    size = _exp((whole - octaves + rest) * math.log(2))
    one, half = builder.constant(1, x.dtype), _call("floor", octaves * 0.5)
    for part in (half, octaves - half):  # in two steps, so that neither scale overflows
        size = size * _with_exponent(one, part.to(int32) + bias)
    size = (abs(rough) < bias).choose(size, _exp(rough))
    size = (y.equals(0) | abs(x).equals(1) & (y.equals(y) | x.equals(1))).choose(1, size)
    integral = _call("floor", y).equals(y)
    odd = integral & _call("floor", y * 0.5).differs(y * 0.5)
    invalid = (x < 0) & (x > -math.inf) & ~integral
    return invalid.choose(math.nan, (odd & _is_negative(x)).choose(-size, size))


def modulo(x: Register, y: Register) -> Register:
    """C's `fmod`, exactly, by long division."""
    builder = x.builder
    valid = (abs(x) < math.inf) & (abs(y) > 0)
    rest, top = builder.cell(abs(x)), _exponent(abs(x))
    with builder.loop(0, valid.choose(top - _exponent(abs(y)) + 1, 0)) as step:
        multiple, so_far = _with_exponent(abs(y), top - step.to(int32)), rest.get()
        rest.set((so_far >= multiple).choose(so_far - multiple, so_far))
    return valid.choose(with_sign_of(x, rest.get()), math.nan)


_OURS: dict[str, Function] = {
    "sin": lambda x: _waves(x)[0],
    "cos": lambda x: _waves(x)[1],
    "tan": lambda x: Register.__truediv__(*_waves(x)),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: _atan2(x, x.builder.constant(1, x.dtype)),
    "atan2": _atan2,
    "hypot": _hypot,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erf": _erf,
    "log2": lambda x: Register.__add__(*_octaves(x)),
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "power": _power,
}
