"""Add to a total the products of the narrow numbers that two words hold."""

from __future__ import annotations

from typing import TypeAlias

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._loops.ir import Register
from tensorweld._schedule.target import DOTS

# Those that only some processors have: each a kind of dot product or an opcode, and its lanes.
Instructions: TypeAlias = frozenset[tuple[str, int]]


def dot(kind: str, total: Register, x: Register, y: Register, native: Instructions) -> Register:
    """By the narrowest instruction that is wide enough, or else term by term."""
    builder, lanes = total.builder, max(total.lanes, x.lanes, y.lanes)
    if width := min((n for name, n in native if name == kind and n >= lanes > 1), default=0):
        operands = (_resized(each.spread(lanes), width) for each in (total, x, y))
        return _resized(builder.pure("dot", total.dtype, width, *operands, detail=kind), lanes)
    left, right = DOTS[kind]
    for n in range(DOTS[kind].terms):
        factors = _term(x, left, n), _term(y, right, n)
        if dtypes.is_float(total.dtype):
            total = builder.apply("fma", *factors, total)
        else:
            total = total + factors[0] * factors[1]
    return total


def _resized(x: Register, lanes: int) -> Register:
    return x if lanes == x.lanes else x.shuffled([n % x.lanes for n in range(lanes)])


def _term(word: Register, element: DType, position: int) -> Register:
    bits = 8 * element.itemsize
    highest = word << 32 - bits * (position + 1)
    if dtypes.is_float(element):
        return (highest & 0xFFFF0000).bits_as(dtypes.float32)
    signed = highest.bits_as(dtypes.int32) if dtypes.kind(element) == "i" else highest
    return (signed >> 32 - bits).bits_as(dtypes.int32)
