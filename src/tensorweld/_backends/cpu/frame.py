"""The array of int64 through which Python and a compiled program talk."""

from __future__ import annotations

from typing import NamedTuple

POOL, LAUNCH, DISTANCE, ROUND_START, ROUND_LENGTH, REGION, TICKS = range(7)
# The two functions and the state of `interrupts`; whether a call is to stop, and when it next
# looks; and the type, value and traceback of what stopped it.
HEED, COMMIT, SIGNALS, STOP, DUE, RAISED = range(7, 13)
_FIXED = RAISED + 3

# `measure` writes these, and then each slot's bytes and whether every thread has one.
SLOT_COUNT, USES_THREADS, CLOCK_COUNT, MEASURES = range(4)


class Frame(NamedTuple):
    """After the fixed entries come the sizes, the slots, the clocks and the arrays.

    A slot is an offset into the arena and a stride between threads. Code that is timed has a clock
    for each kernel, and then for each region. An array is the address of a NumPy object; the arena
    is the last of them.
    """

    symbol_count: int
    slot_count: int
    clock_count: int

    def symbol(self, number: int) -> int:
        return _FIXED + number

    def slot(self, number: int) -> int:
        return self.symbol(self.symbol_count) + 2 * number

    def clock(self, number: int) -> int:
        return self.slot(self.slot_count) + number

    def array(self, number: int) -> int:
        return self.clock(self.clock_count) + number
