"""Where windows overlap, let each element gather from the windows that cover it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorweld._core.index import (
    Dim,
    Shape,
    Var,
    bounds,
    maximum,
    minimum,
    product,
    ravel,
    terms_of,
    total,
    unravel,
)
from tensorweld._schedule.apply.gpu.integers import both
from tensorweld._stages.expression import (
    TRUE,
    Rewriter,
    apply,
    clamp,
    holds,
    identity,
    lookups,
    reduce,
)
from tensorweld._stages.stage import Stage, Store


def are_windows(places: Shape, axes: Sequence[Var]) -> bool:
    """Whether each place moves forwards with at most two axes, and each axis moves one place."""
    moving = [[(x, n) for x, n in terms_of(p) if not x.variables.isdisjoint(axes)] for p in places]
    found = [x for terms in moving for x, n in terms if x in axes and n > 0]
    simple = sum(map(len, moving)) == len(found) == len(set(found))
    return simple and max(map(len, moving)) <= 2 and not any(map(lookups, places))


class _Step(NamedTuple):
    """An axis, and how far it moves a place."""

    axis: Var
    stride: int

    @property
    def reach(self) -> Dim:
        return self.stride * (self.axis.extent - 1)


def windows_gathered(stage: Stage, places: Shape) -> Stage:
    (store,) = stage.stores
    assert store.combine
    axes, terms, result = list[Var](), list[Var](), list[Dim]()
    moved, inside = dict[Var, Dim](), TRUE
    for place in places:
        steps = [_Step(x, n) for x, n in terms_of(place) if isinstance(x, Var)]
        if len(steps) < 2:
            axes += [step.axis for step in steps]
            result.append(place)
            continue
        # The loop goes through whichever axis has the fewer settings that reach one element.
        first, second = min(steps, steps[::-1], key=lambda pair: bounds(_overlap(*pair))[1])
        filled = product(minimum(step.axis.extent, 1) for step in steps)
        axes.append(Var(first.axis.name, (first.reach + second.reach + 1) * filled))
        terms.append(Var(f"window{len(terms)}", _overlap(first, second)))
        element = axes[-1].index
        result.append(place - total(x.axis.index * x.stride for x in steps) + element)
        one = minimum(element // first.stride, first.axis.extent - 1) - terms[-1].index
        other, miss = unravel(element - one * first.stride, (0, second.stride))
        for margin in (one, second.axis.extent - 1 - other, -miss):
            inside = both(inside, holds(margin))
        moved[first.axis] = maximum(one, 0)
        moved[second.axis] = clamp(other, second.axis.extent)
    nothing, rewriter = identity(store.combine, store.buffer.dtype), Rewriter(moved)
    counts = both(inside, rewriter.value(store.guard))
    term = apply("where", nothing.dtype, counts, rewriter.value(store.value), nothing)
    offset, value = ravel(result, store.buffer.shape), reduce(store.combine, terms, term)
    gathered = Store(store.buffer, offset, value, store.combine, distinct=True)
    return replace(stage, axes=tuple(axes), stores=(gathered,))


def _overlap(first: _Step, second: _Step) -> Dim:
    return minimum(first.axis.extent, second.reach // first.stride + 1)
