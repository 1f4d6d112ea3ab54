"""From stages to steps, by whatever is chosen."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tensorweld._core.index import Dim, bounds, product, ravel
from tensorweld._schedule.apply.cpu.blocks import BlocksQuestion, Setting, nest_of, regrouped
from tensorweld._schedule.apply.cpu.columns import by_columns, reuse_whole, with_slabs
from tensorweld._schedule.apply.cpu.dots import in_words
from tensorweld._schedule.apply.cpu.lists import Lister
from tensorweld._schedule.apply.cpu.packing import Packer, PacksQuestion
from tensorweld._schedule.apply.cpu.partial_sums import share_sums
from tensorweld._schedule.apply.cpu.prefetch import (
    prefetching,
    prefetching_picks,
    prefetching_slabs,
    prefetching_streams,
)
from tensorweld._schedule.apply.cpu.recompute import recompute
from tensorweld._schedule.apply.cpu.regions import Group, Member, alone, form_groups
from tensorweld._schedule.apply.cpu.repetition import Repetition
from tensorweld._schedule.apply.cpu.shelves import Early, listed_beforehand, shelved
from tensorweld._schedule.apply.cpu.tiles import (
    TilesQuestion,
    in_long_streams,
    in_place,
    restricted,
    row_buffers,
    shortened,
    tiling_of,
)
from tensorweld._schedule.apply.reshape import collapsed, summed_in_registers, written_out
from tensorweld._schedule.chooser import Chooser
from tensorweld._schedule.steps import (
    ROUND_START,
    TILE_START,
    Kernel,
    Length,
    Nest,
    Region,
    Rounds,
    Step,
    Tiling,
    Verify,
    kernels_of,
)
from tensorweld._stages.expression import Buffer
from tensorweld._stages.stage import Stage


def schedule(
    stages: Sequence[Stage],
    checks: Sequence[Buffer],
    threads: int,
    chooser: Chooser,
    loop: Repetition | None = None,
) -> list[Step]:
    groups = with_slabs(form_groups(stages, by_columns(stages, chooser), chooser), chooser)
    recompute(groups, chooser)
    groups = share_sums(groups, chooser)
    reuse_whole(groups)
    scheduler = _Scheduler(groups, threads, chooser, loop)
    steps: list[Step] = []
    last_write = {s.buffer: g for g in groups for stage in g.stages for s in stage.stores}
    verified: dict[Group, list[Step]] = defaultdict(list)
    for number, buffer in enumerate(checks):
        verified[last_write[buffer]].append(Verify(number, buffer))
    for group in groups:
        steps += [*scheduler.steps(group), *verified[group]]
    return _without_unread(steps)


@dataclass
class _Surroundings:
    """What the kernels of one group have in common."""

    packer: Packer
    settled: set[Buffer]
    passes: tuple[tuple[Dim, Dim], ...] = ()
    once: list[tuple[Stage, tuple[str, ...]]] = field(default_factory=list)  # packs, with sites
    early: list[Early] = field(default_factory=list)  # lists that serve all tiles
    by_columns: bool = False


class _Scheduler:
    """Schedules groups in the order in which they will run."""

    def __init__(
        self, groups: Sequence[Group], threads: int, chooser: Chooser, loop: Repetition | None
    ) -> None:
        self.threads, self.chooser, self.loop = threads, chooser, loop
        self.users = Counter(
            x for group in groups for x in {x for stage in group.stages for x in stage.buffers}
        )
        self.formulas: dict[Buffer, Stage] = {}  # buffers that a pack could compute for itself
        self.ingredients: dict[Buffer, list[Buffer]] = defaultdict(list)

    def steps(self, group: Group) -> Iterator[Step]:
        used = {buffer for stage in group.stages for buffer in stage.buffers}
        outside = {buffer for buffer in used if self.users[buffer] > 1}
        settled = used.difference(*(stage.written for stage in group.stages))
        around = _Surroundings(Packer(self.formulas), settled, by_columns=group.by_columns)
        main: Sequence[Step] = (
            [self._rounds(group, outside, around)]
            if group.deferred
            else self._regions(group, outside, around)
        )
        for stage, sites in [*((x, ()) for x in group.before), *around.once]:
            (region,) = self._regions(alone(stage, self.chooser), set(stage.buffers), None)
            body = (replace(kernel, sites=sites + kernel.sites) for kernel in region.body)
            region = replace(region, body=tuple(body))
            if self.loop and stage not in group.before and self.loop.reads_only_steady(stage):
                self.loop.beforehand.append(region)
            else:
                yield region
        yield from listed_beforehand(around.early)
        yield from main
        for stage in group.stages:
            self._update_formulas(stage)

    def _update_formulas(self, stage: Stage) -> None:
        for written in stage.written:
            for buffer in self.ingredients.pop(written, ()):
                self.formulas.pop(buffer, None)
        store, shape = stage.stores[0], tuple(axis.extent for axis in stage.axes)
        if len(stage.stores) > 1 or stage.reductions or store.buffer.role != "scratch":
            return
        if not store.is_plain or any(x.buffer.role != "external" for x in stage.loads):
            return
        in_order = store.offset == ravel([axis.index for axis in stage.axes], shape)
        if in_order and product(shape) == store.buffer.size:
            self.formulas[store.buffer] = stage
            for buffer in stage.buffers:
                self.ingredients[buffer].append(store.buffer)

    def _rounds(self, group: Group, outside: set[Buffer], around: _Surroundings) -> Rounds:
        length = Length("round_rows", max(min(group.round_rows, bounds(group.rows)[1]), 1))
        passed = row_buffers(group.all_members, outside)
        short = shortened(passed, length.high, False, self.chooser)
        cut = [restricted(x, ROUND_START.index, length.index, short) for x in group.all_members]
        members = iter(in_place(cut, short))
        parts = [
            replace(x, rows=length.index, members=[next(members) for _ in x.members], setup=[])
            for x in (replace(group, deferred=[]), *group.deferred)
        ]
        for part in parts[1:]:
            pairs = zip(part.members, part.pieces, strict=True)
            part.members = [
                Member(x.narrowed(*piece) if piece else x, row) for (x, row), piece in pairs
            ]
        kept = outside.union(*(stage.buffers for part in parts[1:] for stage in part.stages))
        around.passes = ((group.rows, length.index),)
        regions = [x for part in parts if part.members for x in self._regions(part, kept, around)]
        # Partial sums outlive a round, so they are cleared before the first.
        first = None
        if group.setup and group.tasks:
            tiling = Tiling(group.tasks, group.tasks, 1, 1, 1, 1)
            first = Region(tiling, tuple(map(self._plain_nest, group.setup)), ())
        return Rounds(group.rows, length, first, tuple(regions))

    def _regions(
        self, group: Group, outside: set[Buffer], around: _Surroundings | None
    ) -> list[Region]:
        chooser, members, sites = self.chooser, group.members, group.sites
        tiling = Tiling(1, group.tasks or 1, 1, 1, 1, 1, owning=group.owning)
        shelving = False
        if group.rows != 1:
            passed = row_buffers(members, outside)
            choice = chooser.ask(TilesQuestion(group, passed))
            tiling, sites = tiling_of(group, choice, self.threads), (*sites, chooser.trail[-1])
            shelving = choice.shelved
            if choice.streams:
                members = [in_long_streams(member, choice.rows) for member in members]
            if tiling.length != group.rows:
                short = shortened(passed, bounds(tiling.length)[1], True, chooser)
                start = TILE_START.index * tiling.granule
                members = [restricted(member, start, tiling.length, short) for member in members]
                members = in_place(members, short)
        body = self._kernels(members, tiling, around, tiling.owning.pieces if shelving else 1)
        region = Region(tiling, tuple(map(self._plain_nest, group.setup)), tuple(body), sites)
        if self.loop and around and not around.passes:
            region = self.loop.without_packs(region)
        return shelved(region) if shelving else [region]

    def _kernels(
        self, members: Sequence[Member], tiling: Tiling, around: _Surroundings | None, readers: int
    ) -> Iterator[Kernel]:
        chooser, by_columns = self.chooser, bool(around and around.by_columns)
        lister = Lister(chooser, readers, around.settled if around and by_columns else None)
        if around:
            around.packer.start_region()
        for origin, row in members:
            begun, earlier = len(chooser.trail), len(lister.early)
            listings, stage = lister.listed(origin)
            is_listed = stage is not origin
            stage = collapsed(written_out(summed_in_registers(stage), chooser))
            nest, once, each_tile = self._nest(stage, tiling, around)
            if by_columns and row:
                nest = prefetching_slabs(nest, tiling, chooser)
            elif is_listed and tiling.length != tiling.rows:
                nest = prefetching(nest, listings, tiling, chooser)
            elif not is_listed:
                nest = prefetching_streams(prefetching_picks(nest, chooser), chooser)
            sites = tuple(chooser.trail[begun:])
            serving: list[Kernel] = [
                *listings,
                *(self._plain_nest(collapsed(x)) for x in each_tile),
            ]
            yield from (replace(x, sites=sites + x.sites) for x in serving)
            yield replace(nest, origin=origin, sites=sites)
            lister.forget(origin.written)
            if around:
                around.once += [(pack, sites) for pack in once]
                around.packer.forget(origin.written)
                for early in lister.early[earlier:]:
                    around.early.append(early._replace(listing=replace(early.listing, sites=sites)))

    def _nest(
        self, stage: Stage, tiling: Tiling, around: _Surroundings | None
    ) -> tuple[Nest, list[Stage], list[Stage]]:
        """The nest, and the packs that it needs: once, and for each tile."""
        if not (around and stage.loads):
            return self._plain_nest(stage), [], []
        settled = frozenset(around.settled.intersection(stage.buffers))
        setting = Setting(settled, (*around.passes, (tiling.rows, tiling.length)))
        if self.loop:
            setting = self.loop.within(setting, stage, tiling)
        stage, words = in_words(stage, setting, self.chooser)
        setting = setting._replace(settled=settled.union(x for x in words if not x.per_thread))
        blocks = self.chooser.ask(BlocksQuestion(stage, setting))
        nest = nest_of(stage, blocks)
        packs = self.chooser.ask(PacksQuestion(nest, setting))
        nest, once, each_tile = around.packer.packed(nest, packs, words)
        return regrouped(nest, blocks), once, each_tile

    def _plain_nest(self, stage: Stage) -> Nest:
        blocks = self.chooser.ask(BlocksQuestion(stage))
        return replace(regrouped(nest_of(stage, blocks), blocks), sites=(self.chooser.trail[-1],))


def _without_unread(steps: list[Step]) -> list[Step]:
    """Drop the kernels whose results are now computed by packs, or again where they are read."""
    read = {load.buffer for kernel in kernels_of(steps) for load in kernel.stage.loads}

    def needed(kernel: Kernel) -> bool:
        return any(s.buffer.role != "scratch" or s.buffer in read for s in kernel.stage.stores)

    kept = [
        replace(step, body=tuple(filter(needed, step.body))) if isinstance(step, Region) else step
        for step in steps
    ]
    return [step for step in kept if not isinstance(step, Region) or step.body]
