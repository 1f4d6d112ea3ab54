"""Generate the one function that runs a whole schedule, and the tasks that it hands to threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorweld._backends.cpu import frame as entries
from tensorweld._backends.cpu.host import Processor
from tensorweld._backends.cpu.memory import DATA_FIELD
from tensorweld._backends.cpu.render import Module
from tensorweld._core import dtypes
from tensorweld._core.index import Symbol, bounds, ceiling_divide, terms_of
from tensorweld._loops.cpu.lists import generate_listing
from tensorweld._loops.cpu.nests import generate_nest
from tensorweld._loops.cpu.values import Emitter
from tensorweld._loops.ir import Builder, Function, Register
from tensorweld._schedule.memory import Memory
from tensorweld._schedule.steps import (
    ROUND_START,
    TASK,
    TILE_START,
    WHOLE_CHUNK,
    Kernel,
    Nest,
    Region,
    Rounds,
    Step,
    Tiling,
    Verify,
    kernels_of,
    regions_of,
)
from tensorweld._stages.expression import Buffer
from tensorweld._stages.lower import Lowered


class Driver:
    """`run` gives 0, or one more than the number of the index check that failed."""

    def __init__(
        self,
        lowered: Lowered,
        symbols: Sequence[Symbol],
        steps: Sequence[Step],
        memory: Memory,
        processor: Processor,
        timed: bool,
    ) -> None:
        self.module = Module(processor)
        self._lowered, self._symbols, self._memory, self._timed = lowered, symbols, memory, timed
        arrays = dict.fromkeys([*lowered.inputs, *lowered.outputs])
        self._arrays = {buffer: n for n, buffer in enumerate(arrays)}
        self._numbers = {kernel: n for n, kernel in enumerate(kernels_of(steps))}
        self._layout = entries.Frame(len(symbols), len(memory.slots), len(self._numbers) * timed)
        self._frame = Buffer("frame", dtypes.int64, (), "external")
        self.functions: dict[Kernel, tuple[str, Function]] = {}
        for kernel, number in self._numbers.items():
            code = generate_nest(kernel) if isinstance(kernel, Nest) else generate_listing(kernel)
            self.functions[kernel] = self.module.add(code, f"kernel{number}"), code
        self._run(steps)
        self._measure(steps)

    def _begin(self, round_length: Symbol | None = None) -> Emitter:
        builder = Builder()
        builder.use(self._frame)
        places = {symbol: self._layout.symbol(n) for n, symbol in enumerate(self._symbols)}
        if round_length:
            places |= {ROUND_START: entries.ROUND_START, round_length: entries.ROUND_LENGTH}
        for symbol, place in places.items():
            builder.known[symbol] = builder.load(self._frame, place)
        return Emitter(builder)

    def _measure(self, steps: Sequence[Step]) -> None:
        emitter = self._begin()
        answers = Buffer("answers", dtypes.int64, (), "external")
        threaded = any(bounds(region.tiling.tasks)[1] > 1 for region in regions_of(steps))
        values = [self._layout.slot_count, int(threaded), self._layout.kernel_count]
        for n, value in enumerate(values):
            emitter.builder.store(answers, n, emitter.dim(value))
        room = emitter.builder.argument("room")
        with emitter.builder.when(room >= self._layout.slot_count):
            for n, slot in enumerate(self._memory.slots):
                place = entries.MEASURES + 2 * n
                emitter.builder.store(answers, place, emitter.dim(slot.bytes))
                emitter.builder.store(answers, place + 1, emitter.dim(int(slot.per_thread)))
        self.module.add(emitter.builder.function, "measure", exported=True)

    def _run(self, steps: Sequence[Step]) -> None:
        emitter = self._begin()
        builder, frame = emitter.builder, self._frame
        with builder.loop(self._layout.array(0), self._layout.array(len(self._arrays) + 1)) as n:
            data = builder.emit("peek", dtypes.int64, 1, builder.load(frame, n) + DATA_FIELD)
            builder.store(frame, n, data)
        with self._clocked(builder, entries.TICKS):
            for step in steps:
                if isinstance(step, Verify):
                    self._verify(emitter, step)
                elif isinstance(step, Rounds):
                    self._rounds(emitter, step)
                else:
                    self._launch(emitter, step, None)
        self.module.add(builder.function, "run", exported=True)

    def _verify(self, emitter: Emitter, step: Verify) -> None:
        builder, check = emitter.builder, self._lowered.checks[step.number][0]
        address = self._address(builder, step.buffer, builder.constant(0))
        distance = builder.emit("peek", step.buffer.dtype, 1, address).to(dtypes.uint64)
        outside = distance >= emitter.dim(check.span).to(dtypes.uint64)
        with builder.when(outside & (emitter.dim(check.total) > 0)):
            builder.store(self._frame, entries.DISTANCE, distance.to(dtypes.int64))
            builder.effect("return", builder.constant(step.number + 1))

    def _rounds(self, emitter: Emitter, step: Rounds) -> None:
        builder, most = emitter.builder, step.length.high
        if step.first:
            self._launch(emitter, step.first, None)
        with builder.loop(0, emitter.dim(ceiling_divide(step.rows, most))) as count:
            start = builder.known[ROUND_START] = count * most
            length = builder.known[step.length] = _least(emitter.dim(step.rows) - start, most)
            builder.store(self._frame, entries.ROUND_START, start)
            builder.store(self._frame, entries.ROUND_LENGTH, length)
            for region in step.regions:
                self._launch(emitter, region, step.length)

    def _launch(self, emitter: Emitter, region: Region, round_length: Symbol | None) -> None:
        builder, frame = emitter.builder, self._frame
        name = self.module.add(self._task(region, round_length), f"task{len(self.module.sources)}")
        here, zero = builder.pure("locate", dtypes.int64, 1, detail=frame), builder.constant(0)
        if region.tiling.tasks == 1:
            builder.effect("call", here, zero, zero, detail=(name, 1))
            return
        task = builder.pure("function", dtypes.int64, 1, detail=name)
        pool, launch = builder.load(frame, entries.POOL), builder.load(frame, entries.LAUNCH)
        builder.effect(
            "call", pool, task, here, emitter.dim(region.tiling.tasks), launch, detail=(None, 3)
        )

    def _task(self, region: Region, round_length: Symbol | None) -> Function:
        emitter, tiling = self._begin(round_length), region.tiling
        builder = emitter.builder
        task = builder.known[TASK] = builder.argument("task")
        thread = builder.argument("thread")
        for kernel in region.setup:
            self._call(emitter, kernel, thread)
        first, end = (_first_row(emitter, tiling, number) for number in (task, task + 1))
        rows = _least(emitter.dim(tiling.rows), end) - first
        tile = builder.constant(tiling.tile)
        tiles = _ceiling(rows, tile)
        if len(tiling.cuts) > 1:  # tasks differ in length, and so each evens out its own tiles
            tile = _ceiling(rows, (tiles > 0).choose(tiles, 1) * tiling.granule) * tiling.granule
        with builder.loop(0, tiles) as count:
            builder.known[TILE_START] = builder.apply(
                "quotient", first + count * tile, tiling.granule
            )
            for symbol, weight in terms_of(tiling.length):
                builder.known[symbol] = builder.apply(
                    "quotient", _least(rows - count * tile, tile), weight
                )
            for kernel in region.body:
                self._call(emitter, kernel, thread)
        return builder.function

    def _call(self, emitter: Emitter, kernel: Kernel, thread: Register) -> None:
        builder, (name, code) = emitter.builder, self.functions[kernel]
        pointers = [self._address(builder, buffer, thread) for buffer in code.buffers]
        numbers = [builder.known[symbol] for symbol in code.arguments]
        with self._clocked(builder, self._layout.clock(self._numbers[kernel])):
            builder.effect("call", *pointers, *numbers, detail=(name, len(pointers)))

    def _address(self, builder: Builder, buffer: Buffer, thread: Register) -> Register:
        def entry(place: int) -> Register:
            """Loaded once, since LLVM takes long to find out that no kernel changes it."""
            return builder.pure(
                "load", dtypes.int64, 1, builder.constant(place), detail=self._frame
            )

        if buffer in self._arrays:
            return entry(self._layout.array(self._arrays[buffer]))
        arena = entry(self._layout.array(len(self._arrays)))
        slot = self._layout.slot(self._memory.slot_of[buffer])
        return (arena + 63 & -64) + entry(slot) + entry(slot + 1) * thread

    @contextmanager
    def _clocked(self, builder: Builder, entry: int) -> Iterator[None]:
        start = builder.emit("clock", dtypes.int64, 1) if self._timed else None
        yield
        if start:
            ticks = builder.emit("clock", dtypes.int64, 1) - start
            builder.effect("tally", builder.constant(entry), ticks, detail=self._frame)


def _first_row(emitter: Emitter, tiling: Tiling, task: Register) -> Register:
    builder, chunk, pieces = emitter.builder, emitter.dim(tiling.chunk), len(tiling.cuts)
    piece, cut = builder.apply("modulo", task, pieces), builder.constant(0)
    for number, place in enumerate(tiling.cuts):
        cut = piece.equals(number).choose(place, cut)
    within = _ceiling(chunk * cut, WHOLE_CHUNK * tiling.granule) * tiling.granule
    return builder.apply("quotient", task, pieces) * chunk + within


def _ceiling(dividend: Register, divisor: Register | int) -> Register:
    return dividend.builder.apply("quotient", dividend + divisor - 1, divisor)


def _least(first: Register, second: Register | int) -> Register:
    return (first < second).choose(first, second)
