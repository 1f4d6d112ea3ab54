"""Which tables are worked through a slab of columns at a time, and which slabs are copied."""

from __future__ import annotations

from tensorweld._schedule.access import loads_in
from tensorweld._schedule.apply.cpu.columns import ColumnsQuestion, SlabsQuestion
from tensorweld._schedule.choices import Columns, Slabs
from tensorweld._schedule.policy.costs import iterations, terms, usual
from tensorweld._schedule.policy.cpu.units import LAST_CACHE, TABLE_SLAB_BYTES
from tensorweld._schedule.target import CpuTarget
from tensorweld._stages.expression import Buffer, Load, lookups
from tensorweld._stages.stage import Stage

_LEAST_BYTES = 4 * LAST_CACHE  # of all such tables together; smaller ones are served by the caches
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
    if max(read, sum(usual(x.bytes) for x in gradients)) < _LEAST_BYTES:
        return Columns()
    return Columns(tuple(sorted(map(question.tables.index, chosen))))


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
    sums = [iterations(total.axes) for total in stage.reductions if load in loads_in(total)]
    return iterations(stage.axes) * (sum(sums) or 1)
