"""sin and cos of float32, computed in float64 from x = n π + r."""

from __future__ import annotations

import math
from functools import reduce

from tensorweld._core.dtypes import float32, float64, int64
from tensorweld._loops.ir import Register
from tensorweld._loops.maths.coefficients import PI, SIN
from tensorweld._loops.maths.parts import bits_of, fma, library, polynomial, rounder

_LARGEST = 2.0**21  # up to here, n times the first part of π is exact


def sin(x: Register) -> Register:
    wide = x.to(float64)
    shifted = fma(wide, 1 / math.pi, rounder(float64))
    return _or_library("sin", x, _wave(wide, shifted - rounder(float64), shifted))


def cos(x: Register) -> Register:
    wide = x.to(float64)
    shifted = fma(wide, 1 / math.pi, 0.5) + rounder(float64)
    return _or_library("cos", x, _wave(wide, shifted - rounder(float64) - 0.5, shifted))


def _wave(x: Register, half_turns: Register, shifted: Register) -> Register:
    """sin(x - `half_turns` π), negated where the last bit of `shifted` is set."""
    rest = fma(half_turns, -PI[1], fma(half_turns, -PI[0], x))
    value = rest * polynomial(rest * rest, (1, *SIN))
    return (bits_of(value) ^ bits_of(shifted) << 63).bits_as(float64).to(float32)


def _or_library(name: str, x: Register, ours: Register) -> Register:
    builder, huge = x.builder, abs(x) > _LARGEST
    result = builder.cell(ours)
    with builder.when(_any(huge)):
        result.set(huge.choose(library(name, x), ours))
    return result.get()


def _any(flags: Register) -> Register:
    if flags.lanes == 1:
        return flags
    lanes = range(flags.lanes)
    groups = [flags.shuffled(lanes[start : start + 32]) for start in lanes[::32]]
    masks = [flags.builder.pure("mask", int64, 1, group) for group in groups]
    return reduce(Register.__or__, masks).differs(0)
