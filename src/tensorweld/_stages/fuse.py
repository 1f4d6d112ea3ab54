"""Merge stages that walk the same elements, so that each is loaded once and seldom stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorweld._core.index import Dim, variables
from tensorweld._stages.expression import TRUE, Buffer, Load, Rewriter, Value, lookups
from tensorweld._stages.stage import Conflict, Stage, Store, conflicts

_MOST_ITEMS = 256  # beyond these, registers spill and compiling slows down
_MOST_BUFFERS = 16


def fuse(stages: Sequence[Stage], donated: Mapping[Buffer, Buffer]) -> list[Stage]:
    """`donated` gives the input that an output will be written over."""
    ties = conflicts(stages)
    depth: dict[Stage, int] = {}
    for stage in stages:
        depth[stage] = max((depth[tie.stage] + 1 for tie in ties[stage]), default=0)
    merged: list[Stage] = []
    position: dict[Stage, int] = {}
    visitors: dict[Hashable, list[int]] = defaultdict(list)
    for stage in sorted(stages, key=depth.__getitem__):
        earliest = max((position[tie.stage] for tie in ties[stage]), default=0)
        keys = [(stage.axes, *access) for access in _full_accesses(stage)]
        for host in sorted({n for key in keys for n in visitors[key][-4:] if n >= earliest}):
            inner = [tie for tie in ties[stage] if position[tie.stage] == host]
            if _spoils(stage, merged[host], donated):
                continue
            if joined := _joined(merged[host], stage, inner):
                merged[host], position[stage] = joined, host
                break
        else:
            position[stage] = len(merged)
            merged.append(stage)
        for key in keys:
            visitors[key].append(position[stage])
    return without_unread(merged)


def _spoils(stage: Stage, host: Stage, donated: Mapping[Buffer, Buffer]) -> bool:
    """Whether a sum would change an input that `host` still reads, and so need a copy of it."""
    return any(x.combine and donated.get(x.buffer) in host.buffers for x in stage.stores)


def _full_accesses(stage: Stage) -> Iterator[tuple[Buffer | Value, Dim]]:
    """The accesses that touch another element in every iteration: those are worth sharing."""
    if (first := stage.stores[0]).distinct:  # each may read what another overwrites
        yield first.guard, first.offset
    elif all(_may_share(store, stage) for store in stage.stores):
        for access in stage.accesses:
            if not lookups(access.offset) and variables(access.offset).issuperset(stage.axes):
                yield access.buffer, access.offset


def _may_share(store: Store, stage: Stage) -> bool:
    if store.combine is None:
        return store.is_plain
    # A sum along the innermost axis or over a list of ids wants a loop nest of its own.
    simple = store.guard is TRUE and (len(stage.axes) == 2 or not lookups(store.offset))
    return simple and bool(stage.axes) and store.owned_along(stage.axes[-1])


def _joined(host: Stage, stage: Stage, ties: Sequence[Conflict]) -> Stage | None:
    (store,) = stage.stores
    if store.distinct and not ties:
        return replace(host, stores=(*host.stores, store))
    if store.distinct or stage.reductions or (host.reductions and not store.is_plain):
        return None
    written = {Load(s.buffer, s.offset): s.value for s in host.stores if s.is_plain}
    forwarded: dict[Value, Value] = {}
    for _, earlier, later in ties:
        assert isinstance(earlier, Store)
        if isinstance(later, Load) and earlier.is_plain and later.offset == earlier.offset:
            forwarded[later] = written[later]
        elif not (later is store and earlier.combine == store.combine):
            return None
    stores = (*host.stores, store.rewritten(Rewriter(forwarded)))
    names = dict.fromkeys([*host.name.split("+"), stage.name])
    joined = Stage("+".join(names), host.axes, stores)
    kept = {load.buffer for load in joined.loads} | {
        s.buffer for s in stores if s.buffer.role == "external" or not s.is_plain
    }
    return joined if len(joined.items) <= _MOST_ITEMS and len(kept) <= _MOST_BUFFERS else None


def without_unread(stages: Sequence[Stage]) -> list[Stage]:
    """Drop the stores to scratch memory that nothing reads."""
    read: set[Buffer] = set()
    result = []
    for stage in reversed(stages):
        stores = tuple(s for s in stage.stores if s.buffer.role != "scratch" or s.buffer in read)
        if stores:
            result.append(stage if stores == stage.stores else replace(stage, stores=stores))
            read.update(load.buffer for load in result[-1].loads)
    return result[::-1]
