"""Which tables are worked through a slab of columns at a time, and which slabs are copied."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._core.index import Dim, known, total
from tensorweld._graph.node import Sizes
from tensorweld._schedule.access import loads_in
from tensorweld._schedule.apply.cpu.columns import ColumnsQuestion, SlabsQuestion
from tensorweld._schedule.choices import Columns, Slabs
from tensorweld._schedule.policy.costs import iterations, terms, usual
from tensorweld._schedule.policy.cpu.units import FEW_THREADS, LAST_CACHE, TABLE_SLAB_BYTES
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.expression import Buffer, Load, lookups
from tensorweld._stages.normalise import NormalProgram
from tensorweld._stages.stage import Stage

_LEAST_BYTES = 4 * LAST_CACHE  # of all such tables together; smaller ones are served by the caches
# Every thread has slabs of its own, of a few megabytes. Many threads take that much only where the
# whole gradient, which they then do without, is so many times as large as the least.
_FOR_MANY_THREADS = 4
_WAITING_BYTES = 512 << 20  # of activations, or else as much as the program's inputs take
_MOST_SLAB_BYTES = 4 * LAST_CACHE  # of which a batch usually touches a part only
_SLOTS_FOR_A_ROW = 8  # of a table, used or not; with fewer, a row is seldom met twice
_SLABS_FOR_A_THREAD = 2  # with fewer, an odd one out would leave the other threads waiting long
_READS_TO_COPY = 4  # of each element
_ROWS_TO_TRIM = 8192  # a batch uses nearly all of fewer


def choose_columns(question: ColumnsQuestion, target: CpuTarget) -> Columns:
    """Only when training, for a whole batch of activations must then wait between the regions."""
    fitting = [x for x in question.tables if _suits(x, question, target)]
    gradients = [x for x in fitting if _is_gradient(x, question)]
    widths = {x.shape[-1] for x in question.tables if _is_scattered(x, question)}
    chosen = gradients + [
        x for x in fitting if x.shape[-1] in widths and not _is_scattered(x, question)
    ]
    read = sum(usual(x.bytes) for x in chosen if x not in gradients)
    least = _LEAST_BYTES * (1 if target.threads <= FEW_THREADS else _FOR_MANY_THREADS)
    if max(read, sum(usual(x.bytes) for x in gradients)) < least:
        return Columns()
    return Columns(tuple(sorted(map(question.tables.index, chosen))))


def waiting_bytes(program: NormalProgram) -> Dim:
    """About how much of a batch's activations would wait between regions that go by columns."""
    scatters = (x.inputs for x in program.nodes if isinstance(x.op, ops.ScatterAdd))
    sides = ((ids, x) for _, ids, x in scatters if x.rank > ids.rank > 1)
    rows = {x.inputs[0] if isinstance(x.op, ops.Broadcast) else x for _, x in sides}
    return total(x.shape[0] * x.shape[-1] * x.dtype.itemsize for x in rows if x.rank > 1)


def is_too_much(waiting: int, program: NormalProgram, sizes: Sizes) -> bool:
    """Such a batch goes by rows, for which memory does not grow with it."""
    inputs = (known(x.type.size, sizes) * x.dtype.itemsize for x in program.inputs)
    return waiting > _WAITING_BYTES and waiting > sum(inputs)


def _suits(table: Buffer, question: ColumnsQuestion, target: CpuTarget) -> bool:
    users, width = list(question.users(table)), table.shape[-1]
    if not isinstance(width, int) or any(axis is None for _, axis in users):
        return False
    rows = usual(table.size) // width
    slots = sum(terms(stage) for stage, _ in users if _looks_up(stage, table)) // width
    slabs = width * table.dtype.itemsize // TABLE_SLAB_BYTES
    fits = rows * TABLE_SLAB_BYTES <= _MOST_SLAB_BYTES
    return (
        fits and slots >= _SLOTS_FOR_A_ROW * rows and slabs >= _SLABS_FOR_A_THREAD * target.threads
    )


def _looks_up(stage: Stage, table: Buffer) -> bool:
    return any(x.buffer is table and lookups(x.offset) for x in stage.accesses)


def _is_scattered(table: Buffer, question: ColumnsQuestion) -> bool:
    stores = (store for stage, _ in question.users(table) for store in stage.stores)
    return any(x.buffer is table and x.combine and lookups(x.offset) for x in stores)


def _is_gradient(table: Buffer, question: ColumnsQuestion) -> bool:
    """Whether it is used up a slab at a time. A norm of all of it would stand in the way."""
    owned = (x.owned_along(y) for stage, y in question.users(table) for x in stage.stores if y)
    return table.role == "scratch" and _is_scattered(table, question) and all(owned)


def choose_slabs(question: SlabsQuestion, target: CpuTarget) -> Slabs:
    """Pieces of rows that lie a power of two apart would crowd a few sets of every cache."""
    copied, trimmed = [], []
    for number, buffer in enumerate(question.buffers):
        reads = sum(
            _reads(stage, load)
            for (stage, _), load in question.reads(buffer)
            if lookups(load.offset)
        )
        size, large = usual(buffer.size), usual(buffer.bytes) > target.second_cache
        if large and reads >= _READS_TO_COPY * size and question.can_copy(buffer):
            copied.append(number)
        can_trim = question.can_trim(buffer, number in copied)
        if can_trim and size >= _ROWS_TO_TRIM * usual(buffer.shape[-1]):
            trimmed.append(number)
    staged = [n for n, member in enumerate(question.group.members) if question.repeated(member)]
    return Slabs(tuple(copied), tuple(trimmed), tuple(staged))


def _reads(stage: Stage, load: Load) -> int:
    sums = [iterations(x.axes) for x in stage.reductions if load in loads_in(x)]
    return iterations(stage.axes) * (sum(sums) or 1)
