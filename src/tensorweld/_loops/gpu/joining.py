"""Join the partial sums of neighbouring threads."""

from __future__ import annotations

from functools import reduce

from tensorweld._loops.arithmetic import compute
from tensorweld._loops.gpu.builder import ThreadBuilder
from tensorweld._loops.ir import Register
from tensorweld._schedule.target import THREADS, WARP

_RADIX = 8  # partial sums that a thread joins between two barriers


def joined(
    builder: ThreadBuilder, value: Register, combine: str, lanes: int, with_barrier: bool
) -> Register:
    """The combination of `lanes` threads' values, which only the first is sure to have.

    `with_barrier`, all of them have made their loads before it goes on.
    """
    done = 1
    if builder.target.shuffles and value.dtype.itemsize >= 4 and not with_barrier:
        while done < min(lanes, WARP):
            other = builder.emit("exchange", value.dtype, 1, value, detail=done)
            value, done = compute(combine, value.dtype, value, other), 2 * done
    while done < lanes:
        width = min(done * _RADIX, lanes)
        value, done = _through_memory(builder, value, combine, done, width), width
    return value


def _through_memory(
    builder: ThreadBuilder, value: Register, combine: str, done: int, width: int
) -> Register:
    """Every `done`th thread has a sum. Afterwards every `width`th has that of them all."""
    partials, result = builder.shared("partials", value.dtype, THREADS), builder.cell(value)
    place, rest = builder.split(builder.thread, done)
    with builder.when(rest.equals(0)):
        builder.store(partials, place, value)
    builder.barrier()
    with builder.when(builder.split(builder.thread, width)[1].equals(0)):
        parts = [builder.load(partials, place + n) for n in range(width // done)]
        result.set(reduce(lambda x, y: compute(combine, x.dtype, x, y), parts))
    builder.barrier()
    return result.get()
