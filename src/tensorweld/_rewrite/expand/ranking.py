"""Searching and sorting as work on all elements at once.

A sort ranks short blocks by counting, and then merges them by searching each in its neighbour.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import int32, int64
from tensorweld._core.index import Dim, Shape, bounds, ceiling_divide
from tensorweld._graph.node import Node
from tensorweld._rewrite.expand.parts import by, doublings, filled, keys_of, largest, places

_BLOCK = 256  # up to this length, comparing all pairs is no slower than merging


def searched(lines: Node, queries: Node, right: bool) -> Node:
    length, last, keys = lines.shape[-1], lines.rank - 1, keys_of(queries)
    if bounds(length)[0] == 0:  # so that there is always an element to read
        lines = ops.Pad(last, 0, length + 1)(lines)
    compare = ops.less_equal if right else ops.less
    count = _count_before(lines, length, queries.shape, lambda x: compare(keys_of(x), keys))
    return ops.cast(by(ops.Minimum(), count, length), int64)


def _count_before(lines: Node, length: Dim, shape: Shape, before: Callable[[Node], Node]) -> Node:
    """By bisection, how many elements at the front of each line are `before` each query."""
    start = ops.full(shape, 0, int32 if bounds(length)[1] < largest(int32) else int64)
    read = ops.Gather(lines.rank - 1)
    for step in doublings(length):
        ahead = by(ops.add, start, ceiling_divide(length, step) // 2)
        start = ops.where(before(read(lines, ahead)), ahead, start)
    return ops.add(start, ops.cast(before(read(lines, start)), start.dtype))


def order(x: Node, descending: bool) -> Node:
    keys, (*lead, length), last = keys_of(x, descending), x.shape, x.rank - 1
    blocks = 1 << (max(length - 1, 0) // _BLOCK).bit_length() if isinstance(length, int) else 1
    width = ceiling_divide(length, blocks)
    # The padding is no smaller than any key and stands last, so that is where it ends up.
    padding = ops.full((*lead, blocks * width - length), largest(keys.dtype), keys.dtype)
    keys = ops.Concat(last)(keys, padding)
    sources = places(keys.shape, last)
    ranks = _counted_ranks(ops.reshape(keys, (*lead, blocks, width)))
    while True:
        keys, sources = (_moved(ops.reshape(y, ranks.shape), ranks) for y in (keys, sources))
        if blocks == 1:
            return ops.Slice(last, 0, length)(ops.reshape(sources, (*lead, width)))
        ranks = _merged_ranks(ops.reshape(keys, (*lead, blocks // 2, 2, width)))
        blocks, width = blocks // 2, width * 2
        ranks = ops.reshape(ranks, (*lead, blocks, width))


def _moved(lines: Node, ranks: Node) -> Node:
    return ops.ScatterSet(lines.rank - 1)(filled(lines, 0), ranks, lines)


def _is_ahead(other: Node, own: Node, wins_ties: Node) -> Node:
    return ops.Or()(ops.less(other, own), ops.And()(ops.equal(other, own), wins_ties))


def _counted_ranks(keys: Node) -> Node:
    shape, last = (*keys.shape, keys.shape[-1]), keys.rank
    own, other = (ops.broadcast(keys, shape, [axis]) for axis in (last, last - 1))
    earlier = ops.less(places(shape, last), places(shape, last - 1))
    return ops.Sum((last,))(ops.cast(_is_ahead(other, own, earlier), int32))


def _merged_ranks(pairs: Node) -> Node:
    """Where each key goes when two sorted runs merge. The first run wins ties."""
    shape, last = pairs.shape, pairs.rank - 1
    second = ops.cast(places(shape, last - 1), dtypes.bool_)
    others = ops.Slice(last - 1, 1, 2, -1)(pairs)
    passed = _count_before(others, shape[-1], shape, lambda x: _is_ahead(x, pairs, second))
    return ops.add(places(shape, last), passed)
