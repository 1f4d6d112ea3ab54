"""Find the last used slot of each list of ids, so that gathers and scatters can stop there.

The end joins the guard as one more condition, which changes no value. A loop reads it back from
there with `limit_of`, whatever has been done to the stage since.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.index import Dim, Var, ravel
from tensorweld._schedule.access import guard_of
from tensorweld._schedule.apply.gpu.integers import both, either, looked_up
from tensorweld._schedule.apply.gpu.races import direct_axes, is_ragged
from tensorweld._schedule.choices import Ends
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._schedule.target import MOST_TRIPS
from tensorweld._stages.expression import (
    Apply,
    Buffer,
    Holds,
    Load,
    Reduce,
    Rewriter,
    Value,
    apply,
    holds,
    read_by,
    reduce,
)
from tensorweld._stages.stage import Stage, Store, axes_over, stride


class Slots(NamedTuple):
    """A loop over `axis` in which only iterations with `guard` count."""

    owner: Reduce | Store
    axis: Var
    guard: Value
    lists: tuple[Var, ...]  # the other axes of the guard


class EndsQuestion(StageQuestion[Ends]):
    kind = Ends

    @cached_property
    def options(self) -> list[Slots]:
        stage = self.stage
        if is_ragged(stage.axes):
            return []
        found: list[tuple[Reduce | Store, Var, Value]] = [
            (total, total.axes[0], guard_of(total)[0])
            for total in stage.reductions
            if len(total.axes) == 1
        ]
        if (store := stage.stores[0]).combine and not stage.reductions:
            others = [x for x in stage.axes if x not in direct_axes(store, stage.axes)]
            found += [(store, axis, store.guard) for axis in others[-1:]]
        return [
            Slots(owner, axis, guard, tuple(x for x in stage.axes if x in guard.variables - {axis}))
            for owner, axis, guard in found
            if axis in guard.variables and isinstance(axis.extent, int) and axis.high < MOST_TRIPS
        ]

    def allows(self, choice: Ends) -> bool:
        return set(choice.loops) <= set(range(len(self.options)))


def with_ends(stages: Iterable[Stage], chooser: Chooser) -> Iterator[Stage]:
    """A gather and its gradient share the ends, as long as nothing writes the ids."""
    made: dict[tuple[Value, tuple[Var, ...]], Buffer] = {}
    for stage in stages:
        question = EndsQuestion(stage)
        chosen = chooser.ask(question).loops if question.options else ()
        changes: dict[Value, Value] = {}
        for owner, axis, guard, lists in (question.options[n] for n in dict.fromkeys(chosen)):
            shape = tuple(x.extent for x in lists)
            (axes, index), slot = axes_over(shape), Var("slot", axis.extent)
            used = Rewriter({axis: slot.index, **dict(zip(lists, index, strict=True))}).value(guard)
            end = reduce("maximum", [slot], either(used, slot.index + 1, 0))
            if (end, axes) not in made:
                made[end, axes] = Buffer("ends", dtypes.int32, shape, "workspace")
                yield Stage("list ids", axes, (Store(made[end, axes], ravel(index, shape), end),))
            found = Load(made[end, axes], ravel([x.index for x in lists], shape))
            guard = both(guard, holds(looked_up(found, axis.extent + 1) - 1 - axis.index))
            if isinstance(owner, Store):
                stage = replace(stage, stores=(replace(owner, guard=guard),))
            else:
                body = apply("where", owner.dtype, guard, *owner.body.operands[1:])
                changes[owner] = reduce(owner.combine, owner.axes, body)
        yield stage.rewritten(Rewriter(changes)) if changes else stage
        for key in [key for key in made if read_by(key[0]) & stage.written]:
            del made[key]


def limit_of(guard: Value, axis: Var) -> Dim | None:
    """A value of `axis` from which on `guard` never holds."""
    if isinstance(guard, Holds) and stride(guard.dims[0], axis) == -1:
        return guard.dims[0] + axis.index + 1
    if isinstance(guard, Apply) and guard.name == "and":
        limits = (limit_of(part, axis) for part in reversed(guard.operands))
        return next((x for x in limits if x is not None), None)
    return None
