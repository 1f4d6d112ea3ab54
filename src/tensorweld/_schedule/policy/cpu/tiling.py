"""How many rows go into a tile, and how many into a task."""

from __future__ import annotations

from tensorweld._core.index import (
    LARGEST,
    Dim,
    Symbol,
    bounds,
    ceiling_divide,
    maximum,
    minimum,
    variables,
)
from tensorweld._schedule.apply.cpu.regions import Group, Member
from tensorweld._schedule.policy.costs import footprint, terms, usual, work
from tensorweld._schedule.steps import WHOLE_CHUNK, Target, Tiling
from tensorweld._stages.expression import Buffer, Rewriter, lookups
from tensorweld._stages.stage import stride

TASK_WORK = 150_000  # scalar operations that are worth waking a thread for
_TILE_BYTES = 8 << 20  # what a tile may touch, and so pack, if it is to stay in the last cache
_LONG_WORK = 50 * TASK_WORK  # a thread's share that lasts long enough for threads to drift apart
_STREAMS = 8  # rows a power of two apart share a set of the first-level cache, which has 8 ways
# The fewest rows that make good use of shared data. A slab of the sparse tile, which a sorted
# scatter reads at random, fits the first-level cache.
_SPARSE_TILE, _DENSE_TILE = 96, 256


