"""How a GPU shares out long sums, and scatters into few rows."""

from __future__ import annotations

from tensorweld._core.index import ceiling_divide
from tensorweld._schedule.apply.gpu.mapping import WorkgroupsQuestion, nest_of
from tensorweld._schedule.apply.gpu.races import direct_axes
from tensorweld._schedule.apply.gpu.sums import BucketsQuestion, ChunksQuestion, chunked
from tensorweld._schedule.choices import Buckets, Chunks
from tensorweld._schedule.policy.costs import iterations, power_of_two, usual
from tensorweld._schedule.policy.gpu.workgroups import BUSY_THREADS, choose_workgroups
from tensorweld._schedule.target import THREADS, GpuTarget

_MOST_BUCKETS = 16  # each reads all the ids
_TERMS_FOR_A_BUCKET = 8  # with fewer, atomics would not queue
_TERMS_FOR_A_THREAD = 32  # of a chunk, which repay its atomic
_TILED_CHUNK = 256  # terms, which repay a tile's atomics


def choose_buckets(question: BucketsQuestion, target: GpuTarget) -> Buckets:
    stage, pick = question.stage, question.pick
    assert pick is not None
    direct = direct_axes(stage.stores[0], stage.axes)
    terms = iterations(axis for axis in stage.axes if axis not in direct)
    return Buckets(1 < int(pick.size) <= min(_MOST_BUCKETS, terms // _TERMS_FOR_A_BUCKET))


def choose_chunks(question: ChunksQuestion, target: GpuTarget) -> Chunks:
    """Few enough terms to keep a large GPU busy."""
    longest, terms = power_of_two(question.longest), iterations(question.summed)
    sample = WorkgroupsQuestion(chunked(question.stage, question.summed, longest), True, target)
    choice = choose_workgroups(sample, target)
    threads = usual(nest_of(sample, choice).groups) * THREADS / ceiling_divide(terms, longest)
    least = (
        _TILED_CHUNK if choice.tile else _TERMS_FOR_A_THREAD * max(choice.lanes, question.buckets)
    )
    wanted = max(int(terms * threads / BUSY_THREADS), least)
    return Chunks(min(power_of_two(wanted), longest))
