"""The CPU as a device."""

from __future__ import annotations

from tensorweld._backends.cpu import host
from tensorweld._backends.cpu.runner import CpuRunner
from tensorweld._backends.cpu.tuning import TunedRunner
from tensorweld._graph.program import Program, Runner
from tensorweld._stages.normalise import normalise


def compile_program(program: Program, threads: int | None = None, tune: bool = False) -> Runner:
    target = host.processor().target(threads or host.usable_cores())
    return (TunedRunner if tune else CpuRunner)(normalise(program), target)
