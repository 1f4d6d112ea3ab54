"""What the functions are built from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorweld._core.dtypes import DType, unsigned_like
from tensorweld._loops.ir import Operand, Register


def fma(x: Register, y: Operand, z: Operand) -> Register:
    return x.builder.apply("fma", x, y, z)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The constant term comes first."""
    total = x.builder.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(x, total, coefficient)
    return total


def at_most(x: Register, limit: float) -> Register:
    """NaN passes through."""
    return (x > limit).choose(limit, x)


def bits_of(x: Register) -> Register:
    return x.bits_as(unsigned_like(x.dtype))


def with_sign_of(x: Register, size: Register) -> Register:
    """`size` must have a clear sign bit, unless it is NaN."""
    return (bits_of(size) | bits_of(x) & 1 << 8 * x.dtype.itemsize - 1).bits_as(x.dtype)


def fraction_bits(dtype: DType) -> int:
    return int(np.finfo(dtype).nmant)


def exponent_bias(dtype: DType) -> int:
    return int(np.finfo(dtype).maxexp) - 1


def rounder(dtype: DType) -> float:
    """Adding this rounds a number, and leaves it as an integer in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(dtype)


def library(name: str, *operands: Register) -> Register:
    """Call the C library for each lane."""
    builder, dtype = operands[0].builder, operands[0].dtype
    return builder.assemble(
        [
            builder.pure("library", dtype, 1, *(x.lane(n) for x in operands), detail=name)
            for n in range(max(x.lanes for x in operands))
        ]
    )
