"""Emit expressions and stores for one thread, with indices of the builder's width."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import reduce

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import Dim, Var, constant_of, terms_of
from tensorweld._loops.arithmetic import compute
from tensorweld._loops.emitter import Emitter
from tensorweld._loops.gpu import maths
from tensorweld._loops.gpu.builder import ThreadBuilder
from tensorweld._loops.ir import Register
from tensorweld._schedule.target import VECTOR_BYTES
from tensorweld._stages.expression import TRUE, Apply, Buffer, Load, Value, walk
from tensorweld._stages.stage import Stage, Store


class ThreadEmitter(Emitter):
    """The results of reductions must be put in `builder.known` too."""

    builder: ThreadBuilder

    def __init__(self, builder: ThreadBuilder) -> None:
        super().__init__(builder)
        self._runs: dict[tuple[Buffer, Dim], list[Dim]] = {}

    def _index_dtype(self, *dims: Dim) -> DType:
        return self.builder.index

    _narrowest = _index_dtype

    def _computed(self, name: str, dtype: DType, *operands: Register) -> Register:
        if dtypes.is_float(dtype) and (function := maths.of(name, self.builder.target)):
            return function(*operands)
        return super()._computed(name, dtype, *operands)

    def place(self, axes: Sequence[Var], position: Register) -> None:
        """Set `axes` to the iteration that comes at `position` in row-major order."""
        for axis in reversed(axes[1:]):
            position, self.builder.known[axis] = self.builder.split(position, self.dim(axis.extent))
        if axes:
            self.builder.known[axes[0]] = position

    def allowed(self, stage: Stage, inside: Register) -> Register:
        """`inside`, unless an index check that the stage waits for has failed."""
        for flag in stage.after:
            inside &= self.builder.load(flag, 0).equals(1)
        return inside

    def hoist(self, values: Iterable[Value], axes: Iterable[Var]) -> None:
        """Compute the parts of `values` that are the same all along `axes`."""
        moving, items = set(axes), walk(values, self.builder.known)
        still = [x for x in items if isinstance(x, Load | Apply) and x.variables.isdisjoint(moving)]
        self.find_vectors(still)
        for item in still:
            self.value(item)

    def find_vectors(self, values: Iterable[Value]) -> None:
        """Let the loads that `values` still need be made as vectors, where they fill one."""
        offsets: dict[Buffer, list[Dim]] = defaultdict(list)
        for item in walk(values, self.builder.known):
            if isinstance(item, Load) and self.builder.has_words(item.buffer):
                offsets[item.buffer].append(item.offset)
        self._runs = {
            (buffer, offset): run
            for buffer, own in offsets.items()
            for run in _runs(own, buffer.dtype)
            for offset in run
        }

    def _load(self, buffer: Buffer, offset: Dim) -> Register:
        if loaded := self.builder.known.get(Load(buffer, offset)):  # with a neighbour
            return loaded
        run = self._runs.get((buffer, offset), [offset])
        found = self.builder.load_run(buffer, self.dim(run[0]), len(run))
        for place, value in zip(run, found, strict=True):
            self.builder.known.setdefault(Load(buffer, place), value)
        return found[run.index(offset)]

    def stores(self, stores: Sequence[Store], atomic: bool) -> None:
        builder, runs = self.builder, self._runs_of(stores, atomic)
        self.find_vectors(x for store in stores for x in (store.guard, store.value))
        ready = [
            (self.value(run[0].guard), self.dim(run[0].offset), [self.value(x.value) for x in run])
            for run in runs
        ]
        for (store, *_), (guard, offset, values) in zip(runs, ready, strict=True):
            buffer, combine = store.buffer, store.combine
            sparing = atomic and combine == "add"  # gradients are often zero, and atomics dear
            if sparing:
                guard &= reduce(Register.__or__, (value.differs(0) for value in values))
            with builder.when(guard) if sparing or store.guard is not TRUE else nullcontext():
                if combine and atomic:
                    builder.accumulate(buffer, offset, values, combine)
                    continue
                if combine:
                    pairs = zip(values, builder.load_run(buffer, offset, len(values)), strict=True)
                    values = [compute(combine, buffer.dtype, *pair) for pair in pairs]
                builder.store_run(buffer, offset, values)

    def _runs_of(self, stores: Sequence[Store], atomic: bool) -> list[list[Store]]:
        """The stores, with those together that one instruction can make."""
        alike: dict[tuple[Buffer, Value], dict[Dim, Store]] = defaultdict(dict)
        for store in stores:
            alike[store.buffer, store.guard][store.offset] = store
        if sum(map(len, alike.values())) < len(stores):  # some meet, so their order counts
            return [[store] for store in stores]
        found = []
        for (buffer, _), own in alike.items():
            combine = next(iter(own.values())).combine
            runs = _runs(own, buffer.dtype) if self.builder.has_words(buffer) else []
            if atomic:
                able = (combine, buffer.dtype) == ("add", dtypes.float32)
                able &= self.builder.target.vector_atomics
                runs = [run for run in runs if able and len(run) == VECTOR_BYTES // 4]
            found += [[own.pop(offset) for offset in run] for run in runs]
            found += [[store] for store in own.values()]
        return found


def _runs(offsets: Iterable[Dim], dtype: DType) -> list[list[Dim]]:
    """Aligned runs of several of the `offsets` that fill whole words, as long as can be."""
    left, found = dict.fromkeys(offsets), list[list[Dim]]()
    length = VECTOR_BYTES // dtype.itemsize
    while length > 1 and length * dtype.itemsize >= 4 and len(left) > 1:
        for start in list(left):
            if all(n % length == 0 for n in (constant_of(start), *dict(terms_of(start)).values())):
                run = [start + n for n in range(length)]
                if all(offset in left for offset in run):
                    found.append(run)
                    left = {offset: None for offset in left if offset not in run}
        length //= 2
    return found
