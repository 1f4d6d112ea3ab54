"""Turn a stage's expressions and addresses into instructions, for every device."""

from __future__ import annotations

from abc import ABC, abstractmethod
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
)
from tensorweld._loops.arithmetic import cast, compute
from tensorweld._loops.ir import Builder, Register
from tensorweld._stages.expression import Apply, Buffer, Holds, Load, Lookup, Number, Value, walk


class Emitter(ABC):
    """Loop variables must be put in `builder.known`. Symbols that are not become arguments."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    @abstractmethod
    def _index_dtype(self, *dims: Dim) -> DType:
        """The integers in which this device computes with `dims`."""

    @abstractmethod
    def _narrowest(self, *dims: Dim) -> DType:
        """The narrowest of its index types that holds them."""

    def _load(self, buffer: Buffer, offset: Dim) -> Register:
        return self.builder.load(buffer, self.dim(offset))

    def _computed(self, name: str, dtype: DType, *operands: Register) -> Register:
        return compute(name, dtype, *operands)

    def _variable(self, atom: Atom) -> Register:
        assert not isinstance(atom, Var), f"{atom} is used outside its loop"
        return self.builder.argument(atom)

    def value(self, value: Value) -> Register:
        return self._narrow(value).to(value.dtype)

    def _narrow(self, value: Value) -> Register:
        """A position keeps its index's width until it is used, as int64 is slow or lacking."""
        known = self.builder.known
        if value not in known:
            for item in walk([value], known):
                known[item] = self._lookup(item) if isinstance(item, Lookup) else self._value(item)
        return known[value]

    def _value(self, value: Value) -> Register:
        builder = self.builder
        if isinstance(value, Load):
            return self._load(value.buffer, value.offset)
        if isinstance(value, Number):
            return builder.pure("constant", value.dtype, 1, detail=value.bits)
        if not isinstance(value, Apply):
            position = self.dim(value.dims[0])
            return position >= 0 if isinstance(value, Holds) else position
        if value.name == "cast":
            return cast(builder.known[value.operands[0]], value.dtype)
        operands = [builder.known[x].to(x.dtype) for x in value.operands]
        return self._computed(value.name, value.dtype, *operands)

    def combined(self, combine: str, total: Register, term: Value) -> Register:
        product = isinstance(term, Apply) and term.name == "multiply"
        if combine == "add" and product and dtypes.is_float(term.dtype):
            return self.builder.apply("fma", *map(self.value, term.operands), total)
        return compute(combine, total.dtype, self.value(term), total)

    def dim(self, dim: Dim) -> Register:
        dtype, constant = self._index_dtype(dim), constant_of(dim)
        atoms = [(self._atom(atom).to(dtype), weight) for atom, weight in terms_of(dim)]
        parts = [atom if weight == 1 else atom * weight for atom, weight in atoms]
        if constant or not parts:
            parts.append(self.builder.constant(constant, dtype))
        return reduce(Register.__add__, parts)

    def _atom(self, atom: Atom) -> Register:
        known = self.builder.known
        if atom in known:
            return known[atom]
        if isinstance(atom, Lookup):
            self._narrow(atom.value)
            result = self._lookup(atom)
        elif isinstance(atom, Product):
            widest = self._index_dtype()
            result = reduce(Register.__mul__, (self._atom(x).to(widest) for x in atom.factors))
        elif isinstance(atom, Binary):
            result = self._binary(atom)
        else:
            result = self._variable(atom)
        known[atom] = result
        return result

    def _binary(self, atom: Binary) -> Register:
        dims = atom.left, atom.right if isinstance(atom, Least) else maximum(atom.right, 1)
        dtype, whole = self._index_dtype(*dims), isinstance(atom, Quotient)
        left, right = (self.dim(dim).to(dtype) for dim in dims)
        if isinstance(atom, Least):
            return least(left, right)
        if bounds(atom.left)[0] < 0:
            return compute("floor_divide" if whole else "remainder", dtype, left, right)
        pair = (x.bits_as(dtypes.unsigned_like(dtype)) for x in (left, right))
        return self.builder.apply("quotient" if whole else "modulo", *pair).bits_as(dtype)

    def _lookup(self, lookup: Lookup) -> Register:
        value = self.builder.known[lookup.value]
        if lookup.listed:
            return value.bits_as(dtypes.unsigned_like(value.dtype)).to(self._index_dtype())
        widest = max(self._narrowest(lookup.size), value.dtype, key=lambda x: x.itemsize)
        unsigned, last = dtypes.unsigned_like(widest), self.dim(maximum(lookup.size - 1, 0))
        return least(value.to(unsigned), last.to(unsigned)).to(self._index_dtype(lookup.index))


def least(first: Register, second: Register | int) -> Register:
    return (first < second).choose(first, second)
