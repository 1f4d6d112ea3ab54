"""Elementwise primitives in machine operations, with NumPy's answers in the corners."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType, float16, float32, float64, uint16, uint32
from tensorweld._loops import maths
from tensorweld._loops.ir import Register


def compute(name: str, dtype: DType, *operands: Register) -> Register:
    x = operands[0]
    if name == "cast":
        return cast(x, dtype)
    if name == "bitcast":
        return x.bits_as(dtype)
    if dtypes.is_float(x.dtype) and name in maths.FUNCTIONS:
        return maths.FUNCTIONS[name](*operands)
    return _SPECIAL[name](*operands) if name in _SPECIAL else x.builder.apply(name, *operands)


def cast(x: Register, dtype: DType) -> Register:
    if x.dtype == dtype:
        return x
    if dtypes.is_half(x.dtype):
        bits = x.bits_as(uint16).to(uint32)
        return cast(
            (bits << 16).bits_as(float32) if dtypes.is_bfloat16(x.dtype) else _widen(bits), dtype
        )
    if dtype == dtypes.bool_:
        return x.differs(0)
    if dtypes.is_bfloat16(dtype):
        return _to_bfloat16(_rounded_to_odd(x) if x.dtype == float64 else _shortened(x).to(float32))
    if dtype == float16:
        return _to_float16(_rounded_to_odd(x) if x.dtype == float64 else x.to(float32))
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        limits = np.iinfo(dtype)
        result = x.equals(x).choose(x.to(dtype), 0)
        result = (x <= float(limits.min)).choose(limits.min, result)
        return (x >= float(limits.max)).choose(limits.max, result)
    return x.to(dtype)


def _widen(bits: Register) -> Register:
    """The float32 with the value of a float16's bits."""
    size = bits & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).choose(
        size.builder.constant(224 << 23, uint32), 112 << 23
    )
    subnormal = (size.bits_as(dtypes.int32).to(float32) * 2.0**-24).bits_as(uint32)
    return ((size < 0x400).choose(subnormal, normal) | (bits & 0x8000) << 16).bits_as(float32)


