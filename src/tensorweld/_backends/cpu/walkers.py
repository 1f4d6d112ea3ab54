"""Generate the functions that walk the driver's table, and the tasks that they hand to threads.

Each takes the frame and a record, whose fields follow its function and its length:

    verify      the check's entry in the frame, and what to return if it has failed
    rounds      how many regions follow
    launch      its clock, and how many calls follow: for each task, and then for each tile
    call        a kernel, its clock, and each buffer's entry in the frame
    point       the entries of a pointer, and of the buffer into which it is to point
    swap        the entries of two pointers
    repeat      the entry of its condition if it has one, and how many steps follow
    choose      the entry of its selector; a `repeat` of one trip follows for each branch

A step's function returns 0 to go on.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorweld._backends.cpu import frame as entries
from tensorweld._backends.cpu.memory import DATA_FIELD
from tensorweld._core.dtypes import DType, int32, int64, uint8, uint64
from tensorweld._core.index import LARGEST, Dim, Symbol, ceiling_divide, terms_of
from tensorweld._loops.cpu.values import VectorEmitter
from tensorweld._loops.emitter import least
from tensorweld._loops.ir import Builder, Function, Register
from tensorweld._schedule.choices import WHOLE_CHUNK
from tensorweld._schedule.steps import (
    FRAME,
    HEED,
    ROUND_START,
    TASK,
    THREAD,
    TILE_START,
    Length,
    Owning,
    Tiling,
)
from tensorweld._stages.expression import Buffer

WORD = 8
_QUIET_TRIPS = 1024  # after so many a loop heeds signals, in case its body has no kernel that would
_FRAME = Buffer("frame", int64, (), "external")
_PLACES = ("task", "thread", "piece", "class", "start", "length")  # what a task tells its calls


class Pointer(NamedTuple):
    """How a kernel's pointer follows from its entry in the frame."""

    in_arena: bool
    per_thread: bool
    shelf_row: Dim  # bytes, or 0 if it is not on a shelf


class Body:
    """One function in the making."""

    def __init__(self, walkers: Walkers, round_length: Length | None = None) -> None:
        self.builder, self.walkers = Builder(), walkers
        self.builder.use(_FRAME)
        self.dim = VectorEmitter(self.builder).dim
        self.here = self.builder.pure("locate", int64, 1, detail=_FRAME)
        places = {symbol: walkers.layout.symbol(n) for n, symbol in enumerate(walkers.symbols)}
        if round_length:
            places |= {ROUND_START: entries.ROUND_START, round_length: entries.ROUND_LENGTH}
        self.builder.known.update({symbol: self.entry(n) for symbol, n in places.items()})

    def entry(self, place: Register | int) -> Register:
        return self.builder.load(_FRAME, place)

    def set_entry(self, place: Register | int, value: Register) -> None:
        self.builder.store(_FRAME, place, value)

    def word(self, address: Register, number: Register | int = 0) -> Register:
        return self.builder.emit("peek", int64, 1, address + WORD * number)

    def field(self, record: Register, number: int) -> Register:
        return self.word(record, 2 + number)

    def in_arena(self, place: Register) -> Register:
        arena = self.entry(self.walkers.layout.array(self.walkers.array_count))
        return (arena + 63 & -64) + self.entry(place)

    def address(self, place: Register, in_arena: bool) -> Register:
        return self.in_arena(place) if in_arena else self.entry(place)

    def call(self, function: Register, *arguments: Register) -> Register:
        return self.builder.emit("call", int64, 1, self.here, *arguments, function, detail=1)

    def return_unless_zero(self, status: Register) -> None:
        with self.builder.when(status.differs(0)):
            self.builder.effect("return", status)

    def verify(self, furthest: Register, span: Dim, total: Dim, status: Register) -> None:
        distance = furthest.to(uint64)
        with self.builder.when((distance >= self.dim(span).to(uint64)) & (self.dim(total) > 0)):
            self.set_entry(entries.DISTANCE, distance.to(int64))
            self.builder.effect("return", status)

    def heed_now_and_then(self, trips: Register) -> None:
        with self.builder.when((trips + 1 & _QUIET_TRIPS - 1).equals(0)):
            self.return_unless_zero(self.call(self.entry(entries.HEED), self.builder.constant(0)))

    def walk(self, first: Register, count: Register | int, *places: Register) -> Register:
        """Run `count` records, and give the address of the next."""
        cursor = self.builder.cell(first)
        with self.builder.loop(0, count):
            record = cursor.get()
            self.return_unless_zero(self.call(self.word(record), record, *places))
            cursor.set(record + self.word(record, 1))
        return cursor.get()

    @contextmanager
    def clocked(self, place: Register) -> Iterator[None]:
        start = self.builder.emit("clock", int64, 1) if self.walkers.timed else None
        yield
        if start:
            ticks = self.builder.emit("clock", int64, 1) - start
            self.builder.effect("tally", place, ticks, detail=_FRAME)


