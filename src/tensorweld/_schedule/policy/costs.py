"""Rough sizes and costs, for choosing between schedules. Results never depend on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from tensorweld import _ops as ops
from tensorweld._core.index import Atom, Dim, Symbol, Var, bounds, substitute, variables
from tensorweld._stages.expression import (
    Apply,
    Item,
    Load,
    Lookup,
    Reduce,
    Rewriter,
    atoms,
    lookups,
    walk,
)
from tensorweld._stages.stage import Stage, Store, stride

_USUAL_SIZE = 4096  # what a run-time size, such as the batch, is taken to be
_USUAL_GROUP = 64  # and the length of a list
SQUARE = 4  # neighbouring columns that are loaded together and transposed


def usual(dim: Dim) -> int:
    if lookups(dim):
        return min(bounds(dim)[1], _USUAL_GROUP)
    guesses = {x: min(x.high, _USUAL_SIZE) for x in variables(dim) if isinstance(x, Symbol)}
    return max(bounds(substitute(dim, guesses))[1], 1)


def iterations(axes: Iterable[Var]) -> int:
    return math.prod(usual(axis.extent) for axis in axes)


def terms(stage: Stage) -> int:
    """How often the innermost loop body runs."""
    return iterations(stage.axes) * max((iterations(x.axes) for x in stage.reductions), default=1)


@cache
def _costs() -> dict[str, int]:
    classes = (getattr(ops, name) for name in ops.__all__)
    return {x.name: x.cost for x in classes if hasattr(x, "name") and hasattr(x, "cost")}


def cost(item: Item) -> int:
    return _costs()[item.name] if isinstance(item, Apply) else 0


def body_of(reduction: Reduce) -> list[Item]:
    """What runs in a reduction's loop; the rest of its body is computed before it."""
    return [x for x in walk([reduction.body]) if not x.variables.isdisjoint(reduction.axes)]


def steps(items: Iterable[Item]) -> int:
    return sum(cost(item) + isinstance(item, Load) for item in items)


def work(stage: Stage) -> int:
    """Scalar operations, loads and stores in all."""
    inner = sum(iterations(x.axes) * max(steps(body_of(x)) // 2, 1) for x in stage.reductions)
    outer = steps(walk(stage.roots, into_sums=False)) + len(stage.stores)
    return iterations(stage.axes) * (inner + outer)


def indices(offset: Dim) -> list[Var | Lookup]:
    """What an address ranges over."""
    return [x for x in dict.fromkeys(atoms(offset)) if isinstance(x, Var | Lookup)]


def range_of(index: Var | Lookup) -> Dim:
    return index.extent if isinstance(index, Var) else index.size


def footprint(access: Load | Store) -> int:
    """The bytes that an access can reach."""
    reach = math.prod(usual(range_of(index)) for index in indices(access.offset))
    return min(reach, usual(access.buffer.size)) * access.buffer.dtype.itemsize


@lru_cache(maxsize=4096)
def lane_stride(offset: Dim, axis: Atom, lanes: int) -> int | None:
    """The distance between the lanes of an aligned vector along `axis`, if it is fixed."""
    step = stride(offset, axis)
    if step is not None or any(axis in x.variables for x in lookups(offset)):
        return step
    lane, vector = Var("lane", lanes), Var("vector", axis.high // lanes + 1)
    return stride(Rewriter({axis: vector.index * lanes + lane.index}).dim(offset), lane)


@lru_cache(maxsize=4096)
def lane_distances(offset: Dim, axis: Atom, lanes: int) -> tuple[int, ...] | None:
    """How far each lane of an aligned vector along `axis` lies from the first, if that is fixed."""
    if any(axis in x.variables for x in lookups(offset)):
        return None
    vector = Var("vector", axis.high // lanes + 1)
    places = [Rewriter({axis: vector.index * lanes + n}).dim(offset) for n in range(lanes)]
    distances = tuple(x for place in places if isinstance(x := place - places[0], int))
    return distances if len(distances) == lanes else None


def is_dense(distances: Sequence[int]) -> bool:
    """Whether lanes lie so close together that it pays to load the gaps too, and shuffle."""
    lanes = len(distances)
    return max(distances) - min(distances) < min(4, lanes // 2) * lanes
