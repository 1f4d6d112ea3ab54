"""How threads share the sums over a region's rows: which get a copy for each task, and the rest."""

from __future__ import annotations

from dataclasses import replace

from tensorweld._core.index import ceiling_divide
from tensorweld._schedule.apply.cpu.partial_sums import (
    SharedSum,
    SharingQuestion,
    looked_up_dimension,
    owned_axes,
)
from tensorweld._schedule.apply.cpu.regions import Member
from tensorweld._schedule.apply.cpu.tiles import successors
from tensorweld._schedule.choices import Owners, Sharing, Sum
from tensorweld._schedule.policy.costs import power_of_two, terms, usual, work
from tensorweld._schedule.policy.cpu.units import (
    FEW_THREADS,
    LAST_CACHE,
    TASK_WORK,
    noticed_bytes,
    slab_bytes,
)
from tensorweld._schedule.target import CACHE_LINE, CpuTarget
from tensorweld._stages.expression import lookups

_MOST_BYTES = 80 << 20  # for all the copies of one region
# What each further thread may add to a region in copies and rows. With its lists and the rows'
# padding, that comes to under a megabyte.
_THREAD_BYTES = 800_000
_OWN_BYTES = 448 << 10  # of a thread's share, for its copies; the rest is for rows
_TERMS_FOR_AN_ELEMENT = 8  # of a copy, if clearing and merging it is not to show
_WORK_FOR_AN_ELEMENT = 16  # and the terms of the whole region, of which that sum is about half
# Terms for an element of a copy that outgrows the second cache, and the last. With fewer, clearing
# and merging it costs more than owning the sum does.
_SPARSE_TERMS = (1 / 2, 4)
_INLINE_COPIES = 4  # so few are added up by whoever reads the sum
_INLINE_READS = 2  # of each element, beyond which that would be done too often
_SPARE_UP_TO = 4  # threads; with more, spare tasks make the merging long
_SPARE_TASKS = (4, 2)  # for a thread, if its copies fit the first cache and the second
_ROUND_ROWS = 1024  # make a round outlast its barriers
_ROUND_BYTES = 32 << 20  # that a few threads may take for so many rows
_ROUND_ROWS_FOR_A_THREAD = (32, 128)  # fewer waste shared weights, and more leave the caches
_ROW_STEP = 8  # whole register blocks
_EVEN_ENOUGH = 0.85  # of the threads are at work, on average, while owners' tasks run
_PIECES_FOR_A_THREAD = 4  # of a dense sum; each further piece reads the other operand once more


