"""Write outputs over the inputs that were donated for them, in place wherever that is safe."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorweld._core.index import bounds, ravel
from tensorweld._stages.expression import Buffer, Load
from tensorweld._stages.stage import (
    Relocation,
    Stage,
    Store,
    axes_over,
    conflicts,
    may_overlap,
    same_offset,
)

_SMALL_BYTES = 32 << 10  # stay in the first cache, so it costs nothing to store them later


def donate(
    stages: Sequence[Stage],
    pairs: Iterable[tuple[Buffer, Buffer]],
    checks: Sequence[Buffer],
    expendable: bool = False,
) -> list[Stage]:
    """`pairs` are (output, input). No input is overwritten before the `checks` are complete.

    Unless they are `expendable`, small ones wait until last, so that a call can still be stopped.
    """
    followers: dict[Stage, set[Stage]] = {stage: set() for stage in stages}
    for stage, ties in conflicts(stages).items():
        for tie in ties:
            followers[tie.stage].add(stage)
    users: dict[Buffer, list[Stage]] = defaultdict(list)
    for stage in stages:
        for buffer in stage.buffers:
            users[buffer].append(stage)
    checkers = {stage for buffer in checks for stage in users[buffer]}
    places: dict[Buffer, Relocation] = {}
    copies, overwritten = [], set()
    before_sums = _before_sums(stages, followers)
    for output, donated in pairs:
        writers = [x for x in users[output] if any(s.buffer is output for s in x.stores)]
        waits = {writer: _readers(writer, output, donated, users[donated]) for writer in writers}
        # Such as a running mean. In place, it would make the whole rest of a step unstoppable.
        early = not expendable and _is_small(donated) and not before_sums.isdisjoint(writers)
        if not early and _order_after({w: x | checkers for w, x in waits.items()}, followers):
            places[output] = same_offset(donated)
        else:
            spare = replace(output, role="scratch")
            places[output] = same_offset(spare)
            axes, index = axes_over(donated.shape)
            offset = ravel(index, donated.shape)
            copies.append(Stage("copy", axes, (Store(donated, offset, Load(spare, offset)),)))
        overwritten.add(donated)
    result = []
    for stage in [*_in_order(stages, followers), *copies]:
        stage = stage.moved(places)
        if stores := tuple(store for store in stage.stores if not _copies_itself(store)):
            waits_for = tuple(checks) if any(s.buffer in overwritten for s in stores) else ()
            last = not (stage.reductions or overwritten.isdisjoint(stage.written))
            last = last and not expendable and all(map(_is_small, stage.buffers))
            result.append(replace(stage, stores=stores, after=waits_for, last=last))
    return result


def _is_small(buffer: Buffer) -> bool:
    return bounds(buffer.bytes)[1] <= _SMALL_BYTES


def _before_sums(stages: Sequence[Stage], followers: dict[Stage, set[Stage]]) -> set[Stage]:
    """The stages for which a reduction waits."""
    found: set[Stage] = set()
    for stage in reversed(stages):
        if any(later.reductions or later in found for later in followers[stage]):
            found.add(stage)
    return found


def _copies_itself(store: Store) -> bool:
    return store.is_plain and store.value is Load(store.buffer, store.offset)


def _readers(writer: Stage, output: Buffer, donated: Buffer, users: list[Stage]) -> set[Stage]:
    """The stages that read what `writer` would destroy."""
    stores = [replace(s, buffer=donated) for s in writer.stores if s.buffer is output]
    return {
        reader
        for reader in users
        for load in reader.loads
        for store in stores
        if may_overlap(load, store)
        and not _copies_itself(store)
        and not (reader is writer and _is_alone(store) and load.offset == store.offset)
    }


def _is_alone(store: Store) -> bool:
    """Whether no other iteration writes the same element."""
    return store.is_plain or store.distinct


def _order_after(waits: dict[Stage, set[Stage]], followers: dict[Stage, set[Stage]]) -> bool:
    """Make each stage follow those it waits for. If that is a cycle, change nothing."""
    added: list[tuple[Stage, Stage]] = []
    for writer, before in waits.items():
        reached, stack = {writer}, [writer]
        while stack and before:
            fresh = followers[stack.pop()] - reached
            reached |= fresh
            stack += fresh
        if reached & before:
            for reader, follower in added:
                followers[reader].remove(follower)
            return False
        for reader in before:
            if writer not in followers[reader]:
                followers[reader].add(writer)
                added.append((reader, writer))
    return True


def _in_order(stages: Sequence[Stage], followers: dict[Stage, set[Stage]]) -> list[Stage]:
    position = {stage: n for n, stage in enumerate(stages)}
    waiting = [0] * len(stages)
    for later in followers.values():
        for stage in later:
            waiting[position[stage]] += 1
    ready = [n for n, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(stages[heapq.heappop(ready)])
        for stage in followers[order[-1]]:
            waiting[position[stage]] -= 1
            if not waiting[position[stage]]:
                heapq.heappush(ready, position[stage])
    return order