class Walkers(NamedTuple):
    layout: entries.Frame
    symbols: Sequence[Symbol]
    array_count: int
    timed: bool

    def run(self, table: str, count: int, of_objects: bool) -> Function:
        body = Body(self)
        builder, arrays = body.builder, (0, self.array_count + 1)
        if of_objects:
            with builder.loop(*map(self.layout.array, arrays)) as place:
                builder.store(_FRAME, place, body.word(body.entry(place) + DATA_FIELD))
        builder.store(_FRAME, entries.DUE, builder.constant(0))
        with body.clocked(builder.constant(entries.TICKS)):
            body.walk(builder.pure("global", int64, 1, detail=table), count)
        return builder.function

    def measure(
        self, table: str, runs: Sequence[tuple[Dim, bool, int]], threaded: bool
    ) -> Function:
        """`table` has the slots' numbers in `runs`: their bytes, if per thread, and how many."""
        body, answers = Body(self), Buffer("answers", int64, (), "external")
        builder, layout = body.builder, self.layout
        for n, value in enumerate([layout.slot_count, int(threaded), layout.clock_count]):
            builder.store(answers, n, builder.constant(value))
        numbers, first = builder.pure("global", int64, 1, detail=table), 0
        with builder.when(builder.argument("room") >= layout.slot_count):
            for size, per_thread, count in runs:
                with builder.loop(first, first := first + count) as position:
                    place = entries.MEASURES + 2 * body.word(numbers, position)
                    builder.store(answers, place, body.dim(size))
                    builder.store(answers, place + 1, builder.constant(per_thread))
        return builder.function

    def commit(self) -> Function:
        body = Body(self)
        body.builder.argument("record")
        body.return_unless_zero(body.call(body.entry(entries.COMMIT)))
        return body.builder.function

    def verify(self, dtype: DType, span: Dim, total: Dim) -> Function:
        body = Body(self)
        builder, record = body.builder, body.builder.argument("record")
        furthest = builder.emit("peek", dtype, 1, body.in_arena(body.field(record, 0)))
        body.verify(furthest, span, total, body.field(record, 1))
        return builder.function

    def point(self, in_arena: bool, offset: Dim) -> Function:
        body = Body(self)
        record = body.builder.argument("record")
        address = body.address(body.field(record, 1), in_arena) + body.dim(offset)
        body.builder.store(_FRAME, body.field(record, 0), address)
        return body.builder.function

    def swap(self) -> Function:
        body = Body(self)
        places = [body.field(body.builder.argument("record"), n) for n in range(2)]
        for place, address in zip(places[::-1], [*map(body.entry, places)], strict=True):
            body.builder.store(_FRAME, place, address)
        return body.builder.function

    def repeat(self, trips: Dim | None, in_arena: bool) -> Function:
        body = Body(self)
        builder, record = body.builder, body.builder.argument("record")
        with builder.loop(0, LARGEST if trips is None else body.dim(trips)) as number:
            if trips is None:
                flag = builder.emit("peek", uint8, 1, body.address(body.field(record, 0), in_arena))
                with builder.when(flag.equals(0)):
                    builder.effect("leave")
            body.heed_now_and_then(number)
            body.walk(record + WORD * 4, body.field(record, 1))
        return builder.function

    def choose(self, in_arena: bool) -> Function:
        body = Body(self)
        builder, record = body.builder, body.builder.argument("record")
        selector = builder.emit("peek", int32, 1, body.address(body.field(record, 0), in_arena))
        cursor = builder.cell(record + WORD * 3)
        with builder.loop(0, selector):
            cursor.set(cursor.get() + body.word(cursor.get(), 1))
        body.walk(cursor.get(), 1)
        return builder.function

    def rounds(self, count: Dim, length: Length) -> Function:
        body = Body(self)
        builder, record = body.builder, body.builder.argument("record")
        rows, rounds = body.dim(count), body.dim(ceiling_divide(count, length.high))
        each = _ceiling(rows, (rounds > 0).choose(rounds, 1))  # a short last one would idle threads
        with builder.loop(0, rounds) as number:
            builder.store(_FRAME, entries.ROUND_START, number * each)
            builder.store(_FRAME, entries.ROUND_LENGTH, least(rows - number * each, each))
            body.walk(record + WORD * 3, body.field(record, 0))
        return builder.function

    def launch(self, task: str, claims: Dim, round_length: Length | None) -> Function:
        body = Body(self, round_length)
        builder, record = body.builder, body.builder.argument("record")
        builder.store(_FRAME, entries.REGION, record)
        function, zero = builder.pure("global", int64, 1, detail=task), builder.constant(0)
        with body.clocked(body.field(record, 0)):
            if claims == 1:
                body.call(function, zero, zero)
            else:
                operands = body.entry(entries.POOL), function, body.here, body.dim(claims)
                builder.effect("call", *operands, body.entry(entries.LAUNCH), detail=3)
        builder.effect("return", body.entry(entries.STOP))
        return builder.function

    def task(self, tiling: Tiling, round_length: Length | None, has_setup: bool) -> Function:
        body = Body(self, round_length)
        builder, owning, record = body.builder, tiling.owning, body.entry(entries.REGION)
        claim, thread = builder.argument("claim"), builder.argument("thread")
        task, owner = _divided(claim, owning.owners)
        places, zero = (task, thread, *_divided(owner, owning.classes)), builder.constant(0)
        calls = record + WORD * 5
        if has_setup:
            calls = body.walk(calls, body.field(record, 1), *places, zero, zero)
        first, end = (_first_row(body, tiling, number) for number in (task, task + 1))
        rows = least(body.dim(tiling.rows), end) - first
        tile = builder.constant(tiling.tile)
        tiles = _ceiling(rows, tile)
        if len(tiling.cuts) > 1:  # tasks differ in length, and so each evens out its own tiles
            tile = _ceiling(rows, (tiles > 0).choose(tiles, 1) * tiling.granule) * tiling.granule
        unit = max((weight for _, weight in terms_of(tiling.length)), default=1)
        with builder.loop(0, tiles) as number:
            body.return_unless_zero(body.call(body.entry(entries.HEED), thread))
            start = _divided(first + number * tile, tiling.granule)[0]
            length = _divided(least(rows - number * tile, tile), unit)[0]
            body.walk(calls, body.field(record, 2), *places, start, length)
        return builder.function

    def call(
        self,
        pointers: Sequence[Pointer],
        arguments: Sequence[Hashable],
        owning: Owning,
        round_length: Length | None,
    ) -> Function:
        body = Body(self, round_length)
        builder, record = body.builder, body.builder.argument("record")
        task, thread, piece, row_class, start, length = map(builder.argument, _PLACES)
        known = builder.known
        known |= {TASK: task, THREAD: thread, TILE_START: start, FRAME: body.here}
        known |= {owning.piece: piece, owning.row_class: row_class, HEED: body.entry(entries.HEED)}
        addresses = []
        for number, pointer in enumerate(pointers):
            place = body.field(record, 2 + number)
            address = body.address(place, pointer.in_arena)
            if pointer.per_thread:
                address += body.entry(place + 1) * thread
            if pointer.shelf_row != 0:
                address += (start * owning.classes + row_class) * body.dim(pointer.shelf_row)
            addresses.append(address)
        numbers = [
            length if isinstance(x, Length) and x not in known else known[x] for x in arguments
        ]
        with body.clocked(body.field(record, 1)):
            operands = *addresses, *numbers, body.field(record, 0)
            status = builder.emit("call", int64, 1, *operands, detail=len(addresses))
        builder.effect("return", status)
        return builder.function


def _first_row(body: Body, tiling: Tiling, task: Register) -> Register:
    chunk, (number, piece) = body.dim(tiling.chunk), _divided(task, len(tiling.cuts))
    cut = body.builder.constant(0)
    for position, place in enumerate(tiling.cuts):
        cut = piece.equals(position).choose(place, cut)
    return number * chunk + _ceiling(chunk * cut, WHOLE_CHUNK * tiling.granule) * tiling.granule


def _divided(dividend: Register, divisor: int) -> tuple[Register, Register]:
    apply = dividend.builder.apply
    return apply("quotient", dividend, divisor), apply("modulo", dividend, divisor)


def _ceiling(dividend: Register, divisor: Register | int) -> Register:
    return dividend.builder.apply("quotient", dividend + divisor - 1, divisor)
