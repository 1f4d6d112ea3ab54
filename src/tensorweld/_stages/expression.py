"""Scalar expressions over loop variables. They are interned, so repeated work is shared."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import (
    Atom,
    Binary,
    Dim,
    Index,
    Product,
    Shape,
    Var,
    bounds,
    maximum,
    minimum,
    never_negative,
    product,
    terms_of,
    total,
    variables,
)


@dataclass(eq=False)
class Buffer:
    """Row-major memory. The caller gives the `external` ones, and the plan makes the rest."""

    name: str
    dtype: DType
    shape: Shape
    role: Literal["external", "scratch", "workspace"]
    per_thread: bool = False

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def bytes(self) -> Dim:
        return self.size * self.dtype.itemsize


class Value:
    _interned: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()

    dtype: DType
    operands: tuple[Value, ...] = ()
    dims: Shape = ()
    children: tuple[Item, ...]
    variables: frozenset[Atom]

    def __new__(cls, *fields: Any) -> Self:
        value: Self = cls._interned.get((cls, fields))  # type: ignore[assignment]
        if value is None:
            value = super().__new__(cls)
            value.define(*fields)
            value.children = (*value.operands, *(x for dim in value.dims for x in lookups(dim)))
            found = [*(x.variables for x in value.operands), *map(variables, value.dims)]
            value.variables = frozenset().union(*found).difference(getattr(value, "axes", ()))
            value = cls._interned.setdefault((cls, fields), value)
        return value

    def define(self, *fields: Any) -> None:
        raise NotImplementedError

    def rebuilt(self, operands: list[Value], dims: list[Dim]) -> Value:
        return self


class Number(Value):
    def define(self, dtype: DType, bits: bytes) -> None:
        self.dtype, self.bits = dtype, bits


class Position(Value):
    """An index expression as an int64."""

    def define(self, dim: Dim) -> None:
        self.dtype, self.dims = dtypes.int64, (dim,)

    def rebuilt(self, operands: list[Value], dims: list[Dim]) -> Value:
        return Position(dims[0])


class Holds(Value):
    """Whether an index expression is at least zero."""

    def define(self, margin: Dim) -> None:
        self.dtype, self.dims = dtypes.bool_, (margin,)

    def rebuilt(self, operands: list[Value], dims: list[Dim]) -> Value:
        return holds(dims[0])


class Load(Value):
    def define(self, buffer: Buffer, offset: Dim) -> None:
        self.dtype, self.buffer, self.offset, self.dims = buffer.dtype, buffer, offset, (offset,)

    def rebuilt(self, operands: list[Value], dims: list[Dim]) -> Value:
        return Load(self.buffer, dims[0])


class Apply(Value):
    """An elementwise primitive, by name."""

    def define(self, name: str, dtype: DType, *operands: Value) -> None:
        self.name, self.dtype, self.operands = name, dtype, operands

    def rebuilt(self, operands: list[Value], dims: list[Dim]) -> Value:
        return apply(self.name, self.dtype, *operands)


class Reduce(Value):
    """`body` combined over `axes`. A body holds no further reduction."""

    def define(self, combine: str, axes: tuple[Var, ...], body: Value) -> None:
        self.combine, self.axes, self.body = combine, axes, body
        self.dtype, self.operands, self.dims = body.dtype, (body,), tuple(a.extent for a in axes)

    def rebuilt(self, operands: list[Value], dims: list[Dim]) -> Value:
        axes = tuple(Var(axis.name, extent) for axis, extent in zip(self.axes, dims, strict=True))
        moved = {old: new.index for old, new in zip(self.axes, axes, strict=True) if old is not new}
        return reduce(self.combine, axes, Rewriter(moved).value(operands[0]))


class Lookup(Atom):
    """A stored integer used as an index, clamped to below `size` so that no address strays.

    One that is `listed` was clamped when its list was made. If `ahead` is set, the memory that
    the list names so many entries later is worth prefetching.
    """

    def define(self, value: Value, size: Dim, listed: bool, ahead: int) -> None:
        self.value, self.size, self.listed, self.ahead = value, size, listed, ahead
        self.low, self.high = 0, max(bounds(size)[1] - 1, 0)
        self.variables = value.variables | variables(size)
        self.children: tuple[Item, ...] = (value,)

    def limit(self, upper: bool) -> Dim:
        return self.size - 1 if upper else 0

    def through(self, value: Value) -> Dim:
        return Lookup(value, self.size, self.listed, self.ahead).index


Item: TypeAlias = Value | Lookup


def number(value: Any, dtype: DType) -> Value:
    return Number(dtype, np.asarray(value, dtype).tobytes())


TRUE, FALSE = number(True, dtypes.bool_), number(False, dtypes.bool_)


def identity(combine: str, dtype: DType) -> Value:
    lowest, highest = dtypes.extremes(dtype)
    values = {"add": 0, "or": 0, "multiply": 1, "and": 1, "maximum": lowest, "minimum": highest}
    return number(values[combine], dtype)


def holds(margin: Dim) -> Value:
    if never_negative(margin):
        return TRUE
    return FALSE if never_negative(-1 - margin) else Holds(margin)


def apply(name: str, dtype: DType, *operands: Value) -> Value:
    first = operands[0]
    if name == "where" and first in (TRUE, FALSE):
        return operands[1 if first is TRUE else 2]
    if name == "and" and dtype == dtypes.bool_ and {TRUE, FALSE} & set(operands):
        return FALSE if FALSE in operands else operands[first is TRUE]
    if name == "cast" and first.dtype == dtype:
        return first
    return Apply(name, dtype, *operands)


def reduce(combine: str, axes: Iterable[Var], body: Value) -> Value:
    axes = tuple(axis for axis in axes if axis.extent != 1)
    if any(axis.extent == 0 for axis in axes) or body is identity(combine, body.dtype):
        return identity(combine, body.dtype)
    return Reduce(combine, axes, body) if axes else body


def clamp(offset: Dim, size: Dim) -> Dim:
    return (
        offset
        if never_negative(offset) and never_negative(size - 1 - offset)
        else (maximum(minimum(offset, size - 1), 0))
    )


def atoms(dim: Dim) -> Iterator[Atom]:
    """The variables, symbols and lookups that `dim` is made of. Lookups are not entered."""
    for atom, _ in terms_of(dim):
        if isinstance(atom, Binary):
            yield from atoms(atom.left)
            yield from atoms(atom.right)
        elif isinstance(atom, Product):
            for factor in atom.factors:
                yield from atoms(factor.index)
        else:
            yield atom


def lookups(dim: Dim) -> list[Lookup]:
    return [atom for atom in atoms(dim) if isinstance(atom, Lookup)]


def walk(roots: Iterable[Item], done: Container[Any] = (), into_sums: bool = True) -> list[Item]:
    """Each item once, after its children, leaving out those that are `done`."""
    order: list[Item] = []
    seen: set[Item] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, finished = stack.pop()
        if finished:
            order.append(item)
        elif item not in seen and item not in done:
            seen.add(item)
            stack.append((item, True))
            if into_sums or not isinstance(item, Reduce):
                stack.extend((child, False) for child in reversed(item.children))
    return order


def read_by(*roots: Item) -> set[Buffer]:
    return {item.buffer for item in walk(roots) if isinstance(item, Load)}


class Rewriter:
    """Replaces atoms and values throughout expressions, and simplifies what results.

    `finish` then sees each rebuilt value and may swap it for another.
    """

    def __init__(
        self, replacements: Mapping[Any, Any], finish: Callable[[Value], Value] | None = None
    ) -> None:
        self._new: dict[Any, Any] = dict(replacements)
        self._finish = finish

    def value(self, value: Value) -> Value:
        self._visit([value])
        return self._new[value]  # type: ignore[no-any-return]

    def dim(self, dim: Dim) -> Dim:
        if not isinstance(dim, Index):
            return dim
        parts = [self._atom(atom) for atom, _ in dim.terms]
        if all(new is atom.index for new, (atom, _) in zip(parts, dim.terms, strict=True)):
            return dim
        return total([dim.constant, *(p * n for p, (_, n) in zip(parts, dim.terms, strict=True))])

    def _atom(self, atom: Atom) -> Dim:
        if atom not in self._new:
            if isinstance(atom, Lookup):
                self._visit([atom])
            else:
                self._new[atom] = atom.rebuilt(self.dim)
        return self._new[atom]  # type: ignore[no-any-return]

    def _visit(self, roots: Iterable[Item]) -> None:
        new = self._new
        for item in walk(roots, new):
            if isinstance(item, Lookup):
                new[item] = item.through(new[item.value])
                continue
            operands, dims = [new[x] for x in item.operands], [self.dim(d) for d in item.dims]
            same = tuple(operands) == item.operands and tuple(dims) == item.dims
            result = item if same else item.rebuilt(operands, dims)
            new[item] = self._finish(result) if self._finish else result


def redirect(change: Callable[[Buffer, Dim], Value | None]) -> Rewriter:
    """A rewriter that offers each load to `change`."""
    return Rewriter({}, lambda x: (isinstance(x, Load) and change(x.buffer, x.offset)) or x)
