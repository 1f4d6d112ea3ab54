"""Generate a launch: each of its parts for a range of workgroups, and a chain link by link."""

from __future__ import annotations

from tensorweld._core.dtypes import DType
from tensorweld._core.index import Dim, bounds
from tensorweld._loops.gpu.builder import Shader, ThreadBuilder
from tensorweld._loops.gpu.grids import generate_grid
from tensorweld._loops.gpu.tiles import generate_tiles
from tensorweld._loops.gpu.values import ThreadEmitter
from tensorweld._loops.ir import Register
from tensorweld._schedule.launches import Chain, Grid, Launch, buffers_of
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import Buffer


def generate(launch: Launch, target: GpuTarget, index: DType) -> Shader:
    builder = ThreadBuilder(target, index)
    emitter = ThreadEmitter(builder)
    start: Dim = 0
    for part in launch.parts:
        group = builder.group - emitter.dim(start)
        # The second test also stops the spare workgroups that a launch may have.
        with builder.when((group >= 0) & (group < emitter.dim(part.groups))):
            if isinstance(part, Chain):
                _generate_chain(emitter, part, group)
            elif isinstance(part, Grid):
                generate_grid(emitter, part, group)
            else:
                generate_tiles(emitter, part, group)
        start += part.groups
    return builder.function


def _generate_chain(emitter: ThreadEmitter, chain: Chain, group: Register) -> None:
    builder = emitter.builder
    builder.known[chain.group] = group
    for number, link in enumerate(chain.links):
        if number:
            before, after = chain.links[:number], chain.links[number:]
            builder.barrier(of_device=_meet(before, after) or _meet(after, before))
        with builder.loop(0, bounds(link.groups)[1]) as turn:
            generate_grid(emitter, link, turn)


def _meet(writers: tuple[Grid, ...], others: tuple[Grid, ...]) -> bool:
    written: set[Buffer] = {x for link in writers for x in link.stage.written}
    return any(not written.isdisjoint(buffers_of(link.stage)) for link in others)
