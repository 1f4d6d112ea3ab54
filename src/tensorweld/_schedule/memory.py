"""Give buffers memory, and let those that are never alive together share it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorweld._core.index import Dim, known, never_negative
from tensorweld._graph.node import Sizes
from tensorweld._schedule.policy.costs import MOST_WASTE, usual
from tensorweld._schedule.steps import Step, Verify, kernels_of, regions_of
from tensorweld._stages.expression import Buffer
from tensorweld._stages.flow import Choose, Point, Repeat, Swap


class Slot(NamedTuple):
    bytes: Dim
    role: str
    per_thread: bool


@dataclass
class Memory:
    slots: list[Slot] = field(default_factory=list)
    slot_of: dict[Buffer, int] = field(default_factory=dict)

    def held(self, role: str, sizes: Sizes, threads: int = 1) -> int:
        own = (slot for slot in self.slots if slot.role == role)
        return sum(known(x.bytes, sizes) * (threads if x.per_thread else 1) for x in own)


def plan_memory(
    moments: Sequence[Iterable[Buffer]],
    size: Callable[[Buffer], Dim] = lambda buffer: buffer.bytes,
    share: bool = True,
) -> Memory:
    """Each moment lists the buffers that are in use then. A slot may grow to take a larger one."""
    memory = Memory()
    last = {buffer: now for now, buffers in enumerate(moments) for buffer in buffers}
    free: dict[Hashable, dict[Dim, list[int]]] = defaultdict(dict)  # by kind, and then by size
    for now, buffers in enumerate(moments):
        for buffer in (x for x in buffers if x not in memory.slot_of):
            wanted = Slot(size(buffer), buffer.role, buffer.per_thread)
            alike = free[wanted[1:]]
            found = _nearest(wanted.bytes, alike)
            if found is None:
                memory.slot_of[buffer] = len(memory.slots)
                memory.slots.append(wanted)
                continue
            number = memory.slot_of[buffer] = alike[found].pop()
            if not alike[found]:
                del alike[found]
            if not never_negative(found - wanted.bytes):
                memory.slots[number] = wanted
        for buffer in dict.fromkeys(buffers) if share else ():
            if last[buffer] == now:
                slot = memory.slots[memory.slot_of[buffer]]
                free[slot[1:]].setdefault(slot.bytes, []).append(memory.slot_of[buffer])
    return memory


def _nearest(wanted: Dim, sizes: dict[Dim, list[int]]) -> Dim | None:
    """The smallest of `sizes` that is always enough, or else the largest that never is."""
    if wanted in sizes:
        return wanted
    near = [x for x in sizes if usual(x) <= MOST_WASTE * usual(wanted)]
    if enough := [x for x in near if never_negative(x - wanted)]:
        return min(enough, key=usual)
    return max((x for x in near if never_negative(wanted - x)), key=usual, default=None)


def plan_steps(steps: Sequence[Step], homes: Mapping[Buffer, Buffer], share: bool) -> Memory:
    """On a CPU, threads' own buffers live from kernel to kernel, and others from step to step.

    A pointer gets a slot of no size, whose entry holds an address.
    """
    lives = _Lives(homes)
    lives.follow(steps)
    private = [
        [x for x in kernel.buffers if x.per_thread and x not in region.shelves]
        for region in regions_of(steps)
        for kernel in region.body
    ]
    memory = plan_memory(lives.moments + private, share=share)
    for pointer in lives.targets:
        memory.slot_of[pointer] = len(memory.slots)
        memory.slots.append(Slot(0, pointer.role, False))
    return memory


class _Lives:
    """Finds the shared buffers that each step needs."""

    def __init__(self, homes: Mapping[Buffer, Buffer]) -> None:
        self.homes, self.moments = homes, list[list[Buffer]]()
        self.targets: dict[Buffer, dict[Buffer, None]] = {}  # all that each pointer may point into
        self.first: dict[Buffer, int] = {}

    def follow(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                start = len(self.moments)
                self.follow(step.body)
                # What was there before the loop is needed again by its next step.
                used = (x for moment in self.moments[start:] for x in moment)
                flag = [step.limit] if isinstance(step.limit, Buffer) else []
                self._use([*(x for x in used if self.first[x] < start), *flag])
            elif isinstance(step, Choose):
                self._use([step.selector])
                self.follow([x for branch in step.branches for x in branch])
            elif isinstance(step, Point):
                self.targets[step.pointer] = dict.fromkeys(self._use([step.base]))
            elif isinstance(step, Swap):
                both = dict.fromkeys(self._use([step.first, step.second]))
                self.targets[step.first] = self.targets[step.second] = both
            elif isinstance(step, Verify):
                self._use([step.buffer])
            else:
                shelves = [x for region in regions_of([step]) for x in region.shelves.values()]
                self._use([*(x for kernel in kernels_of([step]) for x in kernel.buffers), *shelves])

    def _use(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        homes = (self.homes.get(x, x) for x in buffers)
        found = dict.fromkeys(x for home in homes for x in self.targets.get(home, [home]))
        moment = [x for x in found if x.role != "external" and not x.per_thread]
        for buffer in moment:
            self.first.setdefault(buffer, len(self.moments))
        self.moments.append(moment)
        return moment
