"""Emit expressions. One that depends on a lane variable becomes a vector; the rest stay scalar."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import (
    Atom,
    Binary,
    Dim,
    Least,
    Product,
    Quotient,
    Var,
    bounds,
    constant_of,
    maximum,
    terms_of,
    variables,
)
from tensorweld._loops.arithmetic import compute
from tensorweld._loops.cpu import shuffles
from tensorweld._loops.ir import Builder, Register
from tensorweld._schedule.policy.costs import SQUARE, is_dense, lane_distances
from tensorweld._schedule.steps import CACHE_LINE
from tensorweld._stages.expression import (
    Apply,
    Buffer,
    Holds,
    Load,
    Lookup,
    Number,
    Rewriter,
    Value,
    lookups,
    walk,
)
from tensorweld._stages.stage import Store, stride


class Lane(Var):
    """Counts the elements of one vector."""


def lane(lanes: int) -> Dim:
    return Lane("lane", lanes).index


def lane_in(used: Iterable[Atom]) -> Lane | None:
    return next((atom for atom in used if isinstance(atom, Lane)), None)


def lanes_of(used: Iterable[Atom]) -> int:
    found = lane_in(used)
    return found.high + 1 if found else 1


class Computed(Value):
    """Stands in an expression for a register that already holds its value."""

    def define(self, register: Register) -> None:
        self.register, self.dtype, self.dims = register, register.dtype, (lane(register.lanes),)


class Emitter:
    """Loop variables must be put in `builder.known`. Symbols that are not become arguments."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def value(self, value: Value) -> Register:
        known = self.builder.known
        for item in walk([value], known):
            known[item] = self._lookup(item) if isinstance(item, Lookup) else self._value(item)
        return known[value]

    def _value(self, value: Value) -> Register:
        if isinstance(value, Number):
            return self.builder.pure("constant", value.dtype, 1, detail=value.bits)
        if isinstance(value, Computed):
            return value.register
        if isinstance(value, Load):
            return self._load(value.buffer, value.offset)
        if isinstance(value, Apply):
            return compute(
                value.name, value.dtype, *(self.builder.known[x] for x in value.operands)
            )
        position = self.dim(value.dims[0])
        return position >= 0 if isinstance(value, Holds) else position.to(dtypes.int64)

    def combined(self, combine: str, total: Register, term: Value) -> Register:
        fusable = (
            isinstance(term, Apply) and term.name == "multiply" and dtypes.is_float(term.dtype)
        )
        if combine == "add" and fusable:
            return self.builder.apply("fma", *map(self.value, term.operands), total)
        return compute(combine, total.dtype, self.value(term), total)

    def store(self, *stores: Store) -> None:
        """Make stores to separate places, after all their loads. The caller sees to guards."""
        values = [
            self.combined(x.combine, self._load(x.buffer, x.offset), x.value)
            if x.combine
            else self.value(x.value)
            for x in stores
        ]
        for store, value in zip(stores, values, strict=True):
            vector, starts = (
                value.spread(lanes_of(variables(store.offset))),
                self._runs(store.offset),
            )
            for n, start in enumerate(starts):
                self.builder.store(store.buffer, start, vector.lane(n) if starts[1:] else vector)

    def load_squares(self, loads: Iterable[Load]) -> None:
        """Where `loads` read down neighbouring columns, read along the rows and transpose."""
        waiting = dict.fromkeys(sorted(loads, key=lambda load: constant_of(load.offset)))
        for load in waiting:
            along = lane_in(variables(load.offset))
            if along is None or along.high + 1 not in (4, 8, 16) or load in self.builder.known:
                continue
            columns = [Load(load.buffer, load.offset + n) for n in range(SQUARE)]
            if (stride(load.offset, along) or 0) >= SQUARE and all(x in waiting for x in columns):
                vectors = shuffles.transposed(load.buffer, self._runs(load.offset))
                for column, vector in zip(columns, vectors, strict=True):
                    self.builder.known.setdefault(column, vector)

    def _load(self, buffer: Buffer, offset: Dim) -> Register:
        self._look_ahead(buffer, offset)
        along = lane_in(variables(offset))
        if along and stride(offset, along) != 1:
            distances = lane_distances(offset, along, along.high + 1)
            if distances and is_dense(distances):
                return shuffles.picked(
                    buffer, self.dim(Rewriter({along: 0}).dim(offset)), distances
                )
        starts = self._runs(offset)
        lanes = lanes_of(variables(offset)) // len(starts)
        return self.builder.assemble([self.builder.load(buffer, start, lanes) for start in starts])

    def _runs(self, offset: Dim) -> list[Register]:
        """Where a vector starts if it is contiguous, and otherwise where each lane is."""
        along = lane_in(variables(offset))
        if along is None:
            return [self.dim(offset)]
        step = stride(offset, along)
        if step is None:
            offsets = self.dim(offset)
            return [offsets.lane(n) for n in range(offsets.lanes)]
        first = offset - along.index * step
        return [self.dim(first + n * step) for n in range(1 if step == 1 else along.high + 1)]

    def _look_ahead(self, buffer: Buffer, offset: Dim) -> None:
        later: dict[Atom, Dim] = {
            x: x.through(Load(x.value.buffer, x.value.offset + x.ahead))
            for x in lookups(offset)
            if x.ahead and isinstance(x.value, Load)
        }
        along, size = lane_in(variables(offset)), buffer.dtype.itemsize
        if later and constant_of(offset) * size % CACHE_LINE < lanes_of(variables(offset)) * size:
            self.prefetch(buffer, Rewriter(later | ({along: 0} if along else {})).dim(offset))

    def prefetch(self, buffer: Buffer, offset: Dim) -> None:
        self.builder.effect("prefetch", self.dim(offset), detail=self.builder.use(buffer))

    def dim(self, dim: Dim) -> Register:
        """Scalars are int64. Vectors are int32 where that is enough, since it halves the work."""
        dtype = _index_dtype(dim)
        parts = [self._atom(atom).to(dtype) * n for atom, n in terms_of(dim)]
        if constant_of(dim) or not parts:
            parts.append(self.builder.constant(constant_of(dim), dtype))
        return reduce(Register.__add__, parts)

    def _atom(self, atom: Atom) -> Register:
        builder = self.builder
        if atom in builder.known:
            return builder.known[atom]
        if isinstance(atom, Lookup):
            self.value(atom.value)
            result = self._lookup(atom)
        elif isinstance(atom, Lane):
            result = builder.assemble(
                [builder.constant(n, dtypes.int32) for n in range(atom.high + 1)]
            )
        elif isinstance(atom, Product):
            result = reduce(
                Register.__mul__, (self._atom(x).to(dtypes.int64) for x in atom.factors)
            )
        elif isinstance(atom, Binary):
            result = self._binary(atom)
        else:
            assert not isinstance(atom, Var), f"{atom} is used outside its loop"
            result = builder.argument(atom)
        builder.known[atom] = result
        return result

    def _binary(self, atom: Binary) -> Register:
        right_dim = atom.right if isinstance(atom, Least) else maximum(atom.right, 1)
        narrow = lane_in(atom.variables) and _is_small(atom.left) and _is_small(right_dim)
        dtype = dtypes.int32 if narrow else dtypes.int64
        left, right = self.dim(atom.left).to(dtype), self.dim(right_dim).to(dtype)
        if isinstance(atom, Least):
            return (left < right).choose(left, right)
        if bounds(atom.left)[0] < 0:
            return compute(
                "floor_divide" if isinstance(atom, Quotient) else "remainder", dtype, left, right
            )
        unsigned = dtypes.unsigned_like(dtype)
        opcode = "quotient" if isinstance(atom, Quotient) else "modulo"
        return self.builder.apply(opcode, left.bits_as(unsigned), right.bits_as(unsigned)).bits_as(
            dtype
        )

    def _lookup(self, lookup: Lookup) -> Register:
        value = self.builder.known[lookup.value]
        if lookup.listed:
            return value.bits_as(dtypes.uint32).to(dtypes.int64)
        narrow = value.dtype.itemsize <= 4 and _is_small(lookup.size)
        unsigned = dtypes.uint32 if narrow else dtypes.uint64
        value, last = value.to(unsigned), self.dim(maximum(lookup.size - 1, 0)).to(unsigned)
        return (value < last).choose(value, last).to(_index_dtype(lookup.index))


def _is_small(dim: Dim) -> bool:
    return bounds(dim)[0] >= -(2**31) and bounds(dim)[1] < 2**31


def _index_dtype(dim: Dim) -> DType:
    return dtypes.int32 if lane_in(variables(dim)) and _is_small(dim) else dtypes.int64
