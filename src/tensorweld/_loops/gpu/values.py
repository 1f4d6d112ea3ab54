"""Emit expressions and stores for one thread, with indices of the builder's width."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import Dim, Var
from tensorweld._loops.arithmetic import compute
from tensorweld._loops.emitter import Emitter
from tensorweld._loops.gpu import maths
from tensorweld._loops.gpu.builder import ThreadBuilder
from tensorweld._loops.ir import Register
from tensorweld._stages.expression import TRUE, Apply, Load, Value, walk
from tensorweld._stages.stage import Stage, Store


class ThreadEmitter(Emitter):
    """The results of reductions must be put in `builder.known` too."""

    builder: ThreadBuilder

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
        moving = set(axes)
        for item in walk(values, self.builder.known):
            if item.variables.isdisjoint(moving) and isinstance(item, Load | Apply):
                self.value(item)

    def stores(self, stores: Sequence[Store], atomic: bool) -> None:
        builder = self.builder
        ready = [(self.value(x.guard), self.dim(x.offset), self.value(x.value)) for x in stores]
        for store, (guard, offset, value) in zip(stores, ready, strict=True):
            buffer, combine = store.buffer, store.combine
            sparing = atomic and combine == "add"  # gradients are often zero, and atomics dear
            if sparing:
                guard &= value.differs(0)
            with builder.when(guard) if sparing or store.guard is not TRUE else nullcontext():
                if combine and atomic:
                    builder.accumulate(buffer, offset, value, combine)
                    continue
                if combine:
                    value = compute(combine, value.dtype, value, builder.load(buffer, offset))
                builder.store(buffer, offset, value)
