"""Bit operations on signed 64-bit words, as single instructions where the CPU has them.

Everything is int64 because numba turns a mix of signed and unsigned into floats.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload, register_jitable

from .. import validity
from ..records import Array
from .caching import ForgivingCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing here allocates, and counting references to the arrays would cost more than decoding.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
WORD = ir.IntType(64)


def inline(function: Function) -> Function:
    """Compile `function` into its callers."""
    return cast(Function, register_jitable(forceinline=True, **OPTIONS)(function))


def kernel(function: Function) -> Function:
    """Compile `function` to be called from Python, without the GIL."""
    compiled = numba.njit(**OPTIONS)(function)
    with suppress(RuntimeError):  # no folder can be written, so compile in every process
        compiled._cache = ForgivingCache(function)  # where `cache=True` puts numba's own
    return cast(Function, compiled)


def _unary(emit: Callable[[Any, Any], Any]) -> Callable[[int], int]:
    def typer(typing_context: Any, value: Any) -> Any:
        return numba.int64(numba.int64), lambda _, builder, __, values: emit(builder, *values)

    return cast(Callable[[int], int], intrinsic(typer))


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Callable[[int, int], int]:
    def typer(typing_context: Any, left: Any, right: Any) -> Any:
        signature = numba.int64(numba.int64, numba.int64)
        return signature, lambda _, builder, __, values: emit(builder, *values)

    return cast(Callable[[int, int], int], intrinsic(typer))


def _with_bmi2(name: str, portable: Callable[[int, int], int]) -> Callable[[int, int], int]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, cpu, features = context.codegen().magic_tuple()
        if "+bmi2" not in features or cpu in ("znver1", "znver2"):  # those two emulate it slowly
            return context.compile_internal(builder, portable, signature, values)
        function_type = ir.FunctionType(WORD, [WORD, WORD])
        instruction = builder.module.declare_intrinsic(f"llvm.x86.bmi.{name}.64", (), function_type)
        return builder.call(instruction, values)

    def typer(typing_context: Any, value: Any, mask: Any) -> Any:
        return numba.int64(numba.int64, numba.int64), emit

    return cast(Callable[[int, int], int], intrinsic(typer))


_DEFINED_AT_ZERO = ir.Constant(ir.IntType(1), 0)
popcount = _unary(lambda builder, x: builder.ctpop(x))
lowest = _unary(lambda builder, x: builder.cttz(x, _DEFINED_AT_ZERO))
leading_zeros = _unary(lambda builder, x: builder.ctlz(x, _DEFINED_AT_ZERO))
swap_bytes = _unary(lambda builder, x: builder.bswap(x))
shift_right = _binary(lambda builder, x, count: builder.lshr(x, count))
minus = _binary(lambda builder, x, y: builder.sub(x, y))  # numba's own may assume no overflow


def extract_portably(value: int, mask: int) -> int:
    """The bits of `value` that `mask` selects, packed at the low end."""
    packed = place = 0
    while mask:
        packed |= (value >> lowest(mask) & 1) << place
        mask &= minus(mask, 1)
        place += 1
    return packed


def deposit_portably(value: int, mask: int) -> int:
    """The low bits of `value`, spread over the bits that `mask` selects."""
    spread = 0
    while mask and value:
        spread |= (value & 1) << lowest(mask)
        mask &= minus(mask, 1)
        value = shift_right(value, 1)
    return spread


extract = _with_bmi2("pext", extract_portably)
deposit = _with_bmi2("pdep", deposit_portably)


@inline
def nth_bit(bits: int, index: int) -> int:
    return lowest(deposit(1 << index, bits))


@inline
def all_if(condition: int) -> int:
    """A mask that stands in for a branch that would be mispredicted."""
    return -np.int64(condition)  # type: ignore[return-value]


@inline
def signed16(value: int) -> int:
    return value << 48 >> 48


@inline
def load(data: Array, at: int) -> int:
    """Eight little-endian bytes. Unsigned indices let LLVM merge them into one load."""
    word = 0
    for byte in range(8):
        word |= np.int64(data[np.uint64(at) + np.uint64(byte)]) << 8 * byte  # type: ignore[assignment]
    return word


overload(validity.popcount)(lambda bits: lambda bits: popcount(bits))
inline(validity.plane)
inline(validity.fault_words)


@inline
def fault_code(record: tuple[int, int, int, int]) -> int:
    """`validity.fault_codes` for one record."""
    occupied, low, high, labels = record
    faults = validity.fault_words(occupied, low, high, labels, validity.NTH, validity.FIRST)
    if faults[0] | faults[1] | faults[2] | faults[3] | faults[4] | faults[5]:
        for index in range(6):
            if faults[index]:
                return index + 1
    return 0
