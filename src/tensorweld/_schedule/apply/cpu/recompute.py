"""Compute a large square matrix again where it is needed again, instead of keeping it.

Attention's scores would otherwise wait whole, in every layer, for the backward pass. Made again a
tile of rows at a time, they take memory in proportion to the length and not to its square.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorweld._schedule.apply.cpu.regions import Group, Member, row_dimension
from tensorweld._schedule.policy.costs import usual
from tensorweld._stages.expression import Buffer, Reduce
from tensorweld._stages.placement import LONG_AXIS
from tensorweld._stages.stage import same_offset

_MOST_TERMS = 256  # in a sum that is done again


def recompute_squares(groups: Sequence[Group]) -> None:
    """Give each group its own copies of the stages that make the squares which it reads."""
    writers: dict[Buffer, list[int]] = {}
    for number, group in enumerate(groups):
        for buffer in _written(group.members):
            writers.setdefault(buffer, []).append(number)
    for number, group in enumerate(groups):
        for square in filter(_is_square, _read(group.members)):
            source = writers.get(square, [number])[0]
            if source == number or groups[source].rows != group.rows:
                continue
            makers = _makers(square, groups[source])
            wanted = square in _read(group.members)  # it may have come along with another
            if wanted and _repeatable(makers, source, writers) and _in_step(makers, group.members):
                made = _written(makers)
                places = {old: same_offset(replace(old)) for old in made}
                # The copy may be compared with what came of the original, such as its maximum.
                groups[source].members = _in_order(groups[source].members, made)
                members = [*_in_order(makers, made), *group.members]
                group.members = [Member(stage.moved(places), row) for stage, row in members]


def _is_square(buffer: Buffer) -> bool:
    if buffer.role != "scratch" or len(buffer.shape) < 2:
        return False
    return buffer.shape[-2] == buffer.shape[-1] and usual(buffer.shape[-1]) >= LONG_AXIS


def _read(members: Sequence[Member]) -> list[Buffer]:
    return list(dict.fromkeys(load.buffer for stage, _ in members for load in stage.loads))


def _written(members: Sequence[Member]) -> set[Buffer]:
    return {buffer for stage, _ in members for buffer in stage.written}


def _makers(square: Buffer, group: Group) -> list[Member]:
    """The stages of `group` that write `square` and the squares that it is made from."""
    wanted, found = {square}, []
    for stage, row in reversed(group.members):
        if stores := tuple(store for store in stage.stores if store.buffer in wanted):
            found.append(Member(replace(stage, stores=stores), row))
            wanted |= {load.buffer for load in found[-1].stage.loads if _is_square(load.buffer)}
    return found[::-1]


def _in_order(members: Sequence[Member], squares: set[Buffer]) -> list[Member]:
    return [
        x._replace(stage=replace(x.stage, in_order=True)) if squares & x.stage.written else x
        for x in members
    ]


def _repeatable(makers: Sequence[Member], source: int, writers: dict[Buffer, list[int]]) -> bool:
    """Whether `makers`, of group `source`, are cheap and would give all the same values again."""
    for stage, _ in makers:
        plain = all(store.is_plain for store in stage.stores)
        if not plain or not all(map(_is_short, stage.reductions)):
            return False
    for buffer in _read(makers):
        # One of the makers may itself overwrite a donated input.
        last = source - 1 if buffer.role == "external" else source
        if any(number > last for number in writers.get(buffer, ())):
            return False
    return all(writers.get(buffer, [source]) == [source] for buffer in _written(makers))


def _is_short(total: Reduce) -> bool:
    """So that no schedule would add it up in parts, or swap its loops."""
    return len(total.axes) == 1 and total.axes[0].high < _MOST_TERMS


def _in_step(makers: Sequence[Member], readers: Sequence[Member]) -> bool:
    """Whether a tile of the `makers` gives a tile of the `readers` all the rows that it reads."""
    made = _written(makers)
    return all(
        row is not None and row_dimension(access, row) == len(access.buffer.shape) - 2
        for stage, row in (*makers, *readers)
        for access in stage.accesses
        if access.buffer in made
    )
