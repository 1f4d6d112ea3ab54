"""The oracle: one NumPy call for each node, with nothing fused."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorweld._core import overwrites
from tensorweld._core.dtypes import Array
from tensorweld._core.index import known
from tensorweld._graph.body import Body, Call, Result, with_inner
from tensorweld._graph.node import Node, Sizes
from tensorweld._graph.program import Kernel, Program, Report, Runner
from tensorweld._graph.walk import ordered, use_counts


def evaluate(
    roots: Sequence[Node],
    given: Mapping[Node, Array],
    sizes: Sizes,
    seconds: dict[Node, float] | None = None,
) -> list[Array]:
    values: dict[Node, Any] = dict(given)
    uses = use_counts(roots)

    def apply(body: Body, arrays: Sequence[Array]) -> list[Array]:
        return evaluate(
            body.outputs, dict(zip(body.arguments, arrays, strict=True)), sizes, seconds
        )

    with np.errstate(all="ignore"):
        for node in ordered(roots, stop=given):
            if node in given:
                continue
            start, inputs = time.perf_counter(), [values[x] for x in node.inputs]
            if isinstance(node.op, Call):
                values[node] = node.op.run(inputs, sizes, apply)
            else:
                values[node] = np.asarray(node.op.evaluate(node, inputs, sizes))
                if seconds is not None:
                    seconds[node] = seconds.get(node, 0) + time.perf_counter() - start
            for x in node.inputs:
                uses[x] -= 1
                if not uses[x]:
                    del values[x]
    return [np.array(values[root], order="C") for root in roots]


class _Interpreter(Runner):
    def __init__(self, program: Program) -> None:
        self._program = program
        self._steps = [
            node
            for node in dict.fromkeys(with_inner(program.nodes))
            if node.inputs and not isinstance(node.op, Call | Result)
        ]

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        results = evaluate(self._program.outputs, self._given(arrays), sizes)
        if self._program.donations:
            overwrites.begin()
        for output, donated in self._program.donations:
            arrays[donated][...] = results[output]
            results[output] = arrays[donated]
        return results

    def _given(self, arrays: Sequence[Array]) -> dict[Node, Array]:
        return dict(zip(self._program.inputs, arrays, strict=True))

    def report(self, sizes: Sizes) -> Report:
        def size(node: Node) -> int:
            return known(node.type.size, sizes) * node.dtype.itemsize

        kernels = tuple(
            Kernel(
                name=node.op.name,
                formula=f"{node.type} = {node.op.label()}",
                schedule="NumPy",
                source="",
                operations=known(node.type.size, sizes),
                traffic=sum(map(size, [node, *node.inputs])),
            )
            for node in self._steps
        )
        return Report(kernels, sum(map(size, set(self._steps) - set(self._program.outputs))), 0)

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        seconds: dict[Node, float] = {}
        evaluate(self._program.outputs, self._given(arrays), sizes, seconds)
        return [seconds.get(node, 0) for node in self._steps]


def compile_program(program: Program, threads: int | None = None, seconds: float = 0) -> Runner:
    return _Interpreter(program)
