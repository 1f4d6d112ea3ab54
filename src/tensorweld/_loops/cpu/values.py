"""Emit expressions. One that depends on a lane variable becomes a vector; the rest stay scalar."""

from __future__ import annotations

from collections.abc import Iterable

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import Atom, Dim, bounds, constant_of, variables
from tensorweld._loops.arithmetic import cast
from tensorweld._loops.cpu import shuffles
from tensorweld._loops.cpu.byte_dots import Chain, add_up
from tensorweld._loops.cpu.dots import Instructions, dot
from tensorweld._loops.cpu.lanes import Lane, lane, lane_in, lanes_of
from tensorweld._loops.emitter import Emitter
from tensorweld._loops.ir import Builder, Register
from tensorweld._schedule.access import SQUARE, is_dense, lane_distances
from tensorweld._schedule.steps import FRAME, HEED, THREAD
from tensorweld._schedule.target import CACHE_LINE, DOTS
from tensorweld._stages.expression import Apply, Buffer, Load, Rewriter, Value, lookups, walk
from tensorweld._stages.stage import Store, stride


def heed(builder: Builder) -> None:
    """Return from the kernel if the call is to stop."""
    operands = map(builder.argument, (FRAME, THREAD, HEED))
    stop = builder.emit("call", dtypes.int64, 1, *operands, detail=1)
    with builder.when(stop.differs(0)):
        builder.effect("return", stop)


class Computed(Value):
    """Stands in an expression for a register that already holds its value."""

    def define(self, register: Register) -> None:
        self.register, self.dtype, self.dims = register, register.dtype, (lane(register.lanes),)


class Words(Value):
    """A vector of half floats and the one that follows it, read as one vector of 32 bits."""

    def define(self, buffer: Buffer, offset: Dim) -> None:
        self.dtype, self.buffer, self.dims = dtypes.uint32, buffer, (offset,)

    def rebuilt(self, operands: list[Value], dims: list[Dim]) -> Value:
        return Words(self.buffer, dims[0])


class VectorEmitter(Emitter):
    def __init__(self, builder: Builder, dots: Instructions = frozenset()) -> None:
        super().__init__(builder)
        self._dots = dots
        self.streams: dict[Buffer, int] = {}  # a load also fetches so many elements further on

    def combined(self, combine: str, total: Register, term: Value) -> Register:
        if isinstance(term, Apply) and term.name in DOTS:
            x, y = map(self.value, term.operands)
            return dot(term.name, total, x, y, self._dots)
        return super().combined(combine, total, term)

    def interleave(self, values: Iterable[Value]) -> None:
        """Emit together the chains of dot products in `values`, ahead of their other work."""
        chains = [x for x in walk(values, self.builder.known) if isinstance(x, Chain)]
        for chain, total in zip(chains, add_up(chains, self.value, self._dots), strict=True):
            self.builder.known[chain] = total

    def _value(self, value: Value) -> Register:
        if isinstance(value, Chain):
            return add_up([value], self.value, self._dots)[0]
        if isinstance(value, Apply) and value.name == "cast" and ("widen", 1) in self._dots:
            x = self.builder.known[value.operands[0]]
            if x.dtype == dtypes.float16:
                return cast(self.builder.pure("widen", dtypes.float32, x.lanes, x), value.dtype)
        if isinstance(value, Words):
            lanes = lanes_of(value.variables)
            both = Rewriter({lane_in(value.variables): lane(2 * lanes)}).dim(value.dims[0])
            return self.builder.pure("bitcast", value.dtype, lanes, self._load(value.buffer, both))
        return value.register if isinstance(value, Computed) else super()._value(value)

    def _variable(self, atom: Atom) -> Register:
        if not isinstance(atom, Lane):
            return super()._variable(atom)
        counts = [self.builder.constant(n, dtypes.int32) for n in range(atom.high + 1)]
        return self.builder.assemble(counts)

    def _index_dtype(self, *dims: Dim) -> DType:
        """Scalars are int64. Vectors are int32 where that is enough, since it halves the work."""
        in_vectors = any(lane_in(variables(dim)) for dim in dims)
        return self._narrowest(*dims) if in_vectors else dtypes.int64

    def _narrowest(self, *dims: Dim) -> DType:
        small = all(low >= -(2**31) and high < 2**31 for low, high in map(bounds, dims))
        return dtypes.int32 if small else dtypes.int64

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
        size = buffer.dtype.itemsize
        if not later and buffer not in self.streams:
            return
        if constant_of(offset) * size % CACHE_LINE < lanes_of(variables(offset)) * size:
            self.prefetch(buffer, Rewriter(later).dim(offset) + self.streams.get(buffer, 0))

    def prefetch(self, buffer: Buffer, offset: Dim) -> None:
        """The line of a vector's first lane."""
        first = Rewriter({lane_in(variables(offset)): 0}).dim(offset)
        self.builder.effect("prefetch", self.dim(first), detail=self.builder.use(buffer))
