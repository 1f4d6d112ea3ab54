"""The GPU pipeline, from a program to shaders, and what it comes to at given sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorweld._backends.gpu.array import room
from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import Dim, Var, bounds, known, substitute
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Kernel
from tensorweld._loops.gpu.builder import Shader, ThreadBuilder
from tensorweld._loops.gpu.grids import generate_grid
from tensorweld._loops.gpu.tiles import generate_tiles
from tensorweld._loops.gpu.values import ThreadEmitter
from tensorweld._schedule.apply.gpu.scheduler import schedule
from tensorweld._schedule.launches import THREADS, Grid, Launch, Target, buffers_of
from tensorweld._schedule.policy.costs import body_of, indices, range_of
from tensorweld._stages.expression import Apply, Buffer, Position, Rewriter, walk
from tensorweld._stages.normalise import NormalProgram
from tensorweld._stages.pipeline import build_stages
from tensorweld._stages.text import formula

_NARROW = 2**31 - 2**25  # leaves room for a launch's spare workgroups
_PREPARING = ("clear", "elect", "merge", "verdict")


class Layout(NamedTuple):
    """A compilation at some sizes."""

    index_dtype: DType
    groups: list[int]  # for each launch
    rooms: dict[Buffer, int]
    slot_of: dict[Buffer, int]
    slots: list[int]  # bytes, largest first


class Compilation:
    """`awaited` are the buffers that come back to the host: the checks, and single numbers."""

    def __init__(self, program: NormalProgram, target: Target) -> None:
        self.target, self.lowered = target, build_stages(program)
        self.checks = [buffer for _, buffer in self.lowered.checks]
        fresh = [x for x in self.lowered.outputs if x not in self.lowered.inputs]
        self.awaited = list(dict.fromkeys([*self.checks, *(x for x in fresh if x.size == 1)]))
        head, tail = schedule(self.lowered, self.awaited, target)
        self.launches, self.head_count = [*head, *tail], len(head)

    def shaders(self, index: DType) -> list[Shader]:
        found = []
        for launch in self.launches:
            emitter = ThreadEmitter(ThreadBuilder(self.target, index))
            if isinstance(launch, Grid):
                generate_grid(emitter, launch)
            else:
                generate_tiles(emitter, launch)
            found.append(emitter.builder.function)
        return found

    def layout(self, sizes: Sizes) -> Layout:
        used = [buffers_of(launch.stage) for launch in self.launches]
        shapes = {x: tuple(known(n, sizes) for n in x.shape) for some in used for x in some}
        rooms = {buffer: room(shape, buffer.dtype) for buffer, shape in shapes.items()}
        groups = [max(known(launch.groups, sizes), 0) for launch in self.launches]
        counted = [
            _furthest(dim, sizes)
            for launch in self.launches
            for item in launch.stage.items
            if isinstance(item, Position)
            for dim in item.dims
        ]
        counted += [*map(math.prod, shapes.values()), *(n * THREADS for n in groups)]
        counted += [_reach(launch, sizes) for launch in self.launches]
        index = dtypes.int32 if max([0, *counted, *sizes.values()]) < _NARROW else dtypes.int64
        own = [[x for x in xs if x.role != "external" and x not in self.awaited] for xs in used]
        return Layout(index, groups, rooms, *_share(own, rooms))

    def describe(self, launch: Launch, source: str, sizes: Sizes) -> Kernel:
        stage = launch.stage
        each = sum(isinstance(x, Apply) for x in walk(stage.roots, into_sums=False))
        each += sum(store.combine is not None for store in stage.stores)
        for total in stage.reductions:
            body = sum(isinstance(x, Apply) for x in body_of(total))
            each += _count(total.axes, sizes) * (1 + body)
        reached: dict[tuple[Buffer, type], int] = {}
        for access in stage.accesses:
            key = (access.buffer, type(access))
            reach = math.prod(_most(range_of(x), sizes) for x in indices(access.offset))
            reached[key] = min(reached.get(key, 0) + reach, _most(access.buffer.size, sizes))
        checking = stage.stores[0].buffer in self.checks
        return Kernel(
            name="check ids" if checking else stage.name,
            formula=formula(stage),
            schedule=f"{known(launch.groups, sizes):,} workgroups; {launch}",
            source=source,
            operations=_count(stage.axes, sizes) * each,
            traffic=sum(n * buffer.dtype.itemsize for (buffer, _), n in reached.items()),
            preparation=checking or stage.name in _PREPARING,
        )


def _most(dim: Dim, sizes: Sizes) -> int:
    return max(bounds(substitute(dim, sizes))[1], 0)


def _furthest(dim: Dim, sizes: Sizes) -> int:
    ranges = {x: Var(f"x{n}", _most(range_of(x), sizes)).index for n, x in enumerate(indices(dim))}
    return max(map(abs, bounds(substitute(Rewriter(ranges).dim(dim), sizes))))


def _count(axes: Iterable[Var], sizes: Sizes) -> int:
    return math.prod(_most(axis.extent, sizes) for axis in axes)


def _reach(launch: Launch, sizes: Sizes) -> int:
    """The most terms that one sum counts through, over all its chunks."""
    stage = launch.stage
    chunks = _count([axis for axis in stage.axes if axis.name == "chunk"], sizes)
    return max((chunks * _count(total.axes, sizes) for total in stage.reductions), default=0)


def _share(
    moments: Sequence[Sequence[Buffer]], rooms: dict[Buffer, int]
) -> tuple[dict[Buffer, int], list[int]]:
    """Let buffers that are never alive together have the same slot."""
    last = {buffer: now for now, buffers in enumerate(moments) for buffer in buffers}
    slot_of: dict[Buffer, int] = {}
    slots: list[int] = []
    free: set[int] = set()
    for now, buffers in enumerate(moments):
        for buffer in (x for x in buffers if x not in slot_of):
            size = rooms[buffer]
            near = [n for n in free if size // 2 <= slots[n] <= 8 * size]
            slot = min(near, key=lambda n: (abs(slots[n] - size), n), default=len(slots))
            slots += [0] * (slot == len(slots))
            slot_of[buffer], slots[slot] = slot, max(slots[slot], size)
            free.discard(slot)
        free.update(slot_of[buffer] for buffer in buffers if last[buffer] == now)
    # Programs share blocks by rank, so the largest of each are matched with one another.
    order = sorted(range(len(slots)), key=lambda n: -slots[n])
    rank = {slot: n for n, slot in enumerate(order)}
    return {buffer: rank[slot] for buffer, slot in slot_of.items()}, [slots[n] for n in order]