def choose_tiling(group: Group, passed: dict[Buffer, int], target: Target) -> Tiling:
    """`passed` are the buffers that will hold one tile, with their row dimensions."""
    rows = group.rows
    if rows == 1:
        return Tiling(1, 1, 1, 1, 1, 1)
    row_work = max(1, sum(work(member.stage) for member in group.members) // usual(rows))
    most, reuses = _most_rows(group, passed, target)
    most, threads = int(most * target.tile_factor) or 1, target.threads
    wanted = group.tasks or (1 if threads == 1 else threads * 4 * target.task_factor)
    if reuses and not group.tasks:  # every further task reads the shared operands once more
        wanted = min(wanted, threads * ceiling_divide(usual(rows), most * threads))
    granule = min(_granule(group, wanted, target), 1 << most.bit_length() - 1)
    pieces, odd = divmod(group.tasks or 0, threads)
    if pieces > 1 and not odd and row_work * usual(rows) >= _LONG_WORK * threads:
        return _tapered(rows, pieces, most, granule, threads)
    least: Dim = 1 if group.tasks else ceiling_divide(TASK_WORK, row_work * granule)
    if reuses and not group.tasks and not isinstance(rows, int):  # the same, decided at run time
        share = ceiling_divide(rows, threads * granule)
        least = maximum(minimum(share, ceiling_divide(most, granule)), least)
    chunk = maximum(ceiling_divide(rows, wanted * granule), least) * granule
    tasks = group.tasks or ceiling_divide(rows, chunk)
    tile = most // granule * granule
    if isinstance(chunk, int) and isinstance(rows, int):
        chunk = min(chunk, ceiling_divide(rows, granule) * granule)
        tiles = ceiling_divide(chunk, tile)
        tile = ceiling_divide(chunk, tiles * granule) * granule  # of equal size
        if tile >= rows or (rows % tile == 0 and chunk % tile == 0):
            return Tiling(rows, tasks, chunk, tile, granule, minimum(tile, rows))
    return Tiling(rows, tasks, chunk, tile, granule, _length(rows, tile, granule))


def _tapered(rows: Dim, pieces: int, most: int, granule: int, threads: int) -> Tiling:
    """A chunk for each thread, in ever shorter tasks, of which a faster thread takes the last.

    Tasks with partial sums must be few, and so equal ones could not even out small differences.
    """
    left = [(3 * pieces) ** (-n / (pieces - 1)) for n in range(pieces)]
    cuts = tuple(round(WHOLE_CHUNK * (1 - part)) for part in left)
    chunk = ceiling_divide(rows, threads * granule) * granule
    tile = max(min(most, bounds(chunk)[1]) // granule, 1) * granule
    length = _length(rows, tile, granule)
    return Tiling(rows, threads * pieces, chunk, tile, granule, length, cuts)


def _length(rows: Dim, tile: int, granule: int) -> Dim:
    whole = granule if rows % granule == 0 else 1  # then no tile ends inside a vector
    return Symbol("rows", min(tile // whole, LARGEST - 1)).index * whole


def _most_rows(group: Group, passed: dict[Buffer, int], target: Target) -> tuple[int, bool]:
    """The longest tile that suits the caches, and whether tiles share much data.

    Short tiles keep their own rows in cache. Long ones make more use of each piece of a weight
    matrix or table while that is in cache.
    """
    rows, cache = usual(group.rows), target.second_cache
    kept = {buffer: usual(buffer.bytes) // usual(buffer.shape[n]) for buffer, n in passed.items()}
    seen: set[Buffer] = set()
    least, streamed, sparse = 0, 1, False
    total = sum(terms(member.stage) for member in group.members)
    for stage, row in group.members:
        for access in stage.accesses:
            by_lookup = any(row in x.variables for x in lookups(access.offset))
            sparse |= by_lookup and len(stage.axes) > 1
            size = footprint(access)
            streamed += size // rows
            if by_lookup or row not in variables(access.offset):
                # A stage with a sliver of the work must not push the others' rows out of cache.
                if size > target.first_cache and terms(stage) > max(4 * rows, total // 200):
                    uses = terms(stage) * access.buffer.dtype.itemsize // (rows * size)  # by a row
                    least = max(least, ceiling_divide(_DENSE_TILE, max(uses, 1)))
            elif access.buffer in seen or size < terms(stage):  # it will be read again
                kept.setdefault(access.buffer, size // rows)
        seen.update(stage.buffers)
    row_bytes = max(sum(kept.values()), 1)
    fitting = min(cache // 2 // row_bytes, _TILE_BYTES // streamed)
    if all(_sums_wide_rows(member) for member in group.members):
        return _STREAMS, False
    if not least and not sparse:
        return max(fitting, 1), False
    if _runs_along_columns(group):
        return max(min(fitting, 1024), target.slab_bytes // 4), True
    guessed = any(variables(size) - variables(group.rows) for x in passed for size in x.shape)
    room = _TILE_BYTES * (4 if guessed else 1)
    least = min(_SPARSE_TILE if sparse else least, max(room // row_bytes, 24))
    return max(min(fitting, 512 if sparse else 1024), least), True


def _sums_wide_rows(member: Member) -> bool:
    """Whether a stage adds up long rows with little else to do, so that memory is its limit.

    Its loops go down the tile a block of columns at a time. Only in a short tile does that read
    few enough rows at once for the processor to follow each as a stream.
    """
    stage, row = member
    if row is None or any(row in variables(x.offset) or not x.combine for x in stage.stores):
        return False
    wide = [x for x in stage.loads if (stride(x.offset, row) or 0) * x.dtype.itemsize >= 2048]
    return any(terms(stage) * load.dtype.itemsize <= 32 * footprint(load) for load in wide)


def in_long_streams(group: Group, tiling: Tiling) -> list[Member]:
    """The members, with a tile's rows taken from far apart if that only reorders their sums.

    Each stream then goes on in the next tile, and the processor need not find it anew.
    """
    rows, members = group.rows, []
    if tiling.length != _STREAMS or not isinstance(rows, int) or rows % _STREAMS:
        return group.members
    for stage, row in group.members:
        largest = max((footprint(load) // load.dtype.itemsize for load in stage.loads), default=0)
        if row is None or not _sums_wide_rows(Member(stage, row)) or terms(stage) > 4 * largest:
            return group.members
        spread = row.index % _STREAMS * (rows // _STREAMS) + row.index // _STREAMS
        members.append(Member(stage.rewritten(Rewriter({row: spread})), row))
    return members


def _runs_along_columns(group: Group) -> bool:
    return all(len(stage.axes) > 1 and row is stage.axes[-1] for stage, row in group.members)


def _granule(group: Group, tasks: int, target: Target) -> int:
    """Tiles start at multiples of this: whole register blocks, if enough tasks remain."""
    share = usual(group.rows) // tasks
    if _runs_along_columns(group):
        granule, limit = target.slab_bytes // 4, max(share, target.vector_bytes // 2)
    else:
        granule, limit = 16, max(share // 8, 1)
    while granule > limit:
        granule //= 2
    return granule
