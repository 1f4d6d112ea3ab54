"""Write a loop of tiny kernels as one function, since walking a table would take longer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tensorweld._backends.cpu import frame as entries
from tensorweld._backends.cpu.kernels import Code
from tensorweld._backends.cpu.walkers import Body, Walkers
from tensorweld._core.dtypes import int32, int64, uint8
from tensorweld._core.index import LARGEST, terms_of
from tensorweld._loops.ir import Function, Register
from tensorweld._schedule.steps import FRAME, HEED, Kernel, Length, Local, Region, Step, Verify
from tensorweld._stages.expression import Buffer
from tensorweld._stages.flow import Choose, Point, Repeat, Swap, flattened
from tensorweld._stages.normalise import Check


class Surroundings(NamedTuple):
    walkers: Walkers
    functions: Mapping[Kernel, tuple[str, Code]]
    checks: Sequence[tuple[Check, Buffer]]
    place: Callable[[Buffer], tuple[int, bool]]  # its entry, and whether that is in the arena


def tight_loop(loop: Repeat[Step], around: Surroundings) -> Function:
    return _Writer(loop, around).body.builder.function


class _Writer:
    def __init__(self, loop: Repeat[Step], around: Surroundings) -> None:
        self.body, self.around = Body(around.walkers), around
        self.builder = builder = self.body.builder
        builder.argument("record")
        places = {around.place(x): None for step in flattened([loop]) for x in _buffers(step)}
        self.addresses = {
            x: builder.cell(self.body.address(builder.constant(x), y)) for x, y in places
        }
        self.trips = builder.cell(builder.constant(0))
        self.steps([loop])
        for step in (x for x in flattened([loop]) if isinstance(x, Swap)):
            for pointer in (step.first, step.second):  # the carry is read afterwards
                self.body.set_entry(around.place(pointer)[0], self.address(pointer))

    def address(self, buffer: Buffer) -> Register:
        return self.addresses[self.around.place(buffer)[0]].get()

    def point(self, pointer: Buffer, address: Register) -> None:
        self.addresses[self.around.place(pointer)[0]].set(address)

    def steps(self, steps: Sequence[Step]) -> None:
        body, builder = self.body, self.builder
        for step in steps:
            if isinstance(step, Point):
                self.point(step.pointer, self.address(step.base) + body.dim(step.offset))
            elif isinstance(step, Swap):
                first, second = self.address(step.first), self.address(step.second)
                self.point(step.first, second)
                self.point(step.second, first)
            elif isinstance(step, Repeat):
                self.repeat(step)
            elif isinstance(step, Choose):
                selector = builder.emit("peek", int32, 1, self.address(step.selector))
                for number, branch in enumerate(step.branches):
                    with builder.when(selector.equals(number)):
                        self.steps(branch)
            elif isinstance(step, Verify):
                check, status = (
                    self.around.checks[step.number][0],
                    builder.constant(step.number + 1),
                )
                found = builder.emit("peek", step.buffer.dtype, 1, self.address(step.buffer))
                body.verify(found, check.span, check.total, status)
            else:
                assert isinstance(step, Region)
                for kernel in step.body:
                    self.call(kernel, step)

    def repeat(self, loop: Repeat[Step]) -> None:
        builder, limit = self.builder, loop.limit
        with builder.loop(0, LARGEST if isinstance(limit, Buffer) else self.body.dim(limit)):
            if isinstance(limit, Buffer):
                with builder.when(builder.emit("peek", uint8, 1, self.address(limit)).equals(0)):
                    builder.effect("leave")
            self.body.heed_now_and_then(trips := self.trips.get())
            self.trips.set(trips + 1)
            self.steps(loop.body)

    def call(self, kernel: Kernel, region: Region) -> None:
        (name, code), body, tiling = self.around.functions[kernel], self.body, region.tiling
        unit = max((weight for _, weight in terms_of(tiling.length)), default=1)

        def number(symbol: object) -> Register:
            if symbol in (FRAME, HEED):
                return body.here if symbol is FRAME else body.entry(entries.HEED)
            if isinstance(symbol, Length):
                return body.dim(tiling.rows // unit)
            # The first thread does the first task, from its first row.
            return (
                self.builder.constant(0)
                if isinstance(symbol, Local)
                else body.builder.known[symbol]
            )

        pointers = [self.address(kernel.buffers[n]) for n in code.pointers]
        operands = *pointers, *map(number, code.arguments)
        status = self.builder.emit("inline", int64, 1, *operands, detail=(name, len(pointers)))
        body.return_unless_zero(status)


def _buffers(step: Step) -> list[Buffer]:
    if isinstance(step, Region):
        return [buffer for kernel in step.body for buffer in kernel.buffers]
    return [x for x in vars(step).values() if isinstance(x, Buffer)]
