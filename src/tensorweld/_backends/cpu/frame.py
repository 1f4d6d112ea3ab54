"""The array of int64 through which Python and a compiled program talk."""

from __future__ import annotations

from typing import NamedTuple

POOL, LAUNCH, DISTANCE, ROUND_START, ROUND_LENGTH, TICKS, _FIXED = range(7)

# `measure` writes these, and then each slot's bytes and whether every thread has one.
SLOT_COUNT, USES_THREADS, KERNEL_COUNT, MEASURES = range(4)


class Frame(NamedTuple):
    """After the fixed entries come the sizes, the slots, the kernels' clocks and the arrays.

    A slot is an offset into the arena and a stride between threads. An array is the address of a
    NumPy object; the arena is the last of them.
    """

    symbol_count: int
    slot_count: int
    kernel_count: int

    def symbol(self, number: int) -> int:
        return _FIXED + number

    def slot(self, number: int) -> int:
        return self.symbol(self.symbol_count) + 2 * number

    def clock(self, number: int) -> int:
        return self.slot(self.slot_count) + number

    def array(self, number: int) -> int:
        return self.clock(self.kernel_count) + number
