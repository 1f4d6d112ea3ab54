"""Choose among a few schedules by timing them, where the user asks for that."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from tensorweld._backends.cache import cached
from tensorweld._backends.cpu.runner import CpuRunner
from tensorweld._core.dtypes import Array
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Report, Runner
from tensorweld._schedule.steps import Target
from tensorweld._stages.normalise import NormalProgram

# Factors on the cost model's rows in a tile and tasks for a thread. Its own choice comes first.
_CANDIDATES = ((1.0, 1), (0.5, 1), (2.0, 1), (1.0, 2))
_ROUNDS, _TURN_SECONDS = 7, 0.01
_MARGIN = 0.98  # a smaller gain is noise


class TunedRunner(Runner):
    """Times the candidates on its first call's arguments, and keeps the winner on disk."""

    def __init__(self, program: NormalProgram, target: Target) -> None:
        self._candidates = [
            CpuRunner(program, replace(target, tile_factor=tile, task_factor=tasks))
            for tile, tasks in _CANDIDATES
        ]
        self._chosen: CpuRunner | None = None

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        return self._runner(arrays, sizes)(arrays, sizes)

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        return (self._chosen or self._candidates[0]).profile(arrays, sizes)

    def report(self, sizes: Sizes) -> Report:
        return (self._chosen or self._candidates[0]).report(sizes)

    def _runner(self, arrays: Sequence[Array], sizes: Sizes) -> CpuRunner:
        if self._chosen is None:
            scales = sorted((symbol.name, size.bit_length()) for symbol, size in sizes.items())
            key = ("tuned", self._candidates[0].key, scales)
            (winner,) = cached(key, lambda: bytes([self._fastest(arrays, sizes)]))
            self._chosen = self._candidates[winner]
        return self._chosen

    def _fastest(self, arrays: Sequence[Array], sizes: Sizes) -> int:
        arrays = self._candidates[0].with_donations_copied(arrays)
        times: list[list[float]] = [[] for _ in self._candidates]
        for _ in range(_ROUNDS):
            for runner, found in zip(self._candidates, times, strict=True):
                runner(arrays, sizes)  # compiles, and fills the caches
                start, calls = time.perf_counter(), 0
                while not calls or time.perf_counter() - start < _TURN_SECONDS:
                    runner(arrays, sizes)
                    calls += 1
                found.append((time.perf_counter() - start) / calls)
        ratios = [statistics.median(a / b for a, b in zip(x, times[0], strict=True)) for x in times]
        return ratios.index(min(ratios)) if min(ratios) < _MARGIN else 0
