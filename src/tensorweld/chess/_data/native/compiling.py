"""Compiling with numba, and the bit operations as single instructions where the CPU has them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload, register_jitable

from .. import bitboards, marlin, monty, rules, validity  # noqa: F401  (they fill SHARED)
from ..bits import (
    SHARED,
    Function,
    Word,
    changed_if,
    deposit,
    extract,
    lowest,
    minus,
    popcount,
    selection,
    swap_bytes,
)
from ..records import CLOCK, FACTS, PLY, Array, Record
from .caching import ForgivingCache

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
leading_zeros = _unary(lambda builder, x: builder.ctlz(x, _DEFINED_AT_ZERO))
shift_right = _binary(lambda builder, x, count: builder.lshr(x, count))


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


def _stand_in(operation: Callable[..., Any], instruction: Callable[..., int]) -> None:
    """Where compiled code calls one of `bits`'s operations, have it use `instruction`."""
    register = overload(operation, jit_options={"forceinline": True, **OPTIONS})
    register(lambda *words: lambda *words: instruction(*words))


_stand_in(popcount, _unary(lambda builder, x: builder.ctpop(x)))
_stand_in(lowest, _unary(lambda builder, x: builder.cttz(x, _DEFINED_AT_ZERO)))
_stand_in(swap_bytes, _unary(lambda builder, x: builder.bswap(x)))
_stand_in(minus, _binary(lambda builder, x, y: builder.sub(x, y)))
_stand_in(selection, _unary(lambda builder, mask: mask))
_stand_in(extract, _with_bmi2("pext", extract_portably))
_stand_in(deposit, _with_bmi2("pdep", deposit_portably))
_stand_in(changed_if, inline(lambda wanted, change, words: change(words) if wanted else words))
for _function in SHARED:
    inline(_function)


@inline
def nth_bit(bits: int, index: int) -> Word:
    return lowest(deposit(1 << index, bits))


@inline
def all_if(condition: int) -> int:
    """A mask that stands in for a branch that would be mispredicted."""
    return -np.int64(condition)  # type: ignore[return-value]


@inline
def load(data: Array, at: int) -> int:
    """Eight little-endian bytes. Unsigned indices let LLVM merge them into one load."""
    word = 0
    for byte in range(8):
        word |= np.int64(data[np.uint64(at) + np.uint64(byte)]) << 8 * byte  # type: ignore[assignment]
    return word


@inline
def load_record(data: Array, at: int) -> Record:
    return load(data, at), load(data, at + 8), load(data, at + 16), load(data, at + 24)


@inline
def store(
    records: Array, details: Array, index: int, record: Record, ply: int, clock: int, facts: int
) -> None:
    row = np.uint64(index)
    records[row, 0], records[row, 1], records[row, 2], records[row, 3] = record
    details[PLY, row], details[CLOCK, row], details[FACTS, row] = ply, clock, facts


@inline
def fault_code(record: Record) -> int:
    """`validity.fault_codes` for one record."""
    occupied, low, high, labels = record
    faults = validity.fault_words(occupied, low, high, labels, validity.NTH, validity.FIRST)
    if faults[0] | faults[1] | faults[2] | faults[3] | faults[4] | faults[5]:
        for index in range(6):
            if faults[index]:
                return index + 1
    return 0
