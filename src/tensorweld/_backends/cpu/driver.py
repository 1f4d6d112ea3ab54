"""Lay a schedule out as a table, with the functions that walk it.

A record begins with its function and its own length, and ends with the records that it runs. Like
steps have one function, so the code grows with a program's distinct parts and not with its length.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from tensorweld._backends.cpu import frame as entries
from tensorweld._backends.cpu.host import Processor
from tensorweld._backends.cpu.kernels import Code, Likeness, code_of
from tensorweld._backends.cpu.render import Module, Word, render
from tensorweld._backends.cpu.tight import Surroundings, tight_loop
from tensorweld._backends.cpu.walkers import WORD, Pointer, Walkers
from tensorweld._core.index import Dim, bounds
from tensorweld._loops.ir import Function
from tensorweld._schedule.apply.cpu.nesting import Scheduled
from tensorweld._schedule.memory import Memory
from tensorweld._schedule.policy.cpu.loops import is_tight
from tensorweld._schedule.steps import (
    Kernel,
    Length,
    Region,
    Rounds,
    Step,
    Verify,
    kernels_of,
    regions_of,
)
from tensorweld._stages.expression import Buffer
from tensorweld._stages.flow import Choose, Point, Repeat, Swap
from tensorweld._stages.normalise import NormalProgram

Record = list[Word]


class Driver:
    """`run` gives 0, or one more than the number of the index check that failed.

    If a signal handler has stopped it, it gives something other than 0, and sets `STOP`.
    The frame of `embedded` code holds addresses of data, and none of its functions is exported.
    """

    def __init__(
        self,
        program: NormalProgram,
        scheduled: Scheduled,
        memory: Memory,
        processor: Processor,
        timed: bool,
        embedded: bool,
    ) -> None:
        self.module = Module(processor)
        self._scheduled, self.memory = scheduled, memory
        steps, arrays = scheduled.steps, scheduled.arrays
        self._arrays = {buffer: n for n, buffer in enumerate(arrays)}
        self._clocks = {x: n for n, x in enumerate([*kernels_of(steps), *regions_of(steps)])}
        counts = len(program.symbols), len(memory.slots), len(self._clocks) * timed
        self.layout = entries.Frame(*counts)
        self._walkers = Walkers(self.layout, program.symbols, len(arrays), timed)
        self._names: dict[Hashable, str] = {}
        self.functions: dict[Kernel, tuple[str, Code]] = {}
        distinct: dict[Likeness, tuple[str, Code]] = {}
        for kernel in kernels_of(steps):
            if (likeness := Likeness.of(kernel)) not in distinct:
                code = code_of(likeness, processor.instructions)
                distinct[likeness] = self.module.add(code.assembly, f"kernel{len(distinct)}"), code
            self.functions[kernel] = distinct[likeness]
        records = self._steps(steps, set() if program.expendable else set(scheduled.inputs))
        self.module.add_table("steps", [word for record in records for word in record])
        run = self._walkers.run("steps", len(records), of_objects=not embedded)
        self.module.add(render(run), "run", exported=not embedded)
        if not embedded:
            self._measure(steps)

    def _function(self, generate: Callable[..., Function], *settings: Any) -> str:
        key = (generate.__name__, settings)
        if key not in self._names:
            name = f"{generate.__name__}{len(self._names)}"
            self._names[key] = self.module.add(render(generate(*settings)), name)
        return self._names[key]

    def _steps(self, steps: Sequence[Step], precious: set[Buffer]) -> list[Record]:
        """A call can be stopped until something `precious` is about to be overwritten."""
        records = []
        for step in steps:
            written = (x for kernel in kernels_of([step]) for x in kernel.stage.written)
            if precious and not precious.isdisjoint(map(self._home, written)):
                records.append(_record(self._function(self._walkers.commit), ()))
                precious = set()
            if isinstance(step, Verify):
                check = self._scheduled.checks[step.number][0]
                settings = step.buffer.dtype, check.span, check.total
                name = self._function(self._walkers.verify, *settings)
                records.append(_record(name, (self._entry(step.buffer), step.number + 1)))
            elif isinstance(step, Rounds):
                records += [self._region(step.first, None)] if step.first else []
                name = self._function(self._walkers.rounds, step.rows, step.length)
                inner = [self._region(region, step.length) for region in step.regions]
                records.append(_record(name, (len(inner),), inner))
            elif isinstance(step, Region):
                records.append(self._region(step, None))
            else:
                records.append(self._control(step))
        return records

    def _control(self, step: Point | Swap | Repeat[Step] | Choose[Step]) -> Record:
        walkers = self._walkers
        if isinstance(step, Point):
            name = self._function(walkers.point, self._in_arena(step.base), step.offset)
            return _record(name, (self._entry(step.pointer), self._entry(step.base)))
        if isinstance(step, Swap):
            places = self._entry(step.first), self._entry(step.second)
            return _record(self._function(walkers.swap), places)
        if isinstance(step, Choose):
            name = self._function(walkers.choose, self._in_arena(step.selector))
            branches = [self._repeat(Repeat(1, branch)) for branch in step.branches]
            return _record(name, (self._entry(step.selector),), branches)
        if walkers.timed or not is_tight(step):
            return self._repeat(step)
        around = Surroundings(walkers, self.functions, self._scheduled.checks, self._place)
        name = f"tight{len(self.module.sources)}"
        return _record(self.module.add(render(tight_loop(step, around)), name), ())

    def _repeat(self, step: Repeat[Step]) -> Record:
        walkers = self._walkers
        inner, limit = self._steps(step.body, set()), step.limit
        if not isinstance(limit, Buffer):
            return _record(self._function(walkers.repeat, limit, False), (0, len(inner)), inner)
        name = self._function(walkers.repeat, None, self._in_arena(limit))
        return _record(name, (self._entry(limit), len(inner)), inner)

    def _region(self, region: Region, round_length: Length | None) -> Record:
        tiling, walkers = region.tiling, self._walkers
        task = self._function(walkers.task, tiling, round_length, bool(region.setup))
        name = self._function(walkers.launch, task, tiling.claims, round_length)
        calls = [self._call(x, region, round_length) for x in (*region.setup, *region.body)]
        clock = self.layout.clock(self._clocks[region])
        return _record(name, (clock, len(region.setup), len(region.body)), calls)

    def _call(self, kernel: Kernel, region: Region, round_length: Length | None) -> Record:
        (name, code), used = self.functions[kernel], kernel.buffers
        buffers = [region.shelves.get(used[n], used[n]) for n in code.pointers]
        pointers = tuple(
            Pointer(self._in_arena(x), x.per_thread, 0 if x is used[n] else _row_bytes(x))
            for n, x in zip(code.pointers, buffers, strict=True)
        )
        settings = pointers, code.arguments, region.tiling.owning, round_length
        clock = self.layout.clock(self._clocks[kernel])
        fields: list[Word] = [name, clock, *map(self._entry, buffers)]
        return _record(self._function(self._walkers.call, *settings), fields)

    def _home(self, buffer: Buffer) -> Buffer:
        return self._scheduled.homes.get(buffer, buffer)

    def _place(self, buffer: Buffer) -> tuple[int, bool]:
        return self._entry(buffer), self._in_arena(buffer)

    def _in_arena(self, buffer: Buffer) -> bool:
        return self._home(buffer).role != "external"

    def _entry(self, buffer: Buffer) -> int:
        """Where in the frame its array or its slot stands."""
        buffer = self._home(buffer)
        if buffer in self._arrays:
            return self.layout.array(self._arrays[buffer])
        return self.layout.slot(self.memory.slot_of[buffer])

    def _measure(self, steps: Sequence[Step]) -> None:
        alike: dict[tuple[Dim, bool], list[int]] = defaultdict(list)
        for number, slot in enumerate(self.memory.slots):
            alike[slot.bytes, slot.per_thread].append(number)
        self.module.add_table("slots", [number for some in alike.values() for number in some])
        threaded = any(bounds(region.tiling.claims)[1] > 1 for region in regions_of(steps))
        runs = [(*kind, len(numbers)) for kind, numbers in alike.items()]
        self.module.add(render(self._walkers.measure("slots", runs, threaded)), "measure", True)


def _record(function: str, fields: Sequence[Word], inner: Iterable[Record] = ()) -> Record:
    rest = [*fields, *(word for record in inner for word in record)]
    return [function, WORD * (2 + len(rest)), *rest]


def _row_bytes(shelf: Buffer) -> Dim:
    return shelf.shape[1] * shelf.dtype.itemsize
