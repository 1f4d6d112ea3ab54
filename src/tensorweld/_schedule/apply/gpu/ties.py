"""Which stages must wait for which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from tensorweld._stages.expression import Buffer, Load
from tensorweld._stages.stage import Conflict, Stage, Store, may_overlap

_T = TypeVar("_T")


def ties_of(stages: Sequence[Stage]) -> dict[Stage, list[Conflict]]:
    """Unlike on a CPU, stages without a tie may run at once, so any two stores count."""
    reads: dict[Buffer, list[tuple[Stage, Load | Store]]] = defaultdict(list)
    writes: dict[Buffer, list[tuple[Stage, Load | Store]]] = defaultdict(list)
    ties: dict[Stage, list[Conflict]] = {}
    for stage in stages:
        ties[stage] = [Conflict(*write, None) for flag in stage.after for write in writes[flag]]
        for access in stage.accesses:
            earlier = writes[access.buffer] + reads[access.buffer] * isinstance(access, Store)
            ties[stage] += [Conflict(*x, access) for x in earlier if may_overlap(x[1], access)]
        for access in stage.accesses:
            (writes if isinstance(access, Store) else reads)[access.buffer].append((stage, access))
    return ties


def commutes(tie: Conflict) -> bool:
    """Whether both combine into memory in the same way, which atomics could do in any order."""
    first, second = (x.combine if isinstance(x, Store) else None for x in (tie.earlier, tie.later))
    return first is not None and first == second


def with_needs(wanted: Collection[_T], needs: Mapping[_T, Iterable[_T]]) -> set[_T]:
    """`wanted`, and all that it waits for. `needs` lists each thing after those."""
    found = set(wanted)
    for thing in reversed(list(needs)):
        if thing in found:
            found.update(needs[thing])
    return found
