"""A stage is `buffer[offset] = value` or `+= value` for every setting of some loop variables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from tensorweld._core.caching import cached_property
from tensorweld._core.index import Atom, Dim, Shape, Var, bounds, terms_of, unravel, variables
from tensorweld._stages.expression import (
    TRUE,
    Buffer,
    Item,
    Load,
    Reduce,
    Rewriter,
    Value,
    lookups,
    walk,
)


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Dim
    value: Value
    combine: str | None = None  # how it joins what is there; None overwrites
    guard: Value = TRUE
    distinct: bool = False  # although it looks its rows up, no two iterations meet

    @cached_property
    def is_plain(self) -> bool:
        """Whether every iteration writes an element of its own, once."""
        return self.combine is None and self.guard is TRUE and not lookups(self.offset)

    def owned_along(self, axis: Var) -> bool:
        """Whether iterations that differ in `axis` never touch the same element."""
        if (self.is_plain or self.distinct) and axis in variables(self.offset):
            return True
        places = coordinates(self.offset, self.buffer.shape)
        return any(terms_of(place) == ((axis, 1),) for place in places)

    def rewritten(self, rewriter: Rewriter) -> Store:
        offset, value = rewriter.dim(self.offset), rewriter.value(self.value)
        return Store(
            self.buffer, offset, value, self.combine, rewriter.value(self.guard), self.distinct
        )


@dataclass(frozen=True, eq=False)
class Stage:
    """In each iteration, every value is computed before any of the stores is made."""

    name: str
    axes: tuple[Var, ...]
    stores: tuple[Store, ...]
    after: tuple[Buffer, ...] = ()  # must be complete first, although they are not read
    in_order: bool = False  # each sum must add term after term, to repeat another stage's bits
    last: bool = False  # it overwrites an input, after which a call can no longer be stopped

    @cached_property
    def items(self) -> list[Item]:
        return walk(self.roots)

    @property
    def roots(self) -> list[Item]:
        found: list[Item] = [x for axis in self.axes for x in lookups(axis.extent)]
        for store in self.stores:
            found += [store.guard, store.value, *lookups(store.offset)]
        return found

    @cached_property
    def loads(self) -> list[Load]:
        return [item for item in self.items if isinstance(item, Load)]

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [item for item in self.items if isinstance(item, Reduce)]

    @cached_property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *self.stores]

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return frozenset(store.buffer for store in self.stores)

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for access in self.accesses))

    def rewritten(self, rewriter: Rewriter, axes: Iterable[Var] | None = None) -> Stage:
        kept = tuple(axis for axis in (self.axes if axes is None else axes) if axis.extent != 1)
        return replace(self, axes=kept, stores=tuple(s.rewritten(rewriter) for s in self.stores))

    def narrowed(self, axis: Var, start: Dim, part: Var) -> Stage:
        """This stage for `axis` from `start` on, with `part` counting from there."""
        axes = [part if other is axis else other for other in self.axes]
        return self.rewritten(Rewriter({axis: start + part.index}), axes)

    def moved(self, places: Mapping[Buffer, Relocation]) -> Stage:
        """This stage with some buffers replaced, for loads and stores alike."""

        def move(value: Value) -> Value:
            if isinstance(value, Load) and value.buffer in places:
                return Load(*places[value.buffer](value.offset))
            return value

        if places.keys().isdisjoint(self.buffers):
            return self
        stores = []
        for store in self.rewritten(Rewriter({}, move)).stores:
            if store.buffer in places:
                buffer, offset = places[store.buffer](store.offset)
                store = replace(store, buffer=buffer, offset=offset)
            stores.append(store)
        return replace(self, stores=tuple(stores))


Relocation = Callable[[Dim], tuple[Buffer, Dim]]


def same_offset(buffer: Buffer) -> Relocation:
    def place(offset: Dim) -> tuple[Buffer, Dim]:
        return buffer, offset

    return place


def axes_over(shape: Iterable[Dim], prefix: str = "i") -> tuple[tuple[Var, ...], Shape]:
    """Loop variables for `shape`, and the index they make. Equal domains get equal variables."""
    axes: list[Var] = []
    index: list[Dim] = []
    for size in shape:
        if size != 1:
            axes.append(Var(f"{prefix}{len(axes)}", size))
        index.append(0 if size == 1 else axes[-1].index)
    return tuple(axes), tuple(index)


@lru_cache(maxsize=4096)
def coordinates(offset: Dim, shape: Shape) -> Shape:
    return unravel(offset, shape)


def stride(offset: Dim, axis: Atom) -> int | None:
    """How far `offset` moves for one step of `axis`, if that is a fixed number."""
    step = 0
    for atom, weight in terms_of(offset):
        if atom is axis:
            step = weight
        elif axis in atom.variables:
            return None
    return step


def may_overlap(first: Load | Store, second: Load | Store) -> bool:
    if first.buffer is not second.buffer:
        return False
    # A sum may be moved to a copy of its whole buffer, so only another sum can run beside it.
    if sum(isinstance(x, Store) and x.combine is not None for x in (first, second)) == 1:
        return True
    spans = [map(bounds, coordinates(x.offset, x.buffer.shape)) for x in (first, second)]
    return all(a[0] <= b[1] and b[0] <= a[1] for a, b in zip(*spans, strict=True))


class Conflict(NamedTuple):
    """An access that must wait for one of an earlier stage. None waits for the whole buffer."""

    stage: Stage
    earlier: Load | Store
    later: Load | Store | None


class History:
    """The accesses of the stages that have been added, in order."""

    def __init__(self) -> None:
        self._reads: dict[Buffer, list[tuple[Stage, Load]]] = defaultdict(list)
        self._writes: dict[Buffer, list[tuple[Stage, Store]]] = defaultdict(list)

    def conflicts(self, stage: Stage) -> list[Conflict]:
        """What would tie `stage` to them."""
        reads, writes = self._reads, self._writes
        found = [Conflict(*write, None) for buffer in stage.after for write in writes[buffer]]
        for load in stage.loads:
            found += [Conflict(*w, load) for w in writes[load.buffer] if may_overlap(w[1], load)]
        for store in stage.stores:
            earlier: list[tuple[Stage, Load | Store]] = [*reads[store.buffer]]
            if not store.is_plain:  # plain stores fill a buffer's pieces, which are disjoint
                earlier += writes[store.buffer]
            found += [Conflict(*x, store) for x in earlier if may_overlap(x[1], store)]
        return found

    def add(self, stage: Stage) -> None:
        for load in stage.loads:
            self._reads[load.buffer].append((stage, load))
        for store in stage.stores:
            self._writes[store.buffer].append((stage, store))


def conflicts(stages: Sequence[Stage]) -> dict[Stage, list[Conflict]]:
    """For each stage, what ties it to the stages before it."""
    history, result = History(), {}
    for stage in stages:
        result[stage] = history.conflicts(stage)
        history.add(stage)
    return result
