"""Load a compiled program, and call it."""

from __future__ import annotations

import ctypes
import operator
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite
import numpy as np

from tensorweld._backends.cache import cached
from tensorweld._backends.cpu import frame as entries
from tensorweld._backends.cpu import host, memory, native, pool
from tensorweld._backends.cpu.compile import Compilation
from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Report
from tensorweld._schedule.steps import Target
from tensorweld._stages.normalise import NormalProgram

_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_NOTHING = np.zeros(16, np.int64)  # stands in for empty arrays, whose address may be anything


class _Call(NamedTuple):
    """What is the same for every call with the same sizes."""

    frame: array[int]
    layout: entries.Frame
    allocators: list[Callable[[], Array]]  # one for each result
    slots: list[int]
    arena: int
    threaded: bool
    has_empty: bool


class CpuRunner:
    def __init__(self, program: NormalProgram, target: Target, timed: bool = False) -> None:
        self._program, self._target, self._timed = program, target, timed
        self._separate = memory.SEPARATE
        self._symbols = program.symbols
        self._tables = [x.op.evaluate(x, [], {}) for x in program.tables]
        self._donations = sorted(program.donations)
        self._calls: dict[tuple[int, ...], _Call] = {}

    def _compilation(self) -> Compilation:
        return Compilation(self._program, host.processor(), self._target, not self._separate)

    @property
    def key(self) -> object:
        """All that the code depends on, besides the compiler's source."""
        settings = (self._target, self._timed, self._separate, memory.DATA_FIELD)
        return self._program.fingerprint(), host.processor(), settings, llvmlite.__version__

    @cached_property
    def _library(self) -> Any:
        processor = host.processor()

        def make() -> bytes:
            text = self._compilation().driver(self._timed).module.text()
            return bytes(native.machine_code(text, processor))

        return native.load(cached(self.key, make), ["run", "measure"])

    @cached_property
    def _run(self) -> Any:
        return _RUN(self._library["run"])

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        return self._execute(arrays, sizes)[0]

    def _execute(self, arrays: Sequence[Array], sizes: Sizes) -> tuple[list[Array], array[int]]:
        key = tuple([sizes[symbol] for symbol in self._symbols]) if self._symbols else ()
        call = self._calls.get(key) or self._prepare(key, sizes)
        results = [*map(operator.call, call.allocators)]
        arena = memory.borrow_arena(call.arena)
        everything = [*arrays, *self._tables, *results, arena]
        if call.has_empty:
            everything = [x if x.size else _NOTHING for x in everything]
        frame = call.frame + array("q", map(id, everything))
        if self._separate:
            everything += _separate_slots(call, frame, arena)
        workers = pool.pool_of(self._target.threads) if call.threaded else None
        # While another thread has the workers, this one runs its own tasks.
        if workers and not workers.turn.locked():
            with workers.turn:
                frame[entries.POOL] = workers.address
                failed = self._run(frame.buffer_info()[0])
        else:
            failed = self._run(frame.buffer_info()[0])
        memory.return_arena(arena)
        if failed:
            raise self._program.checks[failed - 1].error(frame[entries.DISTANCE], sizes)
        for output, donated in self._donations:
            results.insert(output, arrays[donated])
        return results, frame

    def _prepare(self, key: tuple[int, ...], sizes: Sizes) -> _Call:
        program, threads = self._program, self._target.threads
        donated = dict(self._donations)
        outputs = [
            (x.type.sized(sizes), x.dtype)
            for n, x in enumerate(program.outputs)
            if n not in donated
        ]
        frame = array("q", [0] * entries.Frame(0, 0, 0).symbol(0) + list(key))
        answers = self._measure(frame, 0)
        answers = self._measure(frame, answers[entries.SLOT_COUNT])
        layout = entries.Frame(len(key), answers[entries.SLOT_COUNT], answers[entries.KERNEL_COUNT])
        slots, end = [], 0
        for n in range(entries.MEASURES, len(answers), 2):
            size, per_thread = max(answers[n], 8), answers[n + 1]
            step = size if self._separate else -(-size // 128) * 128
            frame.extend([end, step * per_thread])
            slots.append(step * (threads if per_thread else 1))
            end += slots[-1]
        frame.extend([0] * layout.kernel_count)
        if answers[entries.USES_THREADS]:
            frame[entries.LAUNCH] = pool.library()["launch"]
        threaded = threads > 1 and bool(answers[entries.USES_THREADS])
        has_empty = any(0 in x.type.sized(sizes) for x in (*program.inputs, *program.outputs))
        arena = 64 if self._separate else end + 64
        if len(self._calls) > 256:
            self._calls.clear()
        allocators = [memory.allocator(*output) for output in outputs]
        call = _Call(frame, layout, allocators, slots, arena, threaded, has_empty)
        self._calls[key] = call
        return call

    def _measure(self, frame: array[int], slots: int) -> array[int]:
        answers = array("q", [0] * (entries.MEASURES + 2 * slots))
        _MEASURE(self._library["measure"])(frame.buffer_info()[0], answers.buffer_info()[0], slots)
        return answers

    def report(self, sizes: Sizes) -> Report:
        return self._compilation().report(sizes)

    @cached_property
    def _clocked(self) -> CpuRunner:
        return CpuRunner(self._program, self._target, timed=True)

    def with_donations_copied(self, arrays: Sequence[Array]) -> list[Array]:
        arrays = list(arrays)
        for _, donated in self._donations:
            original = arrays[donated]
            arrays[donated] = memory.allocate(original.shape, original.dtype)
            arrays[donated][...] = original
        return arrays

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        arrays = self.with_donations_copied(arrays)
        self._clocked(arrays, sizes)  # compiles, and touches the memory
        start = time.perf_counter()
        _, frame = self._clocked._execute(arrays, sizes)
        tick = (time.perf_counter() - start) / max(frame[entries.TICKS], 1)
        layout = self._clocked._calls[tuple(sizes[symbol] for symbol in self._symbols)].layout
        return [frame[layout.clock(n)] * tick for n in range(layout.kernel_count)]


def _separate_slots(call: _Call, frame: array[int], arena: Array) -> list[Array]:
    blocks = [memory.allocate((size,), dtypes.uint8) for size in call.slots]
    for n, block in enumerate(blocks):
        frame[call.layout.slot(n)] = block.ctypes.data - (arena.ctypes.data + 63 & -64)
    return blocks
