"""Give buffers memory, and let those that are never alive together share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorweld._core.index import Dim, never_negative
from tensorweld._schedule.policy.costs import usual
from tensorweld._schedule.steps import Step, Verify, kernels_of, regions_of
from tensorweld._stages.expression import Buffer
from tensorweld._stages.stage import Stage, same_offset


@dataclass
class Memory:
    """`slots[n]` is the largest buffer in slot `n`; a per-thread slot exists for each thread."""

    slots: list[Buffer] = field(default_factory=list)
    slot_of: dict[Buffer, int] = field(default_factory=dict)


def plan_memory(steps: Sequence[Step], share: bool = True) -> Memory:
    memory = Memory()
    shared = [
        [step.buffer] if isinstance(step, Verify) else _shared_buffers(step) for step in steps
    ]
    private = [
        [buffer for buffer in kernel.buffers if buffer.per_thread]
        for region in regions_of(steps)
        for kernel in region.body
    ]
    for moments in (shared, private):
        _assign(memory, moments, share)
    return memory


def _shared_buffers(step: Step) -> list[Buffer]:
    found = (buffer for kernel in kernels_of([step]) for buffer in kernel.buffers)
    return [x for x in found if x.role != "external" and not x.per_thread]


def _assign(memory: Memory, moments: Sequence[Sequence[Buffer]], share: bool) -> None:
    """Each moment lists the buffers that are in use then."""
    last = {buffer: now for now, buffers in enumerate(moments) for buffer in buffers}
    free: list[int] = []
    for now, buffers in enumerate(moments):
        for buffer in buffers:
            if buffer in memory.slot_of:
                continue
            fitting = [slot for slot in free[-32:] if _fits(buffer, memory.slots[slot])]
            if fitting:
                slot = min(reversed(fitting), key=lambda n: usual(memory.slots[n].bytes))
                free.remove(slot)
            else:
                slot = len(memory.slots)
                memory.slots.append(buffer)
            memory.slot_of[buffer] = slot
        if share:
            free += [memory.slot_of[x] for x in dict.fromkeys(buffers) if last[x] == now]


def overwrite_in_place(stages: Sequence[Stage]) -> list[Stage]:
    """Write a tile's buffer over one that dies in making it, so that less has to stay in cache."""
    stages = list(stages)
    for now in range(len(stages)):
        stage = stages[now]
        if stage.reductions:
            continue
        written = {s.buffer for other in stages if other is not stage for s in other.stores}
        alive = {x for later in stages[now + 1 :] for x in later.buffers}
        for new in dict.fromkeys(s.buffer for s in stage.stores if s.buffer.per_thread):
            stage = stages[now]
            stores = [store for store in stage.stores if store.buffer is new]
            if new in written or not all(store.is_plain for store in stores):
                continue
            taken = alive | stage.written
            for old in (x for x in stage.buffers if x.per_thread and x not in taken):
                # Then each iteration overwrites only what it has itself just read.
                read = {load.offset for load in stage.loads if load.buffer is old}
                if (old.dtype, old.shape) == (new.dtype, new.shape) and read <= {
                    s.offset for s in stores
                }:
                    stages[now:] = [later.moved({new: same_offset(old)}) for later in stages[now:]]
                    break
    return stages


def _fits(buffer: Buffer, host: Buffer) -> bool:
    spare: Dim = host.bytes - buffer.bytes
    return buffer.role == host.role and never_negative(spare)
