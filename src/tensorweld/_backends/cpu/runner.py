"""Compile a program or take it from the cache, and load it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import llvmlite

from tensorweld._backends.cache import cached
from tensorweld._backends.cpu import host, memory, native
from tensorweld._backends.cpu.call import Call
from tensorweld._backends.cpu.compile import Compilation
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Bound, Report
from tensorweld._schedule.steps import Target
from tensorweld._stages.normalise import NormalProgram


class CpuRunner:
    def __init__(self, program: NormalProgram, target: Target, timed: bool = False) -> None:
        self._program, self._target, self._timed = program, target, timed
        self._separate = memory.SEPARATE
        self._symbols = program.symbols
        self._tables = [x.op.evaluate(x, [], {}) for x in program.tables]
        self._calls: dict[tuple[int, ...], Call] = {}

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

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        key = tuple([sizes[symbol] for symbol in self._symbols])
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) > 256:
                self._calls.clear()
            call = self._calls[key] = self._call(sizes, ())
        return call(arrays)

    def bound(self, sizes: Sizes, last: Sequence[Array]) -> Bound:
        return self._call(sizes, last).__call__

    def _call(self, sizes: Sizes, last: Sequence[Array]) -> Call:
        arrays, threads = [*last, *self._tables], self._target.threads
        return Call(self._program, self._library, sizes, arrays, threads, self._separate)

    def report(self, sizes: Sizes) -> Report:
        return self._compilation().report(sizes)

    @cached_property
    def _clocked(self) -> CpuRunner:
        return CpuRunner(self._program, self._target, timed=True)

    def with_donations_copied(self, arrays: Sequence[Array]) -> list[Array]:
        arrays = list(arrays)
        for _, donated in self._program.donations:
            original = arrays[donated]
            arrays[donated] = memory.allocate(original.shape, original.dtype)
            arrays[donated][...] = original
        return arrays

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        arrays = self.with_donations_copied(arrays)
        call = self._clocked._call(sizes, ())
        call(arrays)  # touches the memory
        call.shares()
        start = time.perf_counter()
        call(arrays)
        seconds = time.perf_counter() - start
        return [share * seconds for share in call.shares()]
