"""Run a program with loops or branches on a GPU. The host follows them, and launches the rest.

Values stay on the device. Only single numbers, such as a loop's condition, come back on the way.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from tensorweld import _ops as ops
from tensorweld._backends.gpu.device import Gpu
from tensorweld._backends.gpu.runner import GpuRunner, on_device
from tensorweld._control.calls import Loop
from tensorweld._control.drafts import Carry, LoopDraft, inner, opened
from tensorweld._control.pruning import Results, each_call
from tensorweld._core.dtypes import int32
from tensorweld._core.index import known
from tensorweld._core.overwrites import on_copies
from tensorweld._graph import walk
from tensorweld._graph.body import each_body
from tensorweld._graph.node import Node, Sizes, Type
from tensorweld._graph.program import Program, Report
from tensorweld._schedule.choices import Choices
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import Buffer
from tensorweld._stages.flow import Choose, Flow, Point, Repeat, Straight, Swap
from tensorweld._stages.nested import outline


def _counted(roots: Sequence[Node]) -> list[Node]:
    """Every scan reads and writes its rows by a counter, since a binding cannot start anywhere."""

    def change(call: Node, inputs: list[Node]) -> Results | None:
        if not isinstance(op := call.op, Loop) or op.length is None:
            return None
        loop, count = opened(call, inputs), inner(Type(int32, ()))
        assert isinstance(loop, LoopDraft)
        rows = {x: ops.Gather()(loop.constant(stack), count) for x, stack in loop.sequences.items()}
        loop.outputs = walk.replace(loop.outputs, rows)
        for row, type in zip(loop.rows, op.results[op.carries :], strict=True):
            update = ops.ScatterSet(distinct=True)(stack := inner(type), count, row)
            loop.carries.append(Carry(stack, ops.full_like(stack, 0), update))
        last = op.length - 1
        first = (
            ops.constant(last, int32)
            if isinstance(last, int)
            else ops.cast(ops.Size(last)(), int32)
        )
        following = ops.add(count, ops.constant(-1 if op.reverse else 1, int32))
        if rows or loop.rows:
            loop.carries.append(
                Carry(count, first if op.reverse else ops.constant(0, int32), following)
            )
        loop.rows = []
        return dict(enumerate(loop.close()))

    return each_call(each_body(roots, _counted), change)


class NestedRunner:
    """`given` holds the choices of all its straight stretches, which have a runner each."""

    def __init__(
        self, program: Program, gpu: Gpu, target: GpuTarget, given: Choices | None = None
    ) -> None:
        self._program, self._gpu = program, gpu
        self._outline = outline(replace(program, outputs=tuple(_counted(program.outputs))))
        straights = self._outline.straights
        self._runners = {x: GpuRunner(x.program, gpu, target, given) for x in straights}

    @property
    def stretches(self) -> list[GpuRunner]:
        return list(self._runners.values())

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> list[Any]:
        return self._run(arrays, sizes, None)

    def _run(
        self,
        arrays: Sequence[Any],
        sizes: Sizes,
        watch: Callable[[Straight, list[Any]], None] | None,
    ) -> list[Any]:
        steps, inputs, outputs = self._outline
        # What a loop reads is uploaded once, and not for each step.
        placed = [x if x.size == 1 else on_device(self._gpu, [x], ())[0] for x in arrays]
        values: dict[Buffer, Any] = dict(zip(inputs, placed, strict=True))
        precious = set(inputs)

        def straight(step: Straight) -> None:
            pairs = zip(step.inputs, step.program.inputs, strict=True)
            given = [_shaped(values[buffer], x.type.sized(sizes)) for buffer, x in pairs]
            if watch:
                watch(step, given)
            with on_copies() if precious.isdisjoint(step.outputs) else nullcontext():
                values.update(zip(step.outputs, self._runners[step](given, sizes), strict=True))

        def follow(steps: Sequence[Flow]) -> None:
            for step in steps:
                if isinstance(step, Straight):
                    straight(step)
                elif isinstance(step, Point):
                    values[step.pointer] = values.get(step.base)
                elif isinstance(step, Swap):
                    values[step.first], values[step.second] = values[step.second], None
                elif isinstance(step, Choose):
                    follow(step.branches[np.asarray(values[step.selector]).item()])
                else:
                    assert isinstance(step, Repeat)
                    for _ in trips(step):
                        follow(step.body)

        def trips(step: Repeat[Flow]) -> Any:
            if not isinstance(flag := step.limit, Buffer):
                return range(known(flag, sizes))
            return itertools.takewhile(lambda _: np.asarray(values[flag]).item(), itertools.count())

        follow(steps)
        for _, given in self._program.donations:
            if values[inputs[given]] is not arrays[given]:
                arrays[given][...] = values[inputs[given]]
                values[inputs[given]] = arrays[given]
        pairs = zip(outputs, self._program.outputs, strict=True)
        return [_shaped(values[buffer], x.type.sized(sizes), True) for buffer, x in pairs]

    def report(self, sizes: Sizes) -> Report:
        reports = [runner.report(sizes) for runner in self._runners.values()]
        passed = {x for step in self._runners for x in step.outputs if x.role == "scratch"}
        return Report(
            tuple(kernel for report in reports for kernel in report.kernels),
            max((x.scratch_bytes for x in reports), default=0)
            + sum(known(x.bytes, sizes) for x in passed),
            max((x.workspace_bytes for x in reports), default=0),
            choices=tuple(dict.fromkeys(line for report in reports for line in report.choices)),
        )

    def profile(self, arrays: Sequence[Any], sizes: Sizes) -> list[float]:
        with on_copies():
            return self.timed(arrays, sizes, True)[1]

    def timed(
        self, arrays: Sequence[Any], sizes: Sizes, with_clocks: bool
    ) -> tuple[float, list[float]]:
        """As for a `GpuRunner`, summed over the times that each stretch runs."""
        wholes = []
        seconds = {
            x: np.zeros(len(y.compilation.launches) * with_clocks) for x, y in self._runners.items()
        }

        def watch(step: Straight, given: list[Any]) -> None:
            copies = on_device(self._gpu, given, {n for _, n in step.program.donations})
            whole, clocks = self._runners[step].timed(copies, sizes, with_clocks)
            wholes.append(whole)
            seconds[step] += clocks

        # A loop's length may depend on what is donated, so every call starts from the same values.
        self._run(
            on_device(self._gpu, arrays, {n for _, n in self._program.donations}), sizes, watch
        )
        return sum(wholes), [float(x) for own in seconds.values() for x in own]


def _shaped(x: Any, shape: tuple[int, ...], is_result: bool = False) -> Any:
    """A kernel sees only an array's memory, so on the device only a result needs its shape."""
    if isinstance(x, np.ndarray):
        return x if x.shape == shape else x.reshape(shape)
    if is_result:
        x.shape, x.ndim = shape, len(shape)
    return x
