"""Emit expressions and stores for one thread, with indices of the builder's width."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import reduce

from tensorweld._core import dtypes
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
)
from tensorweld._loops.arithmetic import cast, compute
from tensorweld._loops.gpu import maths
from tensorweld._loops.gpu.builder import ThreadBuilder
from tensorweld._loops.ir import Register
from tensorweld._stages.expression import (
    TRUE,
    Apply,
    Holds,
    Load,
    Lookup,
    Number,
    Position,
    Reduce,
    Value,
    walk,
)
from tensorweld._stages.stage import Stage, Store


class ThreadEmitter:
    """Loop variables and the results of reductions must be put in `builder.known`."""

    def __init__(self, builder: ThreadBuilder) -> None:
        self.builder = builder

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

    def value(self, value: Value) -> Register:
        known = self.builder.known
        for item in walk([value], known):
            known[item] = self._lookup(item) if isinstance(item, Lookup) else self._value(item)
        return known[value].to(value.dtype)

    def hoist(self, values: Iterable[Value], axes: Iterable[Var]) -> None:
        """Compute the parts of `values` that are the same all along `axes`."""
        moving = set(axes)
        for item in walk(values, self.builder.known):
            if item.variables.isdisjoint(moving) and isinstance(item, Load | Apply):
                self.value(item)

    def _value(self, value: Value) -> Register:
        builder = self.builder
        if isinstance(value, Number):
            return builder.pure("constant", value.dtype, 1, detail=value.bits)
        if isinstance(value, Load):
            return builder.load(value.buffer, self.dim(value.offset))
        if isinstance(value, Holds):
            return self.dim(value.dims[0]) >= 0
        if isinstance(value, Position):  # stays narrow until it is used, as int64 may be lacking
            return self.dim(value.dims[0])
        assert isinstance(value, Apply) and not isinstance(value, Reduce)
        if value.name == "cast":
            return cast(builder.known[value.operands[0]], value.dtype)
        operands = [builder.known[x].to(x.dtype) for x in value.operands]
        if dtypes.is_float(value.dtype) and (function := maths.of(value.name, builder.target)):
            return function(*operands)
        return compute(value.name, value.dtype, *operands)

    def combined(self, combine: str, total: Register, term: Value) -> Register:
        product = isinstance(term, Apply) and term.name == "multiply"
        if combine == "add" and product and dtypes.is_float(term.dtype):
            return self.builder.apply("fma", *map(self.value, term.operands), total)
        return compute(combine, total.dtype, self.value(term), total)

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

    def dim(self, dim: Dim) -> Register:
        parts = [self._atom(x) if n == 1 else self._atom(x) * n for x, n in terms_of(dim)]
        if constant_of(dim) or not parts:
            parts.append(self.builder.constant(constant_of(dim), self.builder.index))
        return reduce(Register.__add__, parts)

    def _atom(self, atom: Atom) -> Register:
        known = self.builder.known
        if atom in known:
            return known[atom]
        if isinstance(atom, Lookup):
            self.value(atom.value)
            result = self._lookup(atom)
        elif isinstance(atom, Product):
            result = reduce(Register.__mul__, map(self._atom, atom.factors))
        elif isinstance(atom, Binary):
            result = self._binary(atom)
        else:
            assert not isinstance(atom, Var), f"{atom} is used outside its loop"
            result = self.builder.argument(atom)
        known[atom] = result
        return result

    def _binary(self, atom: Binary) -> Register:
        left = self.dim(atom.left)
        if isinstance(atom, Least):
            return least(left, self.dim(atom.right))
        right, whole = self.dim(maximum(atom.right, 1)), isinstance(atom, Quotient)
        if bounds(atom.left)[0] < 0:
            return compute("floor_divide" if whole else "remainder", left.dtype, left, right)
        return self.builder.split(left, right)[not whole]

    def _lookup(self, lookup: Lookup) -> Register:
        value, index = self.builder.known[lookup.value], self.builder.index
        unsigned = dtypes.unsigned_like(max(index, value.dtype, key=lambda x: x.itemsize))
        last = self.dim(maximum(lookup.size - 1, 0))
        return least(value.to(unsigned), last.to(unsigned)).to(index)


def least(first: Register, second: Register) -> Register:
    return (first < second).choose(first, second)
