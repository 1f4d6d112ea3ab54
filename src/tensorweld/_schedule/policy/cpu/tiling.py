"""How many rows go into a tile, and how many into a task."""

from __future__ import annotations

from collections import Counter

from tensorweld._core.dtypes import is_float
from tensorweld._core.index import ceiling_divide, variables
from tensorweld._schedule.access import scales_blocks, streams
from tensorweld._schedule.apply.cpu.blocks import BlocksQuestion, Setting
from tensorweld._schedule.apply.cpu.regions import Group, Member
from tensorweld._schedule.apply.cpu.tiles import PitchQuestion, TilesQuestion
from tensorweld._schedule.choices import WHOLE_CHUNK, Pitch, Tiles
from tensorweld._schedule.policy.costs import footprint, power_of_two, terms, usual, work
from tensorweld._schedule.policy.cpu.blocking import choose_blocks
from tensorweld._schedule.policy.cpu.units import (
    FEW_THREADS,
    FLOAT_BYTES,
    LAST_CACHE,
    SLAB_VECTORS,
    TABLE_SLAB_BYTES,
    TASK_WORK,
    slab_floats,
)
from tensorweld._schedule.target import CACHE_LINE, CpuTarget
from tensorweld._stages.expression import Buffer, lookups
from tensorweld._stages.stage import Stage, stride

_TASKS_FOR_A_THREAD = 4  # let a faster thread take over some of a slower one's work
_LONG_WORK = 50 * TASK_WORK  # a thread's share that lasts long enough for threads to drift apart
_TAPER = 3  # the last of n tapered tasks is this many times n shorter than the chunk
_TILE_BYTES = 8 << 20  # what a tile may touch, and so pack, if it is to stay in the last cache
_GUESSED_ROOM = 4  # times as much, where the rows' width is only a guess
_SUMMING_ROOM = 2  # and where each tile also loads and stores partial sums
_OWN_SHARE = 2  # a tile's own rows get one such part of the second-level cache
_BESIDE_SUMS = 512 << 10  # at most, so that with its partial sums a thread adds under a megabyte
# Rows that make good use of shared data: the fewest, and the most that are any better. A slab of
# the sparse tile, which a sorted scatter reads at random, fits the first-level cache.
_SPARSE_TILE, _DENSE_TILE = (96, 512), (256, 1024)
_QUANTISED_TILE = 48  # rows that make good use of such weights
_SHORTEST_TILE = 24  # four register blocks of a product, however wide the rows are
_SLIVER = 200  # a stage with under one such part of the work must not set the tile's length
_FEW_TERMS = 4  # nor one with so few for a row
_GRANULE = 16  # rows; no register block is longer
_ROUNDED_OFF = 4  # a granule may take at most one such part off a tile
_GRANULES_IN_A_TASK = 8  # keep the tasks nearly equal
_STREAMS = 8  # rows a power of two apart share a set of the first-level cache, which has 8 ways
_WIDE_ROW = 2048  # bytes; from so far apart, each row is a stream of its own to the processor
_LIGHT_READS = 32  # of each element, up to which a sum waits for memory and not for arithmetic
_SINGLE_READS = 4  # and up to which it waits for nothing else
_WORK_FOR_A_BYTE = 4  # scalar operations that a core does while one byte comes from memory
_LEAST_STREAM, _AMPLE_STREAM = 24 << 10, 2 << 20  # bytes in a task: worth a thread, and worth two
_CROWDING_BYTES = 512  # rows that are a multiple of this apart use few of a cache's sets


