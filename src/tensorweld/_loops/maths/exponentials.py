"""exp and the functions made from it. Each starts from x = n log(2) + r, with n whole."""

from __future__ import annotations

import math

from tensorweld._core.dtypes import DType
from tensorweld._loops.ir import Register
from tensorweld._loops.maths.coefficients import ERF, ERF_IS_ONE, EXP, LOG_OF_TWO
from tensorweld._loops.maths.parts import (
    at_most,
    bits_of,
    exponent_bias,
    fma,
    fraction_bits,
    polynomial,
    rounder,
    with_sign_of,
)

_LOG2 = math.log(2)


def exp(x: Register) -> Register:
    return _bounded_exp(at_most(x, _overflows(x.dtype)))


def expm1(x: Register) -> Register:
    low = -_swamps_one(x.dtype)
    bias = exponent_bias(x.dtype)
    # Works on half of the result, since 2**n can overflow where the result does not.
    exponent, rest = _reduced((x < low).choose(low, at_most(x, (bias + 1.25) * _LOG2)), bias - 1)
    scale = _power_of_two(exponent, x.dtype)
    half = fma(scale, _small_expm1(rest), scale - 0.5)
    return (abs(x) < 2.0 ** -(fraction_bits(x.dtype) + 2)).choose(x, half + half)


def sigmoid(x: Register) -> Register:
    # exp(-|x|) cannot overflow, so the left tail keeps its digits. The right one is cut short of
    # the subnormals, which are slow.
    small = _bounded_exp(-abs(at_most(x, _swamps_one(x.dtype))))
    return (x < 0).choose(small, 1) / (1 + small)


def tanh(x: Register) -> Register:
    size = at_most(abs(x), _swamps_one(x.dtype) / 2)
    grown = _bounded_expm1(size + size)
    return with_sign_of(x, grown / (grown + 2))


def sinh(x: Register) -> Register:
    size, large = abs(x), _swamps_one(x.dtype)
    grown = _bounded_expm1(at_most(size, large))
    near = (grown + grown / (grown + 1)) * 0.5
    return with_sign_of(x, (size > large).choose(_half_exp(size), near))


def cosh(x: Register) -> Register:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def erf(x: Register) -> Register:
    """One formula serves the whole range, because log(1 - erf(x)) is nearly a parabola."""
    size = at_most(abs(x), ERF_IS_ONE)
    logarithm = fma(size, polynomial(size, ERF), -size)
    # Errors in the reduction shrink with 2**n, so one part of log(2) is enough.
    exponent, whole = _nearest_power(logarithm, exponent_bias(x.dtype))
    scale = _power_of_two(exponent, x.dtype)
    return with_sign_of(x, fma(-scale, _small_expm1(fma(whole, -_LOG2, logarithm)), 1 - scale))


def moderate_exp(x: Register) -> Register:
    """For x where the result is a normal number."""
    exponent, rest = _reduced(x, exponent_bias(x.dtype))
    return _small_exp(rest) * _power_of_two(exponent, x.dtype)


def _overflows(dtype: DType) -> float:
    """From here on, even half of exp(x) is infinite."""
    return (exponent_bias(dtype) + 3) * _LOG2


def _swamps_one(dtype: DType) -> float:
    """From here on, exp(x) + 2 rounds to exp(x)."""
    return (fraction_bits(dtype) + 4) * _LOG2


def _bounded_exp(x: Register) -> Register:
    """For x up to `_overflows`."""
    bias = exponent_bias(x.dtype)
    # Where the result is 0, move x to where both scales are 0: an underflow would be slow.
    vanishes = x < -(bias + fraction_bits(x.dtype)) * _LOG2
    return _scaled_exp(*_reduced(vanishes.choose(-2 * bias * _LOG2, x), 2 * bias))


def _half_exp(size: Register) -> Register:
    bounded = at_most(size, _overflows(size.dtype))
    return _scaled_exp(*_reduced(bounded, 2 * exponent_bias(size.dtype) - 1))


def _scaled_exp(exponent: Register, rest: Register) -> Register:
    """Takes a doubly biased exponent. Two scales reach the subnormals and infinity."""
    near_one, half = _small_exp(rest), exponent >> 1
    return near_one * _power_of_two(half, rest.dtype) * _power_of_two(exponent - half, rest.dtype)


def _bounded_expm1(x: Register) -> Register:
    """For x where 2**n is a normal number."""
    exponent, rest = _reduced(x, exponent_bias(x.dtype))
    scale = _power_of_two(exponent, x.dtype)
    return fma(scale, _small_expm1(rest), scale - 1)


def _small_exp(rest: Register) -> Register:
    return polynomial(rest, (1, 1, *EXP[rest.dtype.name]))


def _small_expm1(rest: Register) -> Register:
    return fma(rest * rest, polynomial(rest, EXP[rest.dtype.name]), rest)


def _nearest_power(x: Register, bias: int) -> tuple[Register, Register]:
    """An integer whose low bits hold n + `bias`, and n as a float."""
    shift = rounder(x.dtype) + bias
    shifted = fma(x, 1 / _LOG2, shift)
    return bits_of(shifted), shifted - shift


def _reduced(x: Register, bias: int) -> tuple[Register, Register]:
    """An integer whose low bits hold n + `bias`, and r."""
    exponent, whole = _nearest_power(x, bias)
    high, low = LOG_OF_TWO[x.dtype.name]
    return exponent, fma(whole, -low, fma(whole, -high, x))


def _power_of_two(exponent: Register, dtype: DType) -> Register:
    return (exponent << fraction_bits(dtype)).bits_as(dtype)
