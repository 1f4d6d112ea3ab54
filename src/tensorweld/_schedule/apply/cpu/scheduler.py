"""From stages to steps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorweld._core.index import Symbol, bounds, ceiling_divide, product, ravel
from tensorweld._schedule.apply.cpu.lists import Lister
from tensorweld._schedule.apply.cpu.packing import Packer
from tensorweld._schedule.apply.cpu.partial_sums import share_sums
from tensorweld._schedule.apply.cpu.prefetch import prefetching
from tensorweld._schedule.apply.cpu.recompute import recompute_squares
from tensorweld._schedule.apply.cpu.regions import (
    Group,
    Member,
    alone,
    form_groups,
    restricted,
    row_buffers,
    shortened,
)
from tensorweld._schedule.apply.reshape import collapsed, summed_in_registers, written_out
from tensorweld._schedule.memory import overwrite_in_place
from tensorweld._schedule.policy.costs import usual
from tensorweld._schedule.policy.cpu.blocking import choose_nest
from tensorweld._schedule.policy.cpu.tiling import choose_tiling, in_long_streams
from tensorweld._schedule.steps import (
    ROUND_START,
    TILE_START,
    Kernel,
    Region,
    Rounds,
    Step,
    Target,
    Verify,
    kernels_of,
)
from tensorweld._stages.expression import Buffer
from tensorweld._stages.stage import Stage

_ROUND_ROWS = 1024


def schedule(stages: Sequence[Stage], checks: Sequence[Buffer], target: Target) -> list[Step]:
    groups = form_groups(stages, target)
    recompute_squares(groups)
    groups = share_sums(groups, target)
    scheduler = _Scheduler(groups, target)
    steps: list[Step] = []
    last_write = {s.buffer: g for g in groups for stage in g.stages for s in stage.stores}
    verified: dict[Group, list[Step]] = defaultdict(list)
    for number, buffer in enumerate(checks):
        verified[last_write[buffer]].append(Verify(number, buffer))
    for group in groups:
        steps += [*scheduler.steps(group), *verified[group]]
    return _without_unread(steps)


class _Scheduler:
    """Schedules groups in the order in which they will run."""

    def __init__(self, groups: Sequence[Group], target: Target) -> None:
        self.target = target
        self.users = Counter(
            x for group in groups for x in {x for stage in group.stages for x in stage.buffers}
        )
        self.formulas: dict[Buffer, Stage] = {}

    def steps(self, group: Group) -> Iterator[Step]:
        outside = {x for stage in group.stages for x in stage.buffers if self.users[x] > 1}
        varying = {buffer for stage in group.stages for buffer in stage.written}
        packer = Packer(self.target, varying, self.formulas)
        main = (self._rounds if group.deferred else self._region)(group, outside, packer)
        for stage in [*group.before, *packer.once]:
            yield self._region(alone(stage, self.target), set(stage.buffers), None)
        yield main
        for stage in group.stages:
            self._update_formulas(stage)

    def _update_formulas(self, stage: Stage) -> None:
        """Track the buffers that a later pack could compute for itself, instead of copying."""
        written = stage.written
        for buffer, formula in list(self.formulas.items()):
            if not written.isdisjoint(formula.buffers):
                del self.formulas[buffer]
        store, shape = stage.stores[0], tuple(axis.extent for axis in stage.axes)
        whole = store.offset == ravel([axis.index for axis in stage.axes], shape)
        simple = len(stage.stores) == 1 and store.is_plain and not stage.reductions
        whole = whole and product(shape) == store.buffer.size and store.buffer.role == "scratch"
        if simple and whole and all(x.buffer.role == "external" for x in stage.loads):
            self.formulas[store.buffer] = stage

    def _rounds(self, group: Group, outside: set[Buffer], packer: Packer | None) -> Rounds:
        most = min(max(_ROUND_ROWS, 128 * self.target.threads), bounds(group.rows)[1])
        length = Symbol("round_rows", most)
        members = [*group.members, *(Member(x.stage, x.row) for x in group.deferred)]
        passed = row_buffers(members, outside)
        short = {old: (n, shortened(old, n, most, False)) for old, n in passed.items()}
        members = [restricted(member, ROUND_START.index, length.index, short) for member in members]
        count = len(group.members)
        parts = [replace(group, rows=length.index, members=members[:count], deferred=[], setup=[])]
        for (stage, _), (_, _, column) in zip(members[count:], group.deferred, strict=True):
            parts.append(Group(column.extent if column else 1, [Member(stage, column)]))
        kept = outside | {x for member in members[count:] for x in member.stage.buffers}
        if packer:
            packer.varying |= {new for _, new in short.values()}
        repeats = ceiling_divide(usual(group.rows), most)
        regions = [self._region(part, kept, packer, repeats) for part in parts if part.members]
        # Partial sums outlive a round, so they are cleared before the first.
        clearing = Group(group.tasks or 1, [], group.tasks, group.setup)
        first = self._region(clearing, set(), None) if group.setup else None
        return Rounds(group.rows, length, first, tuple(regions))

    def _region(
        self, group: Group, outside: set[Buffer], packer: Packer | None, repeats: int = 1
    ) -> Region:
        target = self.target
        passed = row_buffers(group.members, outside)
        tiling = choose_tiling(group, passed, target)
        members = in_long_streams(group, tiling)
        if tiling.length != group.rows:
            room = bounds(tiling.length)[1]
            short = {old: (n, shortened(old, n, room, True)) for old, n in passed.items()}
            start = TILE_START.index * tiling.granule
            members = [restricted(member, start, tiling.length, short) for member in members]
        if packer:
            packer.start_region(repeats * ceiling_divide(usual(group.rows), usual(tiling.length)))
        lister = Lister(target)
        body: list[Kernel] = []
        for origin in overwrite_in_place([member.stage for member in members]):
            listings, stage = lister.listed(origin)
            nest = choose_nest(collapsed(written_out(summed_in_registers(stage))), target, packer)
            if tiling.length != group.rows:
                nest = prefetching(nest, listings, tiling.length)
            body += [
                *listings,
                *(choose_nest(collapsed(x), target) for x in (packer.take() if packer else [])),
            ]
            body.append(replace(nest, origin=origin))
            lister.forget(origin.written)
            if packer:
                packer.forget(origin.written)
        return Region(tiling, tuple(choose_nest(x, target) for x in group.setup), tuple(body))


def _without_unread(steps: list[Step]) -> list[Step]:
    """Drop the kernels whose results are now computed by packs."""
    read = {load.buffer for kernel in kernels_of(steps) for load in kernel.stage.loads}

    def needed(kernel: Kernel) -> bool:
        return any(s.buffer.role != "scratch" or s.buffer in read for s in kernel.stage.stores)

    kept = [
        replace(step, body=tuple(filter(needed, step.body))) if isinstance(step, Region) else step
        for step in steps
    ]
    return [step for step in kept if not isinstance(step, Region) or step.body]
