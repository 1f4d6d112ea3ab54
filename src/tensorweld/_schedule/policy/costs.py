"""Rough sizes and costs, for choosing between schedules."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache, lru_cache

from tensorweld import _ops as ops
from tensorweld._core.index import Dim, Symbol, Var, bounds, substitute, variables
from tensorweld._schedule.access import body_of, indices, range_of
from tensorweld._schedule.steps import Place
from tensorweld._schedule.target import DOTS
from tensorweld._stages.expression import Apply, Item, Load, lookups, walk
from tensorweld._stages.stage import Stage, Store

_USUAL_SIZE = 4096  # what a run-time size, such as the batch, is taken to be
_USUAL_GROUP = 64  # and the length of a list
_FUSED_STEPS = 2  # in a sum's loop, a load or a product mostly rides along with another step
MOST_WASTE = 8  # a buffer that took a slot this many times its size would keep out a large one


@lru_cache(maxsize=4096)
def usual(dim: Dim) -> int:
    if lookups(dim):
        return min(bounds(dim)[1], _USUAL_GROUP)
    symbols = (x for x in variables(dim) if isinstance(x, Symbol))
    guesses = {
        x: 0 if isinstance(x, Place) else min(x.high, x.usual or _USUAL_SIZE) for x in symbols
    }
    return max(bounds(substitute(dim, guesses))[1], 1)


def is_guessed(dim: Dim) -> bool:
    """Whether nothing tells what a size usually is."""
    return not all(isinstance(x, Symbol) and x.usual for x in variables(dim))


def iterations(axes: Iterable[Var]) -> int:
    return math.prod(usual(axis.extent) for axis in axes)


def terms(stage: Stage) -> int:
    """How often the innermost loop body runs."""
    return iterations(stage.axes) * max((iterations(x.axes) for x in stage.reductions), default=1)


@cache
def _costs() -> dict[str, int]:
    classes = (getattr(ops, name) for name in ops.__all__)
    found = {x.name: x.cost for x in classes if hasattr(x, "name") and hasattr(x, "cost")}
    return found | dict.fromkeys(DOTS, 1)


def cost(item: Item) -> int:
    return _costs()[item.name] if isinstance(item, Apply) else 0


def steps(items: Iterable[Item]) -> int:
    return sum(cost(item) + isinstance(item, Load) for item in items)


def work(stage: Stage) -> int:
    """Scalar operations, loads and stores in all."""
    inner = sum(
        iterations(x.axes) * max(steps(body_of(x)) // _FUSED_STEPS, 1) for x in stage.reductions
    )
    outer = steps(walk(stage.roots, into_sums=False)) + len(stage.stores)
    return iterations(stage.axes) * (inner + outer)


def footprint(access: Load | Store) -> int:
    """The bytes that an access can reach."""
    reach = math.prod(usual(range_of(index)) for index in indices(access.offset))
    return min(reach, usual(access.buffer.size)) * access.buffer.dtype.itemsize


def power_of_two(most: int) -> int:
    """The largest one up to `most`, and at least 1."""
    return 1 << max(most, 1).bit_length() - 1
