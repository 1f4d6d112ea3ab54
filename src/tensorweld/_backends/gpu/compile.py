"""The GPU pipeline, from a program to shaders, and what it comes to at given sizes."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorweld._backends.gpu.array import room
from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import Dim, Var, bounds, known, substitute
from tensorweld._graph.node import Sizes
from tensorweld._loops.gpu.builder import Shader
from tensorweld._loops.gpu.kernels import generate
from tensorweld._schedule.access import indices, range_of
from tensorweld._schedule.apply.gpu.scheduler import schedule
from tensorweld._schedule.choices import Choices
from tensorweld._schedule.chooser import Chooser, Policy
from tensorweld._schedule.launches import count
from tensorweld._schedule.memory import Memory, plan_memory
from tensorweld._schedule.policy.gpu.model import model
from tensorweld._schedule.report import largest
from tensorweld._schedule.target import THREADS, GpuTarget
from tensorweld._stages.expression import Buffer, Position, Rewriter
from tensorweld._stages.normalise import NormalProgram
from tensorweld._stages.pipeline import build_stages

_NARROW = 2**31 - 2**25  # leaves room for a launch's spare workgroups


class Layout(NamedTuple):
    """A compilation at some sizes."""

    index_dtype: DType
    groups: list[int]  # for each launch
    rooms: dict[Buffer, int]
    memory: Memory
    ranks: list[int]  # of its slots by size, so that programs can share blocks of one rank


class Compilation:
    """`awaited` are the buffers that come back to the host: the checks, and single numbers."""

    def __init__(
        self,
        program: NormalProgram,
        target: GpuTarget,
        given: Choices | None = None,
        policy: Policy | None = None,
    ) -> None:
        self.target, self.lowered = target, build_stages(program)
        self.checks = [buffer for _, buffer in self.lowered.checks]
        fresh = [x for x in self.lowered.outputs if x not in self.lowered.inputs]
        self.awaited = list(dict.fromkeys([*self.checks, *(x for x in fresh if x.size == 1)]))
        self.chooser = Chooser(target, policy or model(target), given)
        head, tail = schedule(self.lowered, self.awaited, target, self.chooser)
        self.launches, self.head_count = [*head, *tail], len(head)

    def shaders(self, index: DType) -> list[Shader]:
        return [generate(launch, self.target, index) for launch in self.launches]

    def layout(self, sizes: Sizes) -> Layout:
        used = [launch.buffers for launch in self.launches]
        nests = [nest for launch in self.launches for nest in launch.nests]
        shapes = {x: tuple(known(n, sizes) for n in x.shape) for some in used for x in some}
        rooms = {buffer: room(shape, buffer.dtype) for buffer, shape in shapes.items()}
        groups = [max(known(launch.groups, sizes), 0) for launch in self.launches]
        counted = [
            _furthest(dim, sizes)
            for nest in nests
            for item in nest.stage.items
            if isinstance(item, Position)
            for dim in item.dims
        ]
        counted += [*map(math.prod, shapes.values()), *(n * THREADS for n in groups)]
        for nest in nests:
            sums = [nest.terms, *(count(total.axes) for total in nest.stage.reductions)]
            counted += [largest(terms, sizes) for terms in sums]
        index = dtypes.int32 if max([0, *counted, *sizes.values()]) < _NARROW else dtypes.int64
        own = [[x for x in xs if x.role != "external" and x not in self.awaited] for xs in used]
        memory = plan_memory(own, rooms.__getitem__)
        order = sorted(range(len(memory.slots)), key=lambda n: -int(memory.slots[n].bytes))
        ranks = sorted(range(len(order)), key=order.__getitem__)
        return Layout(index, groups, rooms, memory, ranks)


def _furthest(dim: Dim, sizes: Sizes) -> int:
    found = enumerate(indices(dim))
    ranges = {x: Var(f"x{n}", largest(range_of(x), sizes)).index for n, x in found}
    return max(map(abs, bounds(substitute(Rewriter(ranges).dim(dim), sizes))))