def choose_tiles(question: TilesQuestion, target: CpuTarget) -> Tiles:
    group, threads = question.group, target.threads
    rows, fixed = usual(group.rows), group.tasks
    if group.by_columns:
        return _slabs(group)
    if not fixed and (tasks := _streaming_tasks(group, threads)):
        granule = _granule(group, tasks, target)
        return Tiles(ceiling_divide(rows, tasks * granule) * granule, tasks, granule)
    row_work = max(1, sum(map(work, group.stages)) // rows)
    most, reuses = _most_rows(group, question.passed, target)
    wanted = fixed or (1 if threads == 1 else threads * _TASKS_FOR_A_THREAD)
    if reuses and not fixed:  # every further task reads the shared operands once more
        wanted = min(wanted, threads * ceiling_divide(rows, most * threads))
    granule = min(_granule(group, wanted, target), power_of_two(most))
    while most % granule * _ROUNDED_OFF > most:
        granule //= 2
    if reuses and not fixed and granule < (block := _vector_block(group, target)):
        granule, most = block, max(most, block)
        wanted = _even_tasks(rows // block, wanted, threads)
    tile = most // granule * granule
    if group.owning.pieces > 1:  # or else each owner would sort and pack the same rows again
        tile = min(
            tile, _SPARSE_TILE[0] if _is_sparse(group) else tile, ceiling_divide(rows, wanted)
        )
        return Tiles(tile, wanted, tile, shelved=True)
    if fixed:
        pieces, odd = divmod(fixed, threads)
        long = group.owning.owners == 1 and row_work * rows >= _LONG_WORK * threads
        if pieces > 1 and not odd and long:
            return Tiles(tile, fixed, granule, cuts=_tapered(pieces))
    least = 1 if fixed else ceiling_divide(TASK_WORK, row_work * granule)
    # The same care for shared operands, where the rows are only counted at run time.
    guarded = reuses and not fixed and not isinstance(group.rows, int)
    ample = ceiling_divide(most, granule) if guarded else 1
    apart = tile == _STREAMS and all(map(_only_streams, group.members))
    apart = apart and question.allows(Tiles(tile, wanted, streams=True))
    return Tiles(tile, wanted, granule, least, ample, streams=apart)


def _streaming_tasks(group: Group, threads: int) -> int:
    """For sums that only read matrices once, as a product with one vector does; otherwise 0.

    Each core has a bandwidth of its own, so even a small matrix is best shared out evenly.
    """
    size, readers = 0, Counter(buffer for stage in group.stages for buffer in stage.buffers)
    for stage in group.stages:
        once = [load for load in streams(stage) if readers[load.buffer] == 1]
        if stage.reductions and not once:  # rows that are read again want tiles that fit a cache
            return 0
        size += sum(map(footprint, once))
    is_all = size * _WORK_FOR_A_BYTE >= sum(map(work, group.stages))
    if not (is_all and isinstance(group.rows, int)) or size < 2 * _LEAST_STREAM:
        return 0
    each = min(max(size // (threads * _AMPLE_STREAM), 1), _TASKS_FOR_A_THREAD)
    return min(threads * each, size // _LEAST_STREAM, group.rows)


def _slabs(group: Group) -> Tiles:
    tile = TABLE_SLAB_BYTES // _picked_itemsize(group)
    return Tiles(tile, group.tasks or ceiling_divide(usual(group.rows), tile), tile)


def _picked_itemsize(group: Group) -> int:
    """Of the narrowest floats that are read by ids: a table's rows, or those that are scattered."""
    found = (
        load.dtype.itemsize
        for stage in group.stages
        for load in stage.loads
        if is_float(load.dtype) and (lookups(load.offset) or _is_scatter(stage))
    )
    return min(found, default=FLOAT_BYTES)


def _is_scatter(stage: Stage) -> bool:
    return any(lookups(store.offset) for store in stage.stores)


def _is_sparse(group: Group) -> bool:
    return any(map(_is_scatter, group.stages))


def _tapered(pieces: int) -> tuple[int, ...]:
    """Ever shorter tasks, of which a faster thread takes the last.

    Tasks with partial sums must be few, and so equal ones could not even out small differences.
    """
    left = [(_TAPER * pieces) ** (-n / (pieces - 1)) for n in range(pieces)]
    return tuple(round(WHOLE_CHUNK * (1 - part)) for part in left)


def _most_rows(group: Group, passed: dict[Buffer, int], target: CpuTarget) -> tuple[int, bool]:
    """The longest tile that suits the caches, and whether tiles share much data.

    Short tiles keep their own rows in cache. Long ones make more use of each piece of a weight
    matrix or table while that is in cache.
    """
    if all(map(_waits_for_rows, group.members)):
        return _STREAMS, False
    rows = usual(group.rows)
    kept = {buffer: usual(buffer.bytes) // usual(buffer.shape[n]) for buffer, n in passed.items()}
    seen: set[Buffer] = set()
    least, streamed, sparse = 0, 1, False
    weighty = max(_FEW_TERMS * rows, sum(map(terms, group.stages)) // _SLIVER)
    for stage, row in group.members:
        count = terms(stage)
        for access in stage.accesses:
            by_lookup = any(row in x.variables for x in lookups(access.offset))
            sparse |= by_lookup and len(stage.axes) > 1
            size = footprint(access)
            streamed += size // rows
            if by_lookup or row not in variables(access.offset):
                if size > target.first_cache and count > weighty:
                    uses = count * access.buffer.dtype.itemsize // (rows * size)  # by a row
                    least = max(least, ceiling_divide(_DENSE_TILE[0], max(uses, 1)))
            elif access.buffer in seen or size < count:  # it will be read again
                kept.setdefault(access.buffer, size // rows)
        seen.update(stage.buffers)
    row_bytes = max(sum(kept.values()), 1)
    own = target.second_cache // _OWN_SHARE
    if group.tasks and target.threads > FEW_THREADS:
        own = min(own, _BESIDE_SUMS)
    fitting = min(own // row_bytes, _TILE_BYTES // streamed)
    if not least and not sparse:
        return max(fitting, 1), False
    if _runs_along_columns(group):
        return max(min(fitting, _DENSE_TILE[1]), slab_floats(target)), True
    guessed = any(variables(size) - variables(group.rows) for x in passed for size in x.shape)
    room = _TILE_BYTES * (_GUESSED_ROOM if guessed else _SUMMING_ROOM if group.tasks else 1)
    least, most = _SPARSE_TILE if sparse else (least, _DENSE_TILE[1])
    if _has_few_blocks(group):
        least = min(least, _QUANTISED_TILE)
    if sparse and group.tasks:
        least *= max(FLOAT_BYTES // _picked_itemsize(group), 1)
    return max(min(fitting, most), min(least, max(room // row_bytes, _SHORTEST_TILE))), True


def _has_few_blocks(group: Group) -> bool:
    """Whether its weights are quantised, and so never packed, and stay in the last cache."""
    stages = filter(scales_blocks, group.stages)
    weights = {x.buffer for stage in stages for x in stage.loads if x.buffer.role == "external"}
    return 0 < sum(usual(buffer.bytes) for buffer in weights) <= LAST_CACHE


def _waits_for_rows(member: Member, reads: int = _LIGHT_READS) -> bool:
    """Whether a stage adds up long rows with so little else to do that memory is its limit.

    Its loops go down the tile a block of columns at a time. Only in a short tile does that read
    few enough rows at once for the processor to follow each as a stream.
    """
    stage, row = member
    if row is None or any(row in variables(x.offset) or not x.combine for x in stage.stores):
        return False
    wide = [x for x in stage.loads if (stride(x.offset, row) or 0) * x.dtype.itemsize >= _WIDE_ROW]
    return any(terms(stage) * load.dtype.itemsize <= reads * footprint(load) for load in wide)


def _only_streams(member: Member) -> bool:
    return _waits_for_rows(member, _SINGLE_READS)


def _runs_along_columns(group: Group) -> bool:
    return all(len(stage.axes) > 1 and row is stage.axes[-1] for stage, row in group.members)


def _granule(group: Group, tasks: int, target: CpuTarget) -> int:
    """Tiles start at multiples of this: whole register blocks, if enough tasks remain."""
    share = usual(group.rows) // tasks
    if _runs_along_columns(group):
        slab = slab_floats(target)
        return min(slab, power_of_two(max(share, 2 * slab // SLAB_VECTORS)))
    return min(_GRANULE, power_of_two(share // _GRANULES_IN_A_TASK))


def _vector_block(group: Group, target: CpuTarget) -> int:
    """The rows in a register block, if the busiest stage is a sum with vectors along the rows.

    A convolution's channels are such rows. Any that a tile left over would be done one by one.
    """
    stage, row = max(group.members, key=lambda member: terms(member.stage))
    if not (stage.reductions and isinstance(group.rows, int)):
        return 1
    setting = Setting(frozenset(load.buffer for load in stage.loads), ())
    loops = choose_blocks(BlocksQuestion(stage, setting), target).loops
    block = max(
        x.lanes * x.copies if x.lanes > 1 and stage.axes[x.axis] is row else 1 for x in loops
    )
    block = power_of_two(max(min(block, group.rows // target.threads), 1))
    return block if group.rows % block == 0 else 1


def _even_tasks(granules: int, least: int, threads: int) -> int:
    """The fewest tasks from `least` on that leave no thread more granules than they must."""

    def longest(tasks: int) -> int:
        each = ceiling_divide(granules, tasks)
        return each * ceiling_divide(ceiling_divide(granules, each), threads)

    return min(range(least, 2 * least + 1, threads), key=longest)


def choose_pitch(question: PitchQuestion, target: CpuTarget) -> Pitch:
    """Long rows start on a cache line, and are spread over the cache's sets."""
    size = question.width * question.itemsize
    if size <= _CROWDING_BYTES:
        return Pitch()
    padded = ceiling_divide(size, CACHE_LINE) * CACHE_LINE
    padded += _CROWDING_BYTES // 2 * (padded % _CROWDING_BYTES == 0)
    return Pitch((padded - size) // question.itemsize)
