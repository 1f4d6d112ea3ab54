"""Estimate the cycles that a register block takes, from the instructions in its loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tensorweld._core.index import Var, ceiling_divide, variables
from tensorweld._schedule.access import body_of, is_dense, is_strided, lane_distances, loads_in
from tensorweld._schedule.policy.costs import cost, iterations, usual
from tensorweld._schedule.policy.cpu.packing import Reuse
from tensorweld._schedule.steps import Loop
from tensorweld._schedule.target import DOTS
from tensorweld._stages.expression import Apply, Item, Load, Lookup, Reduce, walk
from tensorweld._stages.stage import Stage, Store, stride

_LATENCY = 4  # cycles before a sum can take its next term
_FETCH = 1.5  # cycles to bring one vector from the second-level cache
_LOADS, _OPERATIONS, _ISSUED = 2, 2, 4  # in a cycle
_OVERLAP = 4  # the units do not overlap perfectly, so one such part of the others counts too
_LOOP = 2  # instructions that count and branch
_STORE = 2  # loads that a store is worth
_LOOKUP = 0.5  # operations that turn an id into an address
_PACKING = 2  # operations to move one element into another layout
_ADDING_LANES = 8  # operations to add up a vector
_SHUFFLED = 2  # loads that it takes to load a vector and shuffle it in
_SINGLE_LANE = 2.5  # and to load one element and insert it
_LONE_FETCH = (2, 0.5)  # vectors that a run of lone elements brings, and the most for each
_NEAR = (1, 2)  # elements between copies that share a fetch; a convolution's stride may be 2


class Tally(NamedTuple):
    """Instructions of one loop body, by the loop variables that each depends on."""

    trips: float
    loads: dict[frozenset[Var], float]
    operations: dict[frozenset[Var], float]
    fetched: dict[frozenset[Var], float]  # bytes, in units of a vector
    latency: float
    overhead: float = _LOOP


@dataclass(frozen=True)
class Estimator:
    stage: Stage
    lanes: int
    reuse: Reuse | None  # if operands may be packed

    def tallies(self, vector: Var | None, sums_in_vectors: bool) -> Iterator[Tally]:
        stage = self.stage
        outer = self._tally([*walk(stage.roots, into_sums=False), *stage.stores], vector, None)
        for total in stage.reductions:
            along = self.vector_axis(total) if sums_in_vectors else vector
            inner = self._tally(body_of(total), along, total)
            fused = isinstance(total.body, Apply) and total.body.name in ("multiply", *DOTS)
            inner.operations[self._axes(total)] += 0 if fused else 1
            inner = inner._replace(trips=iterations(total.axes), latency=_LATENCY)
            if sums_in_vectors and along:
                extent = usual(along.extent)
                # Several running totals along the sum hide both latency and overhead.
                trips = inner.trips / extent * ceiling_divide(extent, self.lanes)
                inner = inner._replace(trips=trips, latency=0, overhead=0)
                outer.operations[self._axes(total)] += _ADDING_LANES
            yield inner
        yield outer

    def vector_axis(self, total: Reduce) -> Var:
        """The axis of a sum along which its vectors would be cheapest."""

        def expense(axis: Var) -> float:
            fetches = 1 + sum(self._access(load, axis, total) for load in loads_in(total))
            return fetches / min(usual(axis.extent), self.lanes)

        return min(reversed(total.axes), key=expense)

    def is_repacked(self, load: Load, vector: Var, total: Reduce | None) -> bool:
        strided = is_strided(load.offset, vector, self.lanes)
        return strided and bool(self.reuse and self.reuse.pays_to_turn(load, vector, total))

    def _axes(self, item: Item | Store) -> frozenset[Var]:
        used = variables(item.offset) if isinstance(item, Store) else item.variables
        return frozenset(axis for axis in self.stage.axes if axis in used)

    def _tally(
        self, items: Iterable[Item | Store], vector: Var | None, total: Reduce | None
    ) -> Tally:
        tally = Tally(1, defaultdict(float), defaultdict(float), defaultdict(float), 0)
        for item in items:
            axes = self._axes(item)
            if not isinstance(item, Load | Store):
                tally.operations[axes] += _LOOKUP if isinstance(item, Lookup) else cost(item)
                continue
            weight = 1 if isinstance(item, Load) else _STORE
            self._fetch(tally, item, vector, total)
            tally.loads[axes] += weight * self._access(item, vector, total)
            if isinstance(item, Load) and vector and self.is_repacked(item, vector, total):
                assert self.reuse is not None
                moved = self.lanes / self.reuse.reads(item, total)
                tally.operations[frozenset(self.stage.axes)] += _PACKING * moved
        return tally

    def _fetch(
        self, tally: Tally, access: Load | Store, vector: Var | None, total: Reduce | None
    ) -> None:
        axes = self._axes(access)
        if vector in variables(access.offset):
            tally.fetched[axes] += 1
            return
        # A lone element brings its neighbours along, which later terms or other copies may use.
        summed = total.axes if total else ()
        run = max((usual(a.extent) for a in summed if stride(access.offset, a) == 1), default=1)
        apart = frozenset(axis for axis in axes if stride(access.offset, axis) not in _NEAR)
        for_a_run, most = _LONE_FETCH
        tally.fetched[apart] += max(1 / self.lanes, min(for_a_run / run, most))

    def _access(self, access: Load | Store, vector: Var | None, total: Reduce | None) -> float:
        """How many loads it takes to fetch one vector."""
        if vector is None or not is_strided(access.offset, vector, self.lanes):
            return 1
        if isinstance(access, Load):
            if self.is_repacked(access, vector, total):
                return 1
            distances = lane_distances(access.offset, vector, self.lanes)
            if distances and is_dense(distances):
                return _SHUFFLED * (1 + (max(distances) - min(distances)) // self.lanes)
        return _SINGLE_LANE * min(self.lanes, usual(vector.extent))


def cycles_each(tallies: list[Tally], first: Loop, second: Loop | None, lines: int = 1) -> float:
    """Cycles for one element, counting the smaller blocks at the ends of the axes.

    The `second` loop runs through its axis as many times as there are `lines`.
    """
    found = 0.0
    for copies, blocks in _blocks_of(usual(first.axis.extent), first.lanes, first.copies):
        counts = {first.axis: copies}
        if second is None:
            found += blocks * cycles(tallies, counts)
            continue
        for count, more in _blocks_of(lines * usual(second.axis.extent), 1, second.copies):
            found += blocks * more * cycles(tallies, counts | {second.axis: count})
    return found


def cycles(tallies: list[Tally], counts: dict[Var, int]) -> float:
    """For one block with so many copies along some axes."""

    def instructions(found: dict[frozenset[Var], float]) -> float:
        whole = 0.0
        for used, count in found.items():
            for axis, copies in counts.items():
                count *= copies if axis in used else 1
            whole += count
        return whole

    found = 0.0
    for tally in tallies:
        loads, operations = instructions(tally.loads), instructions(tally.operations)
        issue = (loads + operations + tally.overhead) / _ISSUED
        fetching = instructions(tally.fetched) * _FETCH
        busiest = max(loads / _LOADS, operations / _OPERATIONS, issue, fetching, tally.latency)
        found += tally.trips * (busiest + (issue + fetching) / _OVERLAP)
    return found


@cache
def _blocks_of(extent: int, lanes: int, copies: int) -> list[tuple[int, float]]:
    """The copies in each kind of block along an axis, and how many such blocks an element needs."""
    full, rest = divmod(extent, lanes * copies)
    return [
        (n, count / extent)
        for n, count in ((copies, full), (ceiling_divide(rest, lanes), 1))
        if n and count
    ]
