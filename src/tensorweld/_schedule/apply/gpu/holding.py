"""Make a chain: give each workgroup some rows, and keep them in its own memory between links."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import DType
from tensorweld._core.index import Dim, Var, bounds, ceiling_divide, minimum, ravel
from tensorweld._schedule.apply.gpu.grouping import with_shared_picks
from tensorweld._schedule.apply.gpu.integers import looked_up
from tensorweld._schedule.apply.gpu.mapping import Mapper
from tensorweld._schedule.apply.gpu.races import trips
from tensorweld._schedule.apply.gpu.rows import needs_atomics, pitch_of
from tensorweld._schedule.apply.reshape import summed_in_registers
from tensorweld._schedule.choices import Holding
from tensorweld._schedule.chooser import Question
from tensorweld._schedule.launches import Chain, Grid, bindings, buffers_of, count
from tensorweld._schedule.target import THREADS, VECTOR_BYTES, WORD, GpuTarget
from tensorweld._stages.canonical import signature
from tensorweld._stages.expression import Buffer, Load, Rewriter
from tensorweld._stages.stage import Relocation, Stage, Store, axes_over, same_offset


class Held(NamedTuple):
    """A buffer whose rows a workgroup could keep, from its `first` link to its `last`."""

    buffer: Buffer
    pitch: int
    first: int
    last: int
    fetched: bool  # the chain only reads it
    exported: bool  # the chain makes it, and others read it too


@dataclass(frozen=True, eq=False)
class HoldingQuestion(Question[Holding]):
    kind = Holding

    stages: Sequence[Stage]
    users: Mapping[Buffer, Sequence[Stage]]  # in the whole program
    target: GpuTarget

    @property
    def key(self) -> Hashable:
        return signature(self.stages), tuple(x[1:] for x in self.options)

    @property
    def subject(self) -> str:
        return "+".join(dict.fromkeys(x for stage in self.stages for x in stage.name.split("+")))

    @cached_property
    def options(self) -> list[Held]:
        buffers = dict.fromkeys(buffer for stage in self.stages for buffer in stage.buffers)
        return [held for buffer in buffers if (held := self._held(buffer))]

    def _held(self, buffer: Buffer) -> Held | None:
        stages = self.stages
        uses = [(n, x) for n, own in enumerate(stages) for x in own.accesses if x.buffer is buffer]
        pitches = {pitch_of(access, stages[n].axes[0]) for n, access in uses}
        stores = [(n, access) for n, access in uses if isinstance(access, Store)]
        if len(pitches) != 1 or not (pitch := pitches.pop()) or len(stores) == len(uses):
            return None
        others = [stage for stage in self.users[buffer] if stage not in stages]
        if stores and (buffer.role == "external" or any(buffer in x.written for x in others)):
            return None
        for n, store in stores:
            if not store.is_plain and (others or not store.combine or needs_atomics(stages[n])):
                return None
        return Held(buffer, pitch, uses[0][0], uses[-1][0], not stores, bool(stores and others))

    def places(self, choice: Holding) -> tuple[dict[Held, int], dict[DType, int]]:
        """Where each starts in the memory of its dtype, and how long those are."""
        spans: dict[Held, range] = {}
        for held in sorted((self.options[n] for n in choice.buffers), key=lambda x: x.first):
            dtype, start = held.buffer.dtype, 0
            length = ceiling_divide(choice.rows * held.pitch, VECTOR_BYTES) * VECTOR_BYTES
            alive = (
                y for x, y in spans.items() if x.buffer.dtype == dtype and x.last >= held.first
            )
            for span in sorted(alive, key=lambda span: span.start):
                start = span.stop if span.start < start + length else start
            spans[held] = range(start, start + length)
        lengths: dict[DType, int] = defaultdict(int)
        for held, span in spans.items():
            lengths[held.buffer.dtype] = max(lengths[held.buffer.dtype], span.stop)
        return {held: span.start for held, span in spans.items()}, lengths

    def memory(self, choice: Holding) -> int:
        """In bytes, with the room in which threads join their sums."""
        summed = {total.dtype for stage in self.stages for total in stage.reductions}
        lengths = [*self.places(choice)[1].items(), *((dtype, THREADS) for dtype in summed)]
        least = 1 if self.target.addresses_bytes else WORD
        return sum(length * max(dtype.itemsize, least) for dtype, length in lengths)

    def allows(self, choice: Holding) -> bool:
        chosen = set(choice.buffers)
        if len(chosen) < len(choice.buffers) or not chosen <= set(range(len(self.options))):
            return False
        return choice.rows > 0 and self.memory(choice) <= self.target.workgroup_bytes


def chained(
    stages: Sequence[Stage],
    users: Mapping[Buffer, Sequence[Stage]],
    order: Buffer | None,
    mapper: Mapper,
) -> Chain | None:
    """None, if one kernel cannot reach so many buffers or loop so long.

    Rows are dealt to workgroups as `order` lists them, if it is given.
    """
    question, target = HoldingQuestion(stages, users, mapper.target), mapper.target
    if not question.allows(Holding()):
        return None
    choice = mapper.chooser.ask(question)
    rows, total = choice.rows, stages[0].axes[0].extent
    group = Var("group", ceiling_divide(total, rows))
    member = Var("member", 1 if rows == 1 else minimum(rows, total - group.index * rows))
    own = group.index * rows + member.index
    if order := order if rows > 1 else None:
        own = looked_up(Load(order, own), total)
    starts, lengths = question.places(choice)
    memories = {
        x: Buffer("held", x, (n,), "workspace", per_thread=True) for x, n in lengths.items()
    }

    def places(stage: Stage) -> dict[Buffer, Relocation]:
        shift = member.index - stage.axes[0].index
        return {
            x.buffer: _shifted(memories[x.buffer.dtype], start + shift * x.pitch)
            for x, start in starts.items()
        }

    def of_group(stage: Stage) -> Stage:
        return stage.rewritten(Rewriter({stage.axes[0]: own}), (member, *stage.axes[1:]))

    links, exported = [], [held.buffer for held in starts if held.exported]
    for number, whole in enumerate(stages):
        for held in (x for x in starts if x.fetched and x.first == number):
            links.append(mapper.mapped(of_group(_fetching(held, total, places)), chained=True))
        stage = summed_in_registers(of_group(_moved(whole, places(whole), exported)))
        for link in with_shared_picks(stage, member, rows, own) if order else [stage]:
            links.append(mapper.mapped(link, needs_atomics(whole), chained=True))
    grids = tuple(link for link in links if isinstance(link, Grid))
    reached = bindings((x for link in links for x in buffers_of(link.stage)), target)
    fits = reached <= target.most_buffers and sum(map(_trips, grids)) <= target.most_trips
    return Chain(grids, group, rows) if fits else None


def _shifted(memory: Buffer, shift: Dim) -> Relocation:
    return lambda offset: (memory, offset + shift)


def _fetching(
    held: Held, rows: Dim, places: Callable[[Stage], Mapping[Buffer, Relocation]]
) -> Stage:
    axes, index = axes_over((rows, held.pitch))
    source, stage = Load(held.buffer, ravel(index, (rows, held.pitch))), Stage("pack", axes, ())
    return replace(stage, stores=(Store(*places(stage)[held.buffer](source.offset), source),))


def _moved(stage: Stage, places: Mapping[Buffer, Relocation], exported: Iterable[Buffer]) -> Stage:
    """With the held buffers in their places. What is `exported` is stored in both."""
    twins = {buffer: replace(buffer) for buffer in exported}  # which `places` leaves alone
    extra = tuple(replace(x, buffer=twins[x.buffer]) for x in stage.stores if x.buffer in twins)
    stage = replace(stage, stores=(*stage.stores, *extra)).moved(places)
    return stage.moved({twin: same_offset(buffer) for buffer, twin in twins.items()})


def _trips(link: Grid) -> int:
    """A bound on a thread's loop iterations. An atomic may be a loop that compares and swaps."""
    stage = link.stage
    sums = sum(bounds(count(x.axes))[1] * trips(x.body) for x in set(stage.reductions))
    stores = sum(trips(store.value) + link.atomic for store in stage.stores)
    each = ceiling_divide(sums, link.lanes) + bounds(count(link.serial))[1] * stores
    return bounds(link.groups)[1] * (each + len(stage.reductions))
