"""Cut an axis into register blocks, and its end into smaller ones, so that nothing needs a mask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorweld._core.index import Dim, Var, bounds, ceiling_divide, minimum
from tensorweld._loops.cpu.lanes import lane
from tensorweld._loops.cpu.values import VectorEmitter


class Run(NamedTuple):
    """For each value of `counter` from `start` on, a block that covers `positions`."""

    counter: Var
    start: Dim
    positions: list[Dim]


def runs(name: str, extent: Dim, lanes: int, copies: int, may_repeat: bool = False) -> list[Run]:
    """If `may_repeat`, a short last block does some positions twice, and needs no smaller loop."""
    block = lanes * copies

    def run(stop: Dim, start: Dim, step: int, widths: list[int], base: Dim = 0) -> Run:
        counter = Var(f"{name}.{step}", stop)
        first = base + counter.index * step
        return Run(counter, start, [first + n * lanes + lane(w) for n, w in enumerate(widths)])

    rest = extent % block
    found = [run(extent // block, 0, block, [lanes] * copies)]
    if isinstance(rest, int):
        widths = [min(lanes, rest - done) for done in range(0, rest, lanes)]
        last = run(1, 0, 0, widths, extent - rest)
        if may_repeat and rest > lanes:  # a part of a vector takes several instructions to load
            last.positions[-1] = extent - lanes + lane(lanes)
        found += [last] if rest else []
    elif may_repeat and lanes == 1:
        whole = run(ceiling_divide(extent, block), 0, block, [1] * copies)
        later = [minimum(position, extent - 1) for position in whole.positions[1:]]
        return [whole._replace(positions=[whole.positions[0], *later])]
    else:
        if copies > 1:
            found.append(run(extent // lanes, extent // block * copies, lanes, [lanes]))
        if extent % lanes != 0:
            found.append(run(extent, extent // lanes * lanes, 1, [1]))
    return [run for run in found if bounds(run.counter.extent)[1] > 0]


def each_block(emitter: VectorEmitter, found: list[Run], unrolled: int = 1) -> Iterator[list[Dim]]:
    """Open each run's loop in turn, and give the positions of its block while it is open."""
    for counter, start, positions in found:
        if counter.extent == 1 and start == 0:
            yield positions
            continue
        limits = emitter.dim(start), emitter.dim(counter.extent)
        with emitter.builder.loop(*limits, unrolled) as register:
            emitter.builder.known[counter] = register
            yield positions
