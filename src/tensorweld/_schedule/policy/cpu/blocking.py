"""Choose a stage's vector axis, register block and loop order, by estimating cycles."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.index import Var, ceiling_divide, variables
from tensorweld._schedule.apply.cpu.packing import Packer
from tensorweld._schedule.policy.costs import (
    SQUARE,
    body_of,
    cost,
    footprint,
    indices,
    is_dense,
    iterations,
    lane_distances,
    lane_stride,
    steps,
    terms,
    usual,
)
from tensorweld._schedule.steps import Loop, Nest, Target
from tensorweld._stages.expression import (
    Apply,
    Item,
    Load,
    Lookup,
    Reduce,
    Rewriter,
    Value,
    lookups,
    reduce,
    walk,
)
from tensorweld._stages.stage import Stage, Store, stride

_LATENCY = 4  # cycles before a sum can take its next term
_FETCH = 1.5  # cycles to bring one vector from the second-level cache
_PACKING = 1.0  # cycles to move one element into another layout


class _Tally(NamedTuple):
    """Instructions of one loop body, by the loop variables that each depends on."""

    trips: float
    loads: dict[frozenset[Var], float]
    operations: dict[frozenset[Var], float]
    fetched: dict[frozenset[Var], float]  # bytes, in units of a vector
    latency: float
    overhead: float = 2  # of the loop itself


class _Choice(NamedTuple):
    cycles: float
    first: Loop | None
    second: Loop | None
    sums_in_vectors: bool = False


def choose_nest(stage: Stage, target: Target, packer: Packer | None = None) -> Nest:
    return _Blocking(stage, target, packer).best()


@dataclass
class _Blocking:
    stage: Stage
    target: Target
    packer: Packer | None

    def __post_init__(self) -> None:
        stage = self.stage
        values = [item for item in stage.items if isinstance(item, Value)]
        sizes = [
            x.dtype.itemsize for x in values if isinstance(x, Reduce) or dtypes.is_float(x.dtype)
        ]
        sizes += [min(x.dtype.itemsize, 4) for x in values]
        self.lanes = self.target.vector_bytes // max(
            *sizes, *(s.buffer.dtype.itemsize for s in stage.stores)
        )
        # Iterations can share a block only if they take the same branches and loop counts.
        summed = [axis for total in stage.reductions for axis in total.axes]
        extents = [axis.extent for axis in (*stage.axes, *summed)]
        fixed = frozenset().union(
            *map(variables, extents), *(s.guard.variables for s in stage.stores)
        )
        self.free = [axis for axis in stage.axes if axis not in fixed and self._separate(axis)]

    def _separate(self, axis: Var) -> bool:
        """Whether neighbouring iterations of `axis` store to different elements."""
        if self.stage.reductions and all(store.combine is None for store in self.stage.stores):
            return True
        return all(s.is_plain or lane_stride(s.offset, axis, self.lanes) for s in self.stage.stores)

    def best(self) -> Nest:
        choices = [c for axis in [*reversed(self.free), None] for c in self._blocks(axis, False)]
        if self.stage.reductions and not self.stage.in_order:
            choices += self._blocks(self.free[-1] if self.free else None, True)
        best = min(choices, key=lambda choice: choice.cycles)
        stage, blocks = self.stage, {x.axis: x for x in (best.first, best.second) if x}
        loops = tuple(blocks.get(axis, Loop(axis)) for axis in self._order(best))
        if not best.sums_in_vectors:
            if best.second:
                stage = stage.rewritten(
                    Rewriter({}, partial(_sliding_axis_outside, best.second.axis))
                )
            nest = Nest(stage, loops, stage)
        else:
            stage = stage.rewritten(Rewriter({}, self._vector_axis_last))
            shortest = min(usual(total.axes[-1].extent) for total in stage.reductions)
            copies = min(8 // math.prod(x.copies for x in loops), shortest // (2 * self.lanes))
            nest = Nest(stage, loops, stage, self.lanes, 1 << max(copies, 1).bit_length() - 1)
            epilogue = sum(map(cost, walk(stage.roots, into_sums=False)))
            if epilogue >= 12 and sum(loop.copies > 1 for loop in loops) == 1:
                nest = replace(nest, joins_copies=True)
        nest = replace(nest, stage=self.packer.packed(nest)) if self.packer else nest
        return _spread(nest, best.first) if best.first and self._streams(nest, best.first) else nest

    def _streams(self, nest: Nest, loop: Loop) -> bool:
        """Whether a block reads a large operand in runs so short that starting each one counts."""
        if nest.sum_lanes == 1 or loop.axis.extent % loop.copies != 0:
            return False
        return any(
            usual(load.buffer.bytes) > self.target.second_cache // 4
            and load.buffer.role == "external"
            and footprint(load) * 2 > terms(nest.stage) * load.dtype.itemsize
            and iterations(total.axes) * load.dtype.itemsize <= 32 << 10
            for total in nest.stage.reductions
            for load in body_of(total)
            if isinstance(load, Load)
        )

    def _blocks(self, first: Var | None, sums_in_vectors: bool) -> Iterator[_Choice]:
        """Every register block that fits, with vectors along `first` or along the sums."""
        lanes = 1 if sums_in_vectors or first is None else self.lanes
        tallies = list(self._tallies(first if lanes > 1 else None, sums_in_vectors))
        if first is None:
            yield _Choice(self._cycles(tallies, {}), None, None, sums_in_vectors)
        elif not self.stage.reductions:
            loop = Loop(first, lanes, self._plain_copies(first))
            second = self._across(first) or self._summed_rows(first)
            yield _Choice(self._cycles_each(tallies, loop, None), loop, second)
        else:
            vectors = ceiling_divide(usual(first.extent), lanes)
            most = 4 if sums_in_vectors else vectors if vectors <= 12 else 8
            for copies in range(1, min(vectors, most) + 1):
                loop = Loop(first, lanes, copies)
                for second in self._seconds(first, copies):
                    cycles = self._cycles_each(tallies, loop, second)
                    yield _Choice(cycles, loop, second, sums_in_vectors)

    def _seconds(self, first: Var, copies: int) -> Iterator[Loop | None]:
        yield None
        for axis in (axis for axis in self.free if axis is not first):
            for count in range(2, min(usual(axis.extent), 12) + 1):
                if copies * count + min(copies, count) + 2 <= self.target.registers:
                    yield Loop(axis, 1, count)

    def _plain_copies(self, axis: Var) -> int:
        if self._scatters():
            return 8
        count = steps(self.stage.items)
        return 4 if count <= 8 and not self._transposes(axis) else 2 if count <= 64 else 1

    def _across(self, vector: Var) -> Loop | None:
        """Copies along the rows of an operand whose columns the vectors run down."""
        if steps(self.stage.items) <= 32 and all(store.is_plain for store in self.stage.stores):
            for load in self.stage.loads:
                apart = (lane_stride(load.offset, vector, self.lanes) or 0) >= SQUARE
                if apart and not self._repacked(load, vector, None):
                    for axis in self.free:
                        if stride(load.offset, axis) == 1 and usual(axis.extent) >= SQUARE:
                            return Loop(axis, 1, SQUARE)
        return None

    def _summed_rows(self, vector: Var) -> Loop | None:
        """Rows that add to the same elements go together, which loads and stores those once."""
        stores, (*_, row, last) = self.stage.stores, (None, *self.stage.axes)
        if row is None or last is not vector or steps(self.stage.items) > 32:
            return None
        if any(lookups(s.offset) or s.guard.variables for s in stores) or lookups(row.extent):
            return None
        shared = any(store.combine and row not in variables(store.offset) for store in stores)
        return Loop(row, 1, 2) if shared and row not in variables(vector.extent) else None

    def _scatters(self) -> bool:
        """Whether the stage adds one row to several, and so should hold it in registers."""
        (store, *others), axes = self.stage.stores, self.stage.axes
        rows = [load for load in self.stage.loads if axes[-1] in load.variables]
        reused = not any(load.variables.issuperset(axes) for load in rows)
        return bool(lookups(store.offset)) and not others and reused

    def _transposes(self, axis: Var) -> bool:
        loads = (x for x in self.stage.loads if not lookups(x.offset))
        far = (x for x in loads if abs(lane_stride(x.offset, axis, self.lanes) or 0) >= 64)
        return not all(self._repacked(load, axis, None) for load in far)

    def _tallies(self, vector: Var | None, sums_in_vectors: bool) -> Iterator[_Tally]:
        outer = self._tally(
            [*walk(self.stage.roots, into_sums=False), *self.stage.stores], vector, None
        )
        for total in self.stage.reductions:
            along = self._vector_axis(total) if sums_in_vectors else vector
            inner = self._tally(body_of(total), along, total)
            fused = isinstance(total.body, Apply) and total.body.name == "multiply"
            inner.operations[self._axes(total)] += 0 if fused else 1
            inner = inner._replace(trips=iterations(total.axes), latency=_LATENCY)
            if sums_in_vectors and along:
                extent = usual(along.extent)
                # Several running totals along the sum hide both latency and overhead.
                trips = inner.trips / extent * ceiling_divide(extent, self.lanes)
                inner = inner._replace(trips=trips, latency=0, overhead=0)
                outer.operations[self._axes(total)] += 8  # adding up the lanes
            yield inner
        yield outer

    def _axes(self, item: Item | Store) -> frozenset[Var]:
        used = variables(item.offset) if isinstance(item, Store) else item.variables
        return frozenset(axis for axis in self.stage.axes if axis in used)

    def _tally(
        self, items: Iterable[Item | Store], vector: Var | None, total: Reduce | None
    ) -> _Tally:
        tally = _Tally(1, defaultdict(float), defaultdict(float), defaultdict(float), 0)
        for item in items:
            if isinstance(item, Load | Store):
                weight = 1 if isinstance(item, Load) else 2
                self._fetch(tally, item, vector, total)
                tally.loads[self._axes(item)] += weight * self._access(item, vector, total)
                if isinstance(item, Load) and vector and self._repacked(item, vector, total):
                    assert self.packer is not None
                    moved = self.lanes / self.packer.reuse(item, self.stage, total)
                    tally.operations[frozenset(self.stage.axes)] += 2 * _PACKING * moved
            else:
                tally.operations[self._axes(item)] += (
                    0.5 if isinstance(item, Lookup) else cost(item)
                )
        return tally

    def _fetch(
        self, tally: _Tally, access: Load | Store, vector: Var | None, total: Reduce | None
    ) -> None:
        axes = self._axes(access)
        if vector in variables(access.offset):
            tally.fetched[axes] += 1
            return
        # A lone element brings its neighbours along, which later terms or other copies may use.
        summed = total.axes if total else ()
        run = max((usual(a.extent) for a in summed if stride(access.offset, a) == 1), default=1)
        apart = frozenset(axis for axis in axes if stride(access.offset, axis) != 1)
        tally.fetched[apart] += max(1 / self.lanes, min(2 / run, 0.5))

    def _access(self, access: Load | Store, vector: Var | None, total: Reduce | None) -> float:
        """How many loads it takes to fetch one vector."""
        if vector is None or lane_stride(access.offset, vector, self.lanes) in (0, 1, -1):
            return 1
        if isinstance(access, Load):
            if self._repacked(access, vector, total):
                return 1
            distances = lane_distances(access.offset, vector, self.lanes)
            if distances and is_dense(distances):
                return 2 * (1 + (max(distances) - min(distances)) // self.lanes)
        return 2.5 * min(self.lanes, usual(vector.extent))

    def _repacked(self, load: Load, vector: Var, total: Reduce | None) -> bool:
        strided = lane_stride(load.offset, vector, self.lanes) not in (0, 1, -1)
        return strided and bool(
            self.packer and self.packer.can_turn(load, vector, self.stage, total)
        )

    def _vector_axis(self, total: Reduce) -> Var:
        loads = [item for item in body_of(total) if isinstance(item, Load)]

        def expense(axis: Var) -> float:
            fetches = 1 + sum(self._access(load, axis, total) for load in loads)
            return fetches / min(usual(axis.extent), self.lanes)

        return min(reversed(total.axes), key=expense)

    def _vector_axis_last(self, value: Value) -> Value:
        if not isinstance(value, Reduce):
            return value
        last = self._vector_axis(value)
        return reduce(value.combine, sorted(value.axes, key=lambda axis: axis is last), value.body)

    def _cycles_each(self, tallies: list[_Tally], first: Loop, second: Loop | None) -> float:
        """Cycles for one element, counting the smaller blocks at the ends of the axes."""
        cycles = 0.0
        for copies, blocks in _blocks_of(usual(first.axis.extent), first.lanes, first.copies):
            counts = {first.axis: copies}
            if second is None:
                cycles += blocks * self._cycles(tallies, counts)
                continue
            for count, more in _blocks_of(usual(second.axis.extent), 1, second.copies):
                cycles += blocks * more * self._cycles(tallies, counts | {second.axis: count})
        return cycles

    def _cycles(self, tallies: list[_Tally], counts: dict[Var, int]) -> float:
        def instructions(found: dict[frozenset[Var], float]) -> float:
            return sum(
                n * math.prod(c for a, c in counts.items() if a in used)
                for used, n in found.items()
            )

        cycles = 0.0
        for tally in tallies:
            loads, operations = instructions(tally.loads), instructions(tally.operations)
            issue = (loads + operations + tally.overhead) / 4
            fetching = instructions(tally.fetched) * _FETCH
            busiest = max(loads / 2, operations / 2, issue, fetching, tally.latency)
            # The units do not overlap perfectly, so the others count a little too.
            cycles += tally.trips * (busiest + (issue + fetching) / 4)
        return cycles

    def _order(self, choice: _Choice) -> list[Var]:
        """Columns go innermost, unless the same block of them serves many rows."""
        axes = list(self.stage.axes)
        if choice.first is None:
            return axes
        column = choice.first.axis
        axes.remove(column)
        position = len(axes)
        if self._scatters() and not self.stage.reductions:
            position = 0
        elif self._transposes(column) and not self.stage.reductions:
            position = max(position - 1, 0)
        for total in self.stage.reductions:
            for load in (x for x in body_of(total) if isinstance(x, Load)):
                direct = indices(load.offset)
                sparse = any(not x.variables.isdisjoint(total.axes) for x in lookups(load.offset))
                limit = self.target.first_cache if sparse else self.target.second_cache // 2
                if column in direct and footprint(load) > limit:
                    sharing = (
                        n
                        for n, a in enumerate(axes)
                        if a not in (direct if sparse else load.variables)
                    )
                    position = min(position, next(sharing, position))
        return [*axes[:position], column, *axes[position:]]


def _spread(nest: Nest, loop: Loop) -> Nest:
    """Take a block's rows from far apart, so that each copy reads one long stream."""
    axis, copies = loop.axis, loop.copies
    part, within = Var("part", copies), Var(axis.name, axis.extent // copies)
    loops = [
        x
        for old in nest.loops
        for x in ([Loop(within), Loop(part, 1, copies)] if old is loop else [old])
    ]
    loops = [x for x in loops if x.axis.extent != 1]
    changes = Rewriter({axis: part.index * within.extent + within.index})
    return replace(
        nest, stage=nest.stage.rewritten(changes, (x.axis for x in loops)), loops=tuple(loops)
    )


def _sliding_axis_outside(unrolled: Var, value: Value) -> Value:
    """Copies that slide along the innermost loop would share loads, and run out of registers."""
    if not isinstance(value, Reduce) or len(value.axes) < 2:
        return value
    *outer, before, last = value.axes
    loads = [item for item in body_of(value) if isinstance(item, Load)]
    if usual(last.extent) < 8 and any(
        stride(x.offset, last) == stride(x.offset, unrolled) != 0 for x in loads
    ):
        return reduce(value.combine, [*outer, last, before], value.body)
    return value


@cache
def _blocks_of(extent: int, lanes: int, copies: int) -> list[tuple[int, float]]:
    """The copies in each kind of block along an axis, and how many such blocks an element needs."""
    full, rest = divmod(extent, lanes * copies)
    return [
        (n, count / extent)
        for n, count in ((copies, full), (ceiling_divide(rest, lanes), 1))
        if n and count
    ]