def _to_bfloat16(x: Register) -> Register:
    bits = x.bits_as(uint32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    return (x.equals(x).choose(rounded, bits | 0x400000) >> 16).to(uint16).bits_as(dtypes.bfloat16)


def _to_float16(x: Register) -> Register:
    size = abs(x)
    bits = size.bits_as(uint32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (size + 0.5).bits_as(uint32) - (126 << 23)  # the addition does the rounding
    result = (size < 65520.0).choose((size < 2.0**-14).choose(subnormal, normal), 0x7C00)
    result = x.equals(x).choose(result, 0x7E00) | x.bits_as(uint32) >> 16 & 0x8000
    return result.to(uint16).bits_as(float16)


def _rounded_to_odd(x: Register) -> Register:
    """A float32 that rounds again to what the float64 `x` would round to directly."""
    near = x.to(float32)
    cut = near.bits_as(uint32) - (abs(near.to(float64)) > abs(x)).to(uint32)
    return (cut | near.to(float64).differs(x).to(uint32)).bits_as(float32)


def _shortened(x: Register) -> Register:
    """A number that fits a float32 exactly, and rounds to the same bfloat16 as `x`."""
    if dtypes.is_integer(x.dtype):
        size = abs(x.to(float32))
        for length in range(24, 8 * x.dtype.itemsize, 14):
            low = (1 << length - 10) - 1  # these bits only say whether the rest is exact
            x = (size >= 2.0**length).choose((x | (x & low) + low) & ~low, x)
    return x


def _divide_integers(x: Register, y: Register) -> tuple[Register, Register]:
    """Floor division that never traps: by zero it gives zeros, and the lowest over -1 wraps."""
    apply, by_zero = x.builder.apply, y.equals(0)
    if dtypes.kind(x.dtype) == "u":
        safe = by_zero.choose(1, y)
        return by_zero.choose(0, apply("quotient", x, safe)), apply("modulo", x, safe)
    safe = (by_zero | y.equals(-1)).choose(1, y)
    quotient, rest = apply("quotient", x, safe), apply("modulo", x, safe)
    wrong_side = rest.differs(0) & ((rest ^ y) < 0)
    quotient = y.equals(-1).choose(-x, wrong_side.choose(quotient - 1, quotient))
    return by_zero.choose(0, quotient), wrong_side.choose(rest + y, rest)


def _divide_floats(x: Register, y: Register) -> tuple[Register, Register]:
    apply = x.builder.apply
    rest = apply("modulo", x, y)
    wrong_side = rest.differs(0) & ((y < 0) ^ (rest < 0))
    exact = (x - rest) / y
    exact = wrong_side.choose(exact - 1, exact)
    whole = apply("floor", exact)
    whole = exact.differs(0).choose(
        (exact - whole > 0.5).choose(whole + 1, whole), _zero_like(x / y)
    )
    remainder = rest.differs(0).choose(wrong_side.choose(rest + y, rest), _zero_like(y))
    return y.equals(0).choose(x / y, whole), remainder


def _zero_like(x: Register) -> Register:
    """Zero with the sign of `x`."""
    sign = x.bits_as(dtypes.unsigned_like(x.dtype)) & 1 << 8 * x.dtype.itemsize - 1
    return sign.bits_as(x.dtype)


def _divide(x: Register, y: Register) -> tuple[Register, Register]:
    return _divide_floats(x, y) if dtypes.is_float(x.dtype) else _divide_integers(x, y)


def _power(x: Register, y: Register) -> Register:
    builder, lanes = x.builder, max(x.lanes, y.lanes)
    signed = dtypes.kind(x.dtype) == "i"
    exponent = (y < 0).choose(y & 1, y) if signed else y
    result = builder.cell(builder.constant(1, x.dtype).spread(lanes))
    square = builder.cell(x.spread(lanes))
    with builder.loop(0, 8 * x.dtype.itemsize) as bit:
        so_far, factor = result.get(), square.get()
        result.set((exponent >> bit.to(x.dtype) & 1).equals(1).choose(so_far * factor, so_far))
        square.set(factor * factor)
    if not signed:
        return result.get()
    return ((y < 0) & x.differs(1) & x.differs(-1)).choose(0, result.get())


def _within_width(count: Register) -> Register:
    return count.bits_as(dtypes.unsigned_like(count.dtype)) < 8 * count.dtype.itemsize


def _shift_right(x: Register, count: Register) -> Register:
    if dtypes.kind(x.dtype) == "i":
        return x >> _within_width(count).choose(count, 8 * x.dtype.itemsize - 1)
    return _within_width(count).choose(x >> count, 0)


def _dot_bytes(unsigned: Register, signed: Register) -> Register:
    terms = [
        (unsigned >> n & 0xFF).bits_as(dtypes.int32)
        * ((signed << 24 - n).bits_as(dtypes.int32) >> 24)
        for n in (0, 8, 16, 24)
    ]
    return sum(terms[1:], terms[0])


def _abs(x: Register) -> Register:
    return abs(x) if dtypes.is_float(x.dtype) else (x < 0).choose(-x, x)


def _keep_nan(wins: Register, x: Register, y: Register) -> Register:
    return (wins | x.differs(x) if dtypes.is_float(x.dtype) else wins).choose(x, y)


_SPECIAL: dict[str, Callable[..., Register]] = {
    "abs": _abs,
    "dot_bytes": _dot_bytes,
    "negative": lambda x: -x,
    "not": lambda x: ~x,
    "maximum": lambda x, y: _keep_nan(x > y, x, y),
    "minimum": lambda x, y: _keep_nan(x < y, x, y),
    "floor_divide": lambda x, y: _divide(x, y)[0],
    "remainder": lambda x, y: _divide(x, y)[1],
    "power": _power,
    "shift_left": lambda x, count: _within_width(count).choose(x << count, 0),
    "shift_right": _shift_right,
}
