"""An object file that needs no Python. Its entry fills in the frame that `call` makes otherwise.

The caller's scratch holds the frame, and then the arena. Pointers are taken as integers, which
every 64-bit calling convention passes alike.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorweld._backends.cpu import frame as entries
from tensorweld._backends.cpu import native
from tensorweld._backends.cpu.driver import Driver
from tensorweld._backends.cpu.host import Processor
from tensorweld._backends.cpu.render import render
from tensorweld._backends.cpu.runner import CpuRunner
from tensorweld._backends.cpu.walkers import WORD
from tensorweld._core.dtypes import Array, int64
from tensorweld._core.garbage import collector_paused
from tensorweld._core.index import Dim, Symbol, bounds, ceiling_divide
from tensorweld._core.progress import working
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Program
from tensorweld._loops.cpu.values import VectorEmitter
from tensorweld._loops.ir import Builder, Function, Register
from tensorweld._stages.expression import Buffer
from tensorweld._stages.nested import prepared

MISFIT = -1  # what a call returns if its run-time sizes are not allowed
_LINE, _SLOT_UNIT = 64, 128


class Interface(NamedTuple):
    """`stored` are the values of the program's last inputs. No entry of `margins` is negative."""

    name: str
    sizes: Sizes  # in the order of the arguments, with usual values
    stored: Sequence[Array]
    margins: Sequence[Dim]


def object_code(program: Program, interface: Interface, processor: Processor) -> bytes:
    with working("compiling"), collector_paused():
        runner = CpuRunner(prepared(program), processor.target(1)).fitting(interface.sizes)
        driver = runner.compilation().driver(processor, embedded=True)
        module, entry = driver.module, _Entry(driver, runner, interface)
        for name, function in entry.helpers().items():
            module.sources[name] = f"define internal i64 @{name}{render(function).text}"
        # C's names have no dots, so nothing of ours can be in the way of the user's.
        defined = re.compile(rf"@({interface.name}(?:_scratch_bytes)?)(?![\w.])")
        parts = [defined.sub(r"@\1.own", module.text())]
        parts.append(f"define i64 @{interface.name}{render(entry.outer()).text}")
        parts.append(f"define i64 @{interface.name}_scratch_bytes{render(entry.bytes()).text}")
        parts.append(f"@entry.nothing = internal constant [{2 * _LINE} x i8] zeroinitializer")
        parts += (_constant(f"entry.stored{n}", x) for n, x in enumerate(entry.stored) if x.size)
        return bytes(native.machine_code("\n".join(parts), processor, relocatable=True))


def _constant(name: str, array: Array) -> str:
    text = array.tobytes().hex("\\")
    return f'@{name} = internal constant [{array.nbytes} x i8] c"\\{text}", align {_LINE}'


class _Entry:
    def __init__(self, driver: Driver, runner: CpuRunner, interface: Interface) -> None:
        self.program, self.layout, self.interface = runner.program, driver.layout, interface
        self.stored = [*interface.stored, *runner.tables]
        self.given = self.program.inputs[: len(self.program.inputs) - len(interface.stored)]
        self.slots = [
            ceiling_divide(slot.bytes + 1, _SLOT_UNIT) * _SLOT_UNIT for slot in driver.memory.slots
        ]
        self.arena = self.layout.array(
            len(self.given) + len(self.stored) + len(self.program.outputs)
        )

    def helpers(self) -> dict[str, Function]:
        return {"entry.inner": self._inner(), "entry.launch": _launch(), "entry.heed": _heed()}

    def _sized(self, builder: Builder) -> Callable[[Dim], Register]:
        builder.known.update({x: builder.argument(x) for x in self.interface.sizes})
        return VectorEmitter(builder).dim

    def _pointers(self, builder: Builder) -> list[Register]:
        return [builder.argument(n) for n in range(len(self.given) + len(self.program.outputs))]

    def bytes(self) -> Function:
        builder = Builder()
        dim = self._sized(builder)
        fixed = builder.constant(WORD * (self.arena + 1) + 3 * _LINE)
        builder.effect("return", sum(map(dim, self.slots), fixed))
        return builder.function

    def outer(self) -> Function:
        builder = Builder()
        frame = builder.argument("scratch") + (_LINE - 1) & -_LINE
        sizes: list[Symbol] = [*self.interface.sizes]
        operands = frame, *map(builder.argument, sizes), *self._pointers(builder)
        inner = _global(builder, "entry.inner")
        builder.effect("return", builder.emit("call", int64, 1, *operands, inner, detail=1))
        return builder.function

    def _inner(self) -> Function:
        builder, layout = Builder(), self.layout
        frame = builder.use(Buffer("frame", int64, (), "external"))
        dim, pointers = self._sized(builder), self._pointers(builder)
        for margin in [
            *map(builder.argument, self.interface.sizes),
            *map(dim, self.interface.margins),
        ]:
            with builder.when(margin < 0):
                builder.effect("return", builder.constant(MISFIT))
        with builder.loop(0, self.arena) as place:
            builder.store(frame, place, builder.constant(0))
        builder.store(frame, entries.LAUNCH, _global(builder, "entry.launch"))
        builder.store(frame, entries.HEED, _global(builder, "entry.heed"))
        for number, symbol in enumerate(self.program.symbols):
            builder.store(frame, layout.symbol(number), builder.argument(symbol))
        offset = builder.constant(0)
        for number, size in enumerate(self.slots):
            builder.store(frame, layout.slot(number), offset)
            offset += dim(size)
        # An empty array may be a null pointer, and kernels may read the first element of any.
        nothing = _global(builder, "entry.nothing")
        for number, x in enumerate([*self.given, *self.program.outputs]):
            if bounds(x.type.size)[0] <= 0:
                pointers[number] = (dim(x.type.size) > 0).choose(pointers[number], nothing)
        pointers[len(self.given) : len(self.given)] = (
            _global(builder, f"entry.stored{n}") if x.size else nothing
            for n, x in enumerate(self.stored)
        )
        here = builder.pure("locate", int64, 1, detail=frame)
        for number, pointer in enumerate([*pointers, here + WORD * (self.arena + 1)]):
            builder.store(frame, layout.array(number), pointer)
        run = _global(builder, "run")
        builder.effect("return", builder.emit("call", int64, 1, here, run, detail=1))
        return builder.function


def _global(builder: Builder, name: str) -> Register:
    return builder.pure("global", int64, 1, detail=name)


def _launch() -> Function:
    """In place of the pool's: the caller does every task."""
    builder = Builder()
    _, task, frame, claims = map(builder.argument, ("pool", "task", "frame", "claims"))
    with builder.loop(0, claims) as claim:
        builder.effect("call", frame, claim, builder.constant(0), task, detail=1)
    return builder.function


def _heed() -> Function:
    """Nothing ever stops a call."""
    builder = Builder()
    builder.argument("frame")
    builder.argument("thread")
    return builder.function