def choose_sharing(question: SharingQuestion, target: CpuTarget) -> Sharing:
    deferred = _deferred(question, target)
    own = [shared for shared in question.sums if shared not in deferred]
    size = sum(map(_bytes, own))
    tasks = _task_count(question, own, target) if own else 1
    room = _room(question, size, size * tasks // target.threads, target)
    sums = []
    for shared in question.sums:
        how = owned(shared, room // len(deferred), target) if shared in deferred else Sum()
        count = how.copies if how.deferred else tasks
        inline = _is_read_once(shared) and count <= _INLINE_COPIES
        slab = _slab(shared, target) if inline or count > 1 else None
        sums.append(replace(how, slab=slab, inline=inline))
    pairs = zip(question.sums, sums, strict=True)
    further = ((shared, how.copies - how.inline) for shared, how in pairs if how.copies > 1)
    room -= sum(_bytes(shared) * count for shared, count in further)  # and the merged sum
    return Sharing(tuple(sums), tasks, _round_rows(question, room, target) if deferred else 1)


def _bytes(shared: SharedSum) -> int:
    return usual(shared.total.bytes)


def _terms(shared: SharedSum) -> int:
    return sum(terms(member.stage) for member in shared.adders)


def _deferred(question: SharingQuestion, target: CpuTarget) -> list[SharedSum]:
    """The sums of which a copy for each thread would take too much memory or time."""
    threads, found = target.threads, []
    budget = _MOST_BYTES // threads
    budget = budget if threads <= FEW_THREADS else min(budget, _OWN_BYTES)
    for shared in sorted(question.sums, key=_bytes):
        size, each = _bytes(shared), _terms(shared) / (threads * usual(shared.total.size))
        caches = zip((target.second_cache, LAST_CACHE), _SPARSE_TERMS, strict=True)
        wasteful = any(size > cache and each < least for cache, least in caches)
        if shared.can_defer and threads > 1 and (wasteful or size > budget):
            found.append(shared)
        else:
            budget -= size
    return found


def _task_count(question: SharingQuestion, own: list[SharedSum], target: CpuTarget) -> int:
    """Spare tasks even out the threads' loads, but each has its own copies to clear and merge."""
    group, threads, size = question.group, target.threads, sum(map(_bytes, own))
    caches = zip((target.first_cache, target.second_cache), _SPARE_TASKS, strict=True)
    spare = next((count for cache, count in caches if size <= cache), 1)
    if threads > FEW_THREADS:
        spare = min(spare, max(_OWN_BYTES // size, 1)) if threads <= _SPARE_UP_TO else 1
    wanted = 1 if threads == 1 else threads * spare
    if isinstance(group.rows, int):
        wanted = min(wanted, group.rows, sum(map(work, group.stages)) // TASK_WORK)
    if threads > FEW_THREADS and size > noticed_bytes(target):
        elements = sum(usual(shared.total.size) for shared in own)
        repaid = sum(map(terms, group.stages)) // (_WORK_FOR_AN_ELEMENT * elements)
        wanted = min(wanted, power_of_two(repaid))
    return max(1, min(wanted, _MOST_BYTES // size))


def _room(question: SharingQuestion, undeferred: int, own: int, target: CpuTarget) -> int:
    """The bytes for a round's rows and for further copies of deferred sums.

    The first few threads would have had copies of their own, which the others inherit.
    """
    inherited = sum(map(_bytes, question.sums)) - undeferred
    inherited = inherited if FEW_THREADS * inherited <= _MOST_BYTES else 0
    return inherited + (target.threads - 1) * max(_THREAD_BYTES - own, 0)


def _round_rows(question: SharingQuestion, room: int, target: CpuTarget) -> int:
    reused = successors(question.group.stages, question.passed)
    row_bytes = sum(
        usual(buffer.bytes) // usual(buffer.shape[dimension])
        for buffer, dimension in question.passed.items()
        if buffer not in reused
    )
    least, most = _ROUND_ROWS_FOR_A_THREAD
    if target.threads <= FEW_THREADS:
        room = _ROUND_BYTES
    most = max(most, _ROUND_ROWS // target.threads)
    each = min(room // (target.threads * max(row_bytes, 1)), most)
    return target.threads * max(each // _ROW_STEP * _ROW_STEP, least)


def owned(shared: SharedSum, room: int, target: CpuTarget) -> Sum:
    """Enough tasks for every thread: from columns first, then from copies, and then from rows.

    Columns cost nothing while they are a slab wide. Copies must be cleared and merged, and an
    owner of rows must look through everybody's ids.
    """
    threads = target.threads
    pieces = [_pieces(member, target) for member in shared.adders]
    fewest, rest = min(owners.pieces for owners in pieces), 1
    while fewest * rest < _EVEN_ENOUGH * threads * ceiling_divide(fewest * rest, threads):
        rest += 1
    by_rows = all(looked_up_dimension(x.stage.stores[0]) is not None for x in shared.adders)
    most = min(
        1 + room // 2 // _bytes(shared),
        _terms(shared) // (_TERMS_FOR_AN_ELEMENT * usual(shared.total.size)),
    )
    copies = max(n for n in range(1, rest + 1) if rest % n == 0 and n <= max(most, 1))
    classes = rest // copies if by_rows else 1
    return Sum(tuple(replace(owners, classes=classes) for owners in pieces), copies)


def _pieces(member: Member, target: CpuTarget) -> Owners:
    stage, store = member.stage, member.stage.stores[0]
    axis = max(owned_axes(member), key=lambda n: usual(stage.axes[n].extent), default=None)
    if axis is None:
        return Owners()
    size, extent = store.buffer.dtype.itemsize, usual(stage.axes[axis].extent)
    is_last = axis == len(stage.axes) - 1
    granule = (slab_bytes(target) if is_last else CACHE_LINE) // size
    pieces = ceiling_divide(extent, granule)
    if not (is_last and lookups(store.offset)):
        pieces = min(pieces, _PIECES_FOR_A_THREAD * target.threads)
    # As many as are then not empty.
    return Owners(
        axis, ceiling_divide(extent, granule * ceiling_divide(extent, granule * pieces)), granule
    )


def _is_read_once(shared: SharedSum) -> bool:
    most = _INLINE_READS * usual(shared.total.size)
    return shared.readers is not None and all(terms(stage) <= most for stage in shared.readers)


def _slab(shared: SharedSum, target: CpuTarget) -> int | None:
    """A table is scattered into a slab at a time, which then lies together in the cache."""
    total = shared.total
    if not lookups(shared.store.offset) or _bytes(shared) <= noticed_bytes(target):
        return None
    width, slab = total.shape[-1], slab_bytes(target) // total.dtype.itemsize
    return slab if len(total.shape) > 1 and isinstance(width, int) and width > slab else None
