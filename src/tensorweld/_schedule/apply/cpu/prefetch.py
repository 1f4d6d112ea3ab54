"""Fetch the next tile's ids while a gather works on this tile's.

Listing ids takes so little time that it would otherwise only wait for main memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorweld._core.index import Dim, ceiling_divide
from tensorweld._schedule.policy.costs import usual
from tensorweld._schedule.steps import CACHE_LINE, Listing, Nest
from tensorweld._stages.expression import Load, Rewriter, lookups
from tensorweld._stages.stage import stride

_MOST_PREFETCHES = 16  # for one input, in all the visits to a row


def prefetching(nest: Nest, listings: Sequence[Listing], tile: Dim) -> Nest:
    """`listings` are those that are made just before `nest`, for a tile of `tile` rows."""
    depth = next((n for n, loop in enumerate(nest.loops) if loop.axis.extent == tile), None)
    if depth is None or nest.loops[depth].lanes > 1:
        return nest
    row, _, copies = nest.loops[depth]
    visits = math.prod(ceiling_divide(usual(x.axis.extent), x.block) for x in nest.loops[:depth])
    found: list[Load] = []
    for stage in (x.stage for x in listings if x.stage.axes[0].extent == tile):
        later = Rewriter({**dict.fromkeys(stage.axes, 0), stage.axes[0]: row.index + tile})
        for load in (x for x in stage.loads if x.buffer.role == "external"):
            width = (stride(load.offset, stage.axes[0]) or 0) * copies
            lines = range(0, width, CACHE_LINE // load.dtype.itemsize)
            if len(lines) * visits <= _MOST_PREFETCHES and not lookups(load.offset):
                found += [Load(load.buffer, later.dim(load.offset) + n) for n in lines]
    return replace(nest, prefetches=tuple(found))
