"""Generate a running total: along each line in a register, or down a strip of lines in vectors."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld import _ops as ops
from tensorweld._core.index import ceiling_divide
from tensorweld._loops.cpu.values import VectorEmitter
from tensorweld._loops.emitter import least
from tensorweld._loops.ir import Builder, Function, Register
from tensorweld._schedule.steps import TILE_START, Routine

_VECTOR_BYTES = 32  # wider ones gain nothing, since memory is the limit


def generate_running(routine: Routine) -> Function:
    builder = Builder()
    dim, (_, length, width) = VectorEmitter(builder).dim, routine.shape
    *sources, result = routine.operands

    def following(total: Register, place: Register) -> Register:
        value = _step(routine.op, total, [builder.load(x, place, total.lanes) for x in sources])
        builder.store(result, place, value)
        return value

    def begin(place: Register) -> Register:
        builder.store(result, place, first := builder.load(sources[-1], place))
        return first

    with builder.when(dim(length) > 0), builder.loop(0, dim(routine.rows)) as number:
        row = dim(TILE_START.index) + number
        if width == 1:
            total = builder.cell(begin(start := row * dim(length)))
            with builder.loop(1, dim(length), unrolled=4) as position:
                total.set(following(total.get(), start + position))
            return builder.function
        strips, pitch = dim(ceiling_divide(width, routine.columns)), dim(width)
        line, strip = (builder.apply(name, row, strips) for name in ("quotient", "modulo"))
        start = line * dim(length) * pitch + strip * routine.columns
        count = least(pitch - strip * routine.columns, routine.columns)
        lanes = _VECTOR_BYTES // result.dtype.itemsize
        vectors = builder.apply("quotient", count, lanes)
        with builder.loop(0, count) as column:
            begin(start + column)
        with builder.loop(1, dim(length)) as position:
            for first, end, step in ((0, vectors, lanes), (vectors * lanes, count, 1)):
                with builder.loop(first, end) as column:
                    place = start + position * pitch + column * step
                    following(builder.load(result, place - pitch, step), place)
    return builder.function


def _step(op: object, total: Register, operands: Sequence[Register]) -> Register:
    if isinstance(op, ops.Recurrence):
        return total * operands[0] + operands[1]
    return total + operands[0] if isinstance(op, ops.RunningSum) else total * operands[0]
