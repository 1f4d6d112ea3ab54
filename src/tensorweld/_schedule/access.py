"""Exact facts about how a stage's loops move through memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tensorweld._core.index import Atom, Dim, Var
from tensorweld._stages.expression import (
    TRUE,
    Apply,
    Item,
    Load,
    Lookup,
    Reduce,
    Rewriter,
    Value,
    atoms,
    identity,
    lookups,
    walk,
)
from tensorweld._stages.stage import Stage, Store, coordinates, stride

SQUARE = 4  # neighbouring columns that can be loaded together and transposed


def body_of(reduction: Reduce) -> list[Item]:
    """What runs in a reduction's loop; the rest of its body is computed before it."""
    return [x for x in walk([reduction.body]) if not x.variables.isdisjoint(reduction.axes)]


def loads_in(reduction: Reduce) -> list[Load]:
    return [item for item in body_of(reduction) if isinstance(item, Load)]


def siblings(load: Load, total: Reduce) -> list[Load]:
    """The loads of one term that lie a fixed distance from `load`, which is one of them."""
    alike = (x for x in loads_in(total) if x.buffer is load.buffer)
    return [x for x in alike if isinstance(x.offset - load.offset, int)]


def streams(stage: Stage) -> list[Load]:
    """The loads of its sums that take another element of the caller's memory for every term."""
    return [
        load
        for total in stage.reductions
        for load in loads_in(total)
        if load.buffer.role == "external" and not lookups(load.offset)
        if load.variables.issuperset((*stage.axes, *total.axes))
    ]


def scales_blocks(stage: Stage) -> bool:
    """Whether the terms of its sums are dot products of quantised blocks."""
    inner = walk(total.body for total in stage.reductions)
    return any(isinstance(x, Apply) and x.name == "dot_bytes" for x in inner)


def guard_of(total: Reduce) -> tuple[Value, Value]:
    """When a term counts, and what it then is."""
    body = total.body
    chooses = isinstance(body, Apply) and body.name == "where"
    if chooses and body.operands[2] is identity(total.combine, total.dtype):
        return body.operands[0], body.operands[1]
    return TRUE, body


def indices(offset: Dim) -> list[Var | Lookup]:
    """What an address ranges over."""
    return [x for x in dict.fromkeys(atoms(offset)) if isinstance(x, Var | Lookup)]


def range_of(index: Var | Lookup) -> Dim:
    return index.extent if isinstance(index, Var) else index.size


def row_dimension(access: Load | Store, row: Var) -> int | None:
    """The dimension of its buffer at which an access takes exactly the current row."""
    places = coordinates(access.offset, access.buffer.shape)
    return places.index(row.index) if row.index in places else None


@lru_cache(maxsize=4096)
def lane_stride(offset: Dim, axis: Atom, lanes: int) -> int | None:
    """The distance between the lanes of an aligned vector along `axis`, if it is fixed."""
    step = stride(offset, axis)
    if step is not None or any(axis in x.variables for x in lookups(offset)):
        return step
    lane, vector = Var("lane", lanes), Var("vector", axis.high // lanes + 1)
    return stride(Rewriter({axis: vector.index * lanes + lane.index}).dim(offset), lane)


def is_strided(offset: Dim, axis: Atom, lanes: int) -> bool:
    """Whether a vector along `axis` is neither one run of memory nor one element."""
    return lane_stride(offset, axis, lanes) not in (0, 1, -1)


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
    """Whether whole loads and shuffles fetch these lanes in fewer instructions than single ones."""
    lanes = len(distances)
    return max(distances) - min(distances) < min(SQUARE, lanes // 2) * lanes
