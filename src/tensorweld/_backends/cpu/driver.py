"""Generate the one function that runs a whole schedule, and the tasks that it hands to threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorweld._backends.cpu import frame as entries
from tensorweld._backends.cpu.host import Processor
from tensorweld._backends.cpu.kernels import Code, Likeness, code_of
from tensorweld._backends.cpu.memory import DATA_FIELD
from tensorweld._backends.cpu.render import Module, render
from tensorweld._core import dtypes
from tensorweld._core.index import Symbol, bounds, ceiling_divide, terms_of
from tensorweld._loops.cpu.values import VectorEmitter as Emitter
from tensorweld._loops.emitter import least
from tensorweld._loops.ir import Builder, Function, Register
from tensorweld._schedule.choices import WHOLE_CHUNK
from tensorweld._schedule.memory import Memory
from tensorweld._schedule.steps import (
    FRAME,
    HEED,
    ROUND_START,
    TASK,
    THREAD,
    TILE_START,
    Kernel,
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
from tensorweld._stages.normalise import NormalProgram


class Driver:
    """`run` gives 0, or one more than the number of the index check that failed.

    If a signal handler has stopped it, it gives something other than 0, and sets `STOP`.
    """

    def __init__(
        self,
        program: NormalProgram,
        lowered: Lowered,
        steps: Sequence[Step],
        memory: Memory,
        processor: Processor,
        timed: bool,
    ) -> None:
        self.module = Module(processor)
        self._lowered, self._memory, self._timed = lowered, memory, timed
        self._symbols = program.symbols
        arrays = dict.fromkeys([*lowered.inputs, *lowered.outputs])
        self._arrays = {buffer: n for n, buffer in enumerate(arrays)}
        self._clocks = {x: n for n, x in enumerate([*kernels_of(steps), *regions_of(steps)])}
        self._layout = entries.Frame(
            len(self._symbols), len(memory.slots), len(self._clocks) * timed
        )
        self._frame = Buffer("frame", dtypes.int64, (), "external")
        self._precious = set() if program.expendable else set(lowered.inputs)
        self._committed = False
        self.functions: dict[Kernel, tuple[str, Code]] = {}
        distinct: dict[Likeness, tuple[str, Code]] = {}
        for kernel in kernels_of(steps):
            if (likeness := Likeness.of(kernel)) not in distinct:
                code = code_of(likeness)
                distinct[likeness] = self.module.add(code.assembly, f"kernel{len(distinct)}"), code
            self.functions[kernel] = distinct[likeness]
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
        threaded = any(bounds(region.tiling.claims)[1] > 1 for region in regions_of(steps))
        values = [self._layout.slot_count, int(threaded), self._layout.clock_count]
        for n, value in enumerate(values):
            emitter.builder.store(answers, n, emitter.dim(value))
        room = emitter.builder.argument("room")
        with emitter.builder.when(room >= self._layout.slot_count):
            for n, slot in enumerate(self._memory.slots):
                place = entries.MEASURES + 2 * n
                emitter.builder.store(answers, place, emitter.dim(slot.bytes))
                emitter.builder.store(answers, place + 1, emitter.dim(int(slot.per_thread)))
        self.module.add(render(emitter.builder.function), "measure", exported=True)

    def _run(self, steps: Sequence[Step]) -> None:
        emitter = self._begin()
        builder, frame = emitter.builder, self._frame
        with builder.loop(self._layout.array(0), self._layout.array(len(self._arrays) + 1)) as n:
            data = builder.emit("peek", dtypes.int64, 1, builder.load(frame, n) + DATA_FIELD)
            builder.store(frame, n, data)
        builder.store(frame, entries.DUE, builder.constant(0))
        with self._clocked(builder, entries.TICKS):
            for step in steps:
                written = (kernel.stage.written for kernel in kernels_of([step]))
                if not (self._committed or all(map(self._precious.isdisjoint, written))):
                    self._committed = True
                    self._unless_stopped(builder, entries.COMMIT)
                if isinstance(step, Verify):
                    self._verify(emitter, step)
                elif isinstance(step, Rounds):
                    self._rounds(emitter, step)
                else:
                    self._launch(emitter, step, None)
        builder.effect("return", builder.load(frame, entries.STOP))
        self.module.add(render(builder.function), "run", exported=True)

    def _unless_stopped(self, builder: Builder, function: int, *arguments: Register) -> None:
        here = builder.pure("locate", dtypes.int64, 1, detail=self._frame)
        operands = here, *arguments, builder.load(self._frame, function)
        stop = builder.emit("call", dtypes.int64, 1, *operands, detail=(None, 1))
        with builder.when(stop.differs(0)):
            builder.effect("return", stop)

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
        rows, rounds = emitter.dim(step.rows), emitter.dim(ceiling_divide(step.rows, most))
        each = _ceiling(rows, (rounds > 0).choose(rounds, 1))  # a short last one would idle threads
        with builder.loop(0, rounds) as count:
            start = builder.known[ROUND_START] = count * each
            length = builder.known[step.length] = least(rows - start, each)
            builder.store(self._frame, entries.ROUND_START, start)
            builder.store(self._frame, entries.ROUND_LENGTH, length)
            for region in step.regions:
                self._launch(emitter, region, step.length)

    def _launch(self, emitter: Emitter, region: Region, round_length: Symbol | None) -> None:
        builder, frame = emitter.builder, self._frame
        code = render(self._task(region, round_length))
        name, claims = (
            self.module.add(code, f"task{len(self.module.sources)}"),
            region.tiling.claims,
        )
        here, zero = builder.pure("locate", dtypes.int64, 1, detail=frame), builder.constant(0)
        with self._clocked(builder, self._layout.clock(self._clocks[region])):
            if claims == 1:
                builder.effect("call", here, zero, zero, detail=(name, 1))
                return
            task = builder.pure("function", dtypes.int64, 1, detail=name)
            pool, launch = builder.load(frame, entries.POOL), builder.load(frame, entries.LAUNCH)
            builder.effect("call", pool, task, here, emitter.dim(claims), launch, detail=(None, 3))

    def _task(self, region: Region, round_length: Symbol | None) -> Function:
        emitter, tiling = self._begin(round_length), region.tiling
        builder = emitter.builder
        task, thread = builder.argument("task"), builder.argument("thread")
        owning = tiling.owning
        for place, owners in ((owning.row_class, owning.classes), (owning.piece, owning.pieces)):
            if owners > 1:
                builder.known[place] = builder.apply("modulo", task, owners)
                task = builder.apply("quotient", task, owners)
        builder.known[TASK], builder.known[THREAD] = task, thread
        builder.known[FRAME] = builder.pure("locate", dtypes.int64, 1, detail=self._frame)
        builder.known[HEED] = builder.load(self._frame, entries.HEED)
        for kernel in region.setup:
            self._call(emitter, kernel, region)
        first, end = (_first_row(emitter, tiling, number) for number in (task, task + 1))
        rows = least(emitter.dim(tiling.rows), end) - first
        tile = builder.constant(tiling.tile)
        tiles = _ceiling(rows, tile)
        if len(tiling.cuts) > 1:  # tasks differ in length, and so each evens out its own tiles
            tile = _ceiling(rows, (tiles > 0).choose(tiles, 1) * tiling.granule) * tiling.granule
        with builder.loop(0, tiles) as count:
            if not self._committed:
                self._unless_stopped(builder, entries.HEED, thread)
            builder.known[TILE_START] = builder.apply(
                "quotient", first + count * tile, tiling.granule
            )
            for symbol, weight in terms_of(tiling.length):
                builder.known[symbol] = builder.apply(
                    "quotient", least(rows - count * tile, tile), weight
                )
            for kernel in region.body:
                self._call(emitter, kernel, region)
        return builder.function

    def _call(self, emitter: Emitter, kernel: Kernel, region: Region) -> None:
        builder, (name, code) = emitter.builder, self.functions[kernel]
        buffers, thread, owning = kernel.buffers, builder.known[THREAD], region.tiling.owning
        pointers = []
        for buffer in (buffers[n] for n in code.pointers):
            address = self._address(builder, region.shelves.get(buffer, buffer), thread)
            if shelf := region.shelves.get(buffer):
                row = TILE_START.index * owning.classes + owning.row_class.index
                address += emitter.dim(row * shelf.shape[1] * shelf.dtype.itemsize)
            pointers.append(address)
        numbers = [builder.known[symbol] for symbol in code.arguments]
        with self._clocked(builder, self._layout.clock(self._clocks[kernel])):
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
        start = (arena + 63 & -64) + entry(slot)
        return start + entry(slot + 1) * thread if buffer.per_thread else start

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
