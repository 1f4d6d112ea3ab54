"""Call loaded code at one setting of its sizes.

A kernel leaves the interpreter out of cache, where each step of Python takes several times as long.
So all that can be worked out beforehand is.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld._backends.cpu import interrupts, memory, pool
from tensorweld._backends.cpu.frame import (
    CLOCK_COUNT,
    COMMIT,
    DISTANCE,
    HEED,
    LAUNCH,
    MEASURES,
    POOL,
    SIGNALS,
    SLOT_COUNT,
    STOP,
    TICKS,
    USES_THREADS,
    Frame,
)
from tensorweld._backends.cpu.memory import borrow_arena, return_arena
from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.index import ceiling_divide
from tensorweld._graph.node import Sizes
from tensorweld._stages.normalise import NormalProgram

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_PAGE = 4096
_NOTHING = np.zeros(16, np.int64)  # stands in for empty arrays, whose address may be anything


class Call:
    """The `last` arrays follow the caller's, and then the `kept`, which a first call fills.

    `separate` is as `memory.SEPARATE`.
    """

    def __init__(
        self,
        program: NormalProgram,
        library: Any,
        sizes: Sizes,
        last: Sequence[Array],
        kept: Sequence[Array],
        threads: int,
        separate: bool,
    ) -> None:
        self._library, self._run = library, _RUN(library["run"])
        self._checks, self._sizes, self._last = program.checks, dict(sizes), (*last, *kept)
        self._unset = kept[0] if kept else None
        self._donations, donated = sorted(program.donations), dict(program.donations)
        outputs = [x for n, x in enumerate(program.outputs) if n not in donated]
        self._allocators = [memory.allocator(x.type.sized(sizes), x.dtype) for x in outputs]
        self._has_empty = any(0 in x.type.sized(sizes) for x in (*program.inputs, *outputs))
        self._separate = separate
        self._lay_out([sizes[symbol] for symbol in program.symbols], threads)
        count = len(program.inputs) + len(program.tables) + len(kept) + len(outputs) + 1
        self._fill, self._first = struct.Struct(f"{count}q").pack_into, 8 * len(self._template)
        self._template.extend([0] * count)
        self._frames: list[tuple[array[int], ctypes.c_void_p]] = []  # those that no thread has

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        results, arena = [*map(operator.call, self._allocators)], borrow_arena(self._arena)
        everything = [*arrays, *self._last, *results, arena]
        if self._has_empty:
            everything = [x if x.size else _NOTHING for x in everything]
        try:
            frame, address = held = self._frames.pop()
        except IndexError:
            frame = self._template[:]
            _, address = held = frame, ctypes.c_void_p(frame.buffer_info()[0])
        self._fill(frame, self._first, *map(id, everything))
        if self._separate:
            everything += self._separate_slots(frame, arena)
        workers = pool.pool_of(self._threads) if self._threads else None
        # While another thread has the workers, this one runs its own tasks.
        if workers and not workers.turn.locked():
            with workers.turn:
                frame[POOL] = workers.address
                failed = self._run(address)
        else:
            frame[POOL] = 0
            failed = self._run(address)
        if failed:
            if frame[STOP]:
                interrupts.raise_fetched(frame)
            raise self._checks[failed - 1].error(frame[DISTANCE], self._sizes)
        if (flag := self._unset) is not None:  # threads that raced wrote the same bytes
            flag[0], self._unset = 1, None
        return_arena(arena)
        self._frames.append(held)
        for output, donated in self._donations:
            results.insert(output, arrays[donated])
        return results

    def reset_clocks(self) -> None:
        for frame, _ in self._frames:
            for place in (TICKS, *range(self._layout.clock(0), self._layout.array(0))):
                frame[place] = 0

    def shares(self) -> list[float]:
        """The time on each clock, summed over threads, as a part of the whole calls' time."""
        frame, _ = self._frames[-1]
        clocks = frame[self._layout.clock(0) : self._layout.array(0)]
        return [ticks / max(frame[TICKS], 1) for ticks in clocks]

    def _lay_out(self, symbols: list[int], threads: int) -> None:
        """Ask the code how much memory it needs, and write the part of a frame that stays."""
        frame = self._template = array("q", [0] * Frame(0, 0, 0).symbol(0) + symbols)
        answers = self._measure(self._measure(0)[SLOT_COUNT])
        self._layout = Frame(len(symbols), answers[SLOT_COUNT], answers[CLOCK_COUNT])
        sizes, private = answers[MEASURES::2], answers[MEASURES + 1 :: 2]
        unit = 1 if self._separate else 128
        steps = [ceiling_divide(max(size, 8), unit) * unit for size in sizes]
        # Each thread has its buffers on pages of its own: processors read ahead within a page, and
        # would take lines from the thread that is writing them.
        block = ceiling_divide(sum(itertools.compress(steps, private)), _PAGE) * _PAGE + _PAGE
        ends = [block * threads * any(private), 0]  # of the shared buffers, and of the first block
        self._slots: list[int] = []
        for step, own in zip(steps, private, strict=True):
            frame.extend([ends[own], own * (step if self._separate else block)])
            self._slots.append(step * (threads if own else 1))
            ends[own] += step
        frame.extend([0] * self._layout.clock_count)
        frame[LAUNCH], frame[HEED], frame[COMMIT], frame[SIGNALS] = pool.entries()
        self._threads = threads if threads > 1 and answers[USES_THREADS] else None
        self._arena = 64 if self._separate else ends[0] + 64

    def _measure(self, slots: int) -> array[int]:
        answers = array("q", [0] * (MEASURES + 2 * slots))
        addresses = (part.buffer_info()[0] for part in (self._template, answers))
        _MEASURE(self._library["measure"])(*addresses, slots)
        return answers

    def _separate_slots(self, frame: array[int], arena: Array) -> list[Array]:
        blocks = [memory.allocate((size,), dtypes.uint8) for size in self._slots]
        for n, block in enumerate(blocks):
            frame[self._layout.slot(n)] = block.ctypes.data - (arena.ctypes.data + 63 & -64)
        return blocks
