"""The CPU as a device."""

from __future__ import annotations

from tensorweld._backends.cpu import host
from tensorweld._backends.cpu.tuning import TunableCpuRunner
from tensorweld._graph.program import Program, Runner
from tensorweld._stages.nested import prepared


def compile_program(program: Program, threads: int | None = None, seconds: float = 0) -> Runner:
    """`seconds` are those that a search for its schedule may take."""
    target = host.processor().target(threads or host.usable_cores())
    return TunableCpuRunner(prepared(program), target, seconds)
