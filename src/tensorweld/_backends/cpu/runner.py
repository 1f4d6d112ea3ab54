"""Compile one schedule of a program or take it from the cache, and load it."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite
import numpy as np

from tensorweld._backends.cache import cached
from tensorweld._backends.cpu import host, memory, native
from tensorweld._backends.cpu.call import Call
from tensorweld._backends.cpu.compile import Compilation
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array, uint8
from tensorweld._core.garbage import collector_paused
from tensorweld._core.index import Dim, known
from tensorweld._core.overwrites import on_copies
from tensorweld._core.progress import working
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Bound, Report
from tensorweld._schedule.choices import Choices, Columns
from tensorweld._schedule.policy.cpu import columns
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.normalise import NormalProgram


class Loaded(NamedTuple):
    choices: str
    library: Any
    kept: Sequence[Array]


def kept_arrays(sizes: Sequence[int]) -> list[Array]:
    """For the packs that outlast a call. The first tells whether they have been made."""
    if not sizes:
        return []
    return [np.zeros(1, np.int32), *(memory.allocate((n,), uint8) for n in sizes[1:])]


def machine_code(compilation: Compilation, timed: bool) -> bytes:
    processor = host.processor()
    with working("generating kernels"):
        text = compilation.driver(processor, timed).module.text()
    with working("making machine code"):
        return bytes(native.machine_code(text, processor))


class CpuRunner:
    """What `given` leaves open is chosen by the cost model."""

    def __init__(
        self,
        program: NormalProgram,
        target: CpuTarget,
        given: Choices | None = None,
        timed: bool = False,
    ) -> None:
        self.program, self.target, self.given, self._timed = program, target, given, timed
        self._separate = memory.SEPARATE
        self._symbols = program.symbols
        self._calls: dict[tuple[int, ...], Call] = {}

    def compilation(self) -> Compilation:
        with working("scheduling"):
            return Compilation(self.program, self.target, self.given, None, not self._separate)

    @property
    def key(self) -> object:
        """All that the code depends on, besides the compiler's source."""
        given = self.given and self.given.to_json()
        settings = (self.target, given, self._timed, self._separate, memory.DATA_FIELD)
        return self.program.fingerprint(), host.processor(), settings, llvmlite.__version__

    @cached_property
    def tables(self) -> list[Array]:
        return [x.op.evaluate(x, [], {}) for x in self.program.tables]

    @cached_property
    def _loaded(self) -> Loaded:
        def make() -> bytes:
            with working("compiling"), collector_paused():
                compilation = self.compilation()
                code = machine_code(compilation, self._timed)
            return f"{compilation.choices.to_json()}\n{compilation.kept}\n".encode() + code

        choices, kept, code = cached(self.key, make).split(b"\n", 2)
        library = native.load(code, ["run", "measure"])
        return Loaded(choices.decode(), library, kept_arrays(json.loads(kept)))

    @property
    def choices(self) -> str:
        return self._loaded.choices

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        key = tuple([sizes[symbol] for symbol in self._symbols])
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) > 256:
                self._calls.clear()
            call = self._calls[key] = self.call(self._loaded, sizes)
        return call(arrays)

    def bound(self, sizes: Sizes, last: Sequence[Array]) -> Bound:
        return self.call(self._loaded, sizes, last).__call__

    def call(
        self, loaded: Loaded, sizes: Sizes, last: Sequence[Array] = (), workers: int | None = None
    ) -> Call:
        """Of any schedule of this program. Fewer `workers` give the same bits."""
        arrays, workers = [*last, *self.tables], workers or self.target.threads
        return Call(
            self.program, loaded.library, sizes, arrays, loaded.kept, workers, self._separate
        )

    def report(self, sizes: Sizes) -> Report:
        return self.compilation().report(host.processor(), sizes)

    def fitting(self, sizes: Sizes) -> CpuRunner:
        """This schedule, or `by_rows` if it would keep too much of a batch of these sizes."""
        waiting = self._waiting != 0 and known(self._waiting, sizes)
        too_much = waiting and columns.is_too_much(waiting, self.program, sizes)
        return self.by_rows if too_much else self

    @cached_property
    def _waiting(self) -> Dim:
        return columns.waiting_bytes(self.program)

    @cached_property
    def by_rows(self) -> CpuRunner:
        """The same, but that no table is worked through by columns."""
        choices = self.compilation().choices
        sites = [site for site, x in choices.by_site.items() if isinstance(x, Columns) and x.tables]
        if not sites:
            return self
        given = Choices(choices.target, dict.fromkeys(sites, Columns()))
        return CpuRunner(self.program, self.target, given)

    @cached_property
    def _clocked(self) -> CpuRunner:
        return CpuRunner(self.program, self.target, self.given, timed=True)

    def with_donations_copied(self, arrays: Sequence[Array]) -> list[Array]:
        arrays = list(arrays)
        for _, donated in self.program.donations:
            arrays[donated] = memory.aligned_copy(arrays[donated], arrays[donated].dtype)
        return arrays

    @property
    def workers(self) -> int:
        """For timing: a thread that waits for a core would count that as its kernel's time."""
        return min(self.target.threads, host.usable_cores())

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        arrays = self.with_donations_copied(arrays)
        call = self.call(self._clocked._loaded, sizes, workers=self.workers)
        with on_copies():
            call(arrays)  # touches the memory
            return timed_call(call, arrays)[1]


def timed_call(call: Call, arrays: Sequence[Array]) -> tuple[float, list[float]]:
    """The seconds of one call, and those on each of its clocks, summed over threads."""
    call.reset_clocks()
    start = time.perf_counter()
    call(arrays)
    seconds = time.perf_counter() - start
    return seconds, [share * seconds for share in call.shares()]
