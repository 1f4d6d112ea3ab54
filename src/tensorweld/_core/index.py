"""Integer expressions for sizes and addresses, kept in one simplified form.

A `Dim` is an int, or an `Index`: a constant plus a weighted sum of atoms. Every atom knows its
bounds, which is what lets `(8 * i + lane) // 8` become `i`, and so lets a chain of views
collapse into one address.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NoReturn, Self, TypeAlias, overload
from weakref import WeakValueDictionary

from tensorweld._core.caching import cached_property
from tensorweld._core.errors import TraceError

LARGEST = 2**62  # stands for "no known bound"


class Atom:
    """A term that the algebra cannot take apart. Atoms are interned, so `is` compares them."""

    _interned: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()
    _serials: ClassVar[itertools.count[int]] = itertools.count()

    low: int
    high: int
    variables: frozenset[Atom]
    order: tuple[str, int]

    def __new__(cls, *fields: Any) -> Self:
        atom: Self = cls._interned.get((cls, fields))  # type: ignore[assignment]
        if atom is None:
            atom = super().__new__(cls)
            atom.order = ("~", next(cls._serials))
            atom.define(*fields)
            atom = cls._interned.setdefault((cls, fields), atom)
        return atom

    def define(self, *fields: Any) -> None:
        raise NotImplementedError

    def rebuilt(self, change: Callable[[Dim], Dim]) -> Dim:
        """This atom with `change` applied to the expressions inside it."""
        return self.index

    def limit(self, upper: bool) -> Dim:
        """A bound that may mention symbols, where `low` and `high` are only numbers."""
        return self.high if upper else self.low

    @cached_property
    def index(self) -> Dim:
        return self.low if self.low == self.high else Index(((self, 1),), 0)


class Symbol(Atom):
    """A non-negative number that is given at run time, such as the batch size.

    What it `usual`ly is may guide a schedule, and promises nothing.
    """

    def define(self, name: str, high: int = LARGEST, usual: int | None = None) -> None:
        self.name, self.low, self.high, self.usual = name, 0, high, usual
        self.variables, self.order = frozenset([self]), (name, self.order[1])

    def limit(self, upper: bool) -> Dim:
        return self.index

    def __repr__(self) -> str:
        return self.name


class Var(Atom):
    """A loop variable that runs from 0 up to, but not including, `extent`."""

    def define(self, name: str, extent: Dim) -> None:
        self.name, self.extent = name, extent
        self.low, self.high = 0, max(bounds(extent)[1] - 1, 0)
        self.variables, self.order = frozenset([self]), (name, self.order[1])

    def limit(self, upper: bool) -> Dim:
        return self.extent - 1 if upper else 0

    def __repr__(self) -> str:
        return self.name


class Binary(Atom):
    """An operation on two expressions that simplification could not remove."""

    form: ClassVar[str]

    def define(self, left: Dim, right: Dim) -> None:
        self.left, self.right = left, right
        self.variables = variables(left) | variables(right)
        self.low, self.high = self.span(*bounds(left), *bounds(right))

    def span(self, left_low: int, left_high: int, low: int, high: int) -> tuple[int, int]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.form.format(self.left, self.right)


class Quotient(Binary):
    """Floor division by a positive number."""

    form = "({})//({})"

    def span(self, left_low: int, left_high: int, low: int, high: int) -> tuple[int, int]:
        corners = [a // max(b, 1) for a in (left_low, left_high) for b in (low, high)]
        return min(corners), max(corners)

    def rebuilt(self, change: Callable[[Dim], Dim]) -> Dim:
        return divide(change(self.left), change(self.right))[0]


class Residue(Binary):
    """What floor division by a positive number leaves."""

    form = "({})%({})"

    def span(self, left_low: int, left_high: int, low: int, high: int) -> tuple[int, int]:
        return 0, max(high - 1, 0)

    def rebuilt(self, change: Callable[[Dim], Dim]) -> Dim:
        return divide(change(self.left), change(self.right))[1]

    def limit(self, upper: bool) -> Dim:
        return self.right - 1 if upper else 0


class Least(Binary):
    form = "min({}, {})"

    def span(self, left_low: int, left_high: int, low: int, high: int) -> tuple[int, int]:
        return min(left_low, low), min(left_high, high)

    def rebuilt(self, change: Callable[[Dim], Dim]) -> Dim:
        return minimum(change(self.left), change(self.right))


class Product(Atom):
    def define(self, *factors: Atom) -> None:
        self.factors = factors
        self.variables = frozenset().union(*(factor.variables for factor in factors))
        self.low = self.high = 1
        for factor in factors:
            corners = [a * b for a in (self.low, self.high) for b in (factor.low, factor.high)]
            self.low, self.high = min(corners), max(corners)

    def rebuilt(self, change: Callable[[Dim], Dim]) -> Dim:
        return product(change(factor.index) for factor in self.factors)

    def limit(self, upper: bool) -> Dim:
        if any(factor.low < 0 for factor in self.factors):
            return super().limit(upper)
        return product(factor.limit(upper) for factor in self.factors)

    def __repr__(self) -> str:
        return "*".join(map(repr, self.factors))


class Index:
    """A size or an address that is only known at run time."""

    __slots__ = ("_hash", "constant", "high", "low", "terms", "variables")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms, self.constant, self._hash = terms, constant, hash((terms, constant))
        self.low = self.high = constant
        self.variables: frozenset[Atom] = frozenset()
        for atom, weight in terms:
            self.low += weight * (atom.low if weight > 0 else atom.high)
            self.high += weight * (atom.high if weight > 0 else atom.low)
            self.variables |= atom.variables

    def __eq__(self, other: object) -> bool:
        return type(other) is Index and (self.terms, self.constant) == (other.terms, other.constant)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return total((self, other)) if isinstance(other, int | Index) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return _assemble({atom: n * other for atom, n in self.terms}, self.constant * other)
        if not isinstance(other, Index):
            return NotImplemented
        crossed = [
            _monomial(factors_of(a) + factors_of(b)) * (m * n)
            for a, m in self.terms
            for b, n in other.terms
        ]
        return total([*crossed, self * other.constant, (other - other.constant) * self.constant])

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return divide(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return divide(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return divide(other, self)[1]

    def _unknown(self, *_: object) -> NoReturn:
        raise TraceError(
            f"the size `{self}` is only known at run time, so Python cannot count with it or "
            "compare it; use it in shapes and in arithmetic with tensors"
        )

    __int__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = _unknown

    def __repr__(self) -> str:
        parts = [{1: "", -1: "-"}.get(n, f"{n}*") + repr(atom) for atom, n in self.terms]
        parts += [str(self.constant)] if self.constant else []
        return " + ".join(parts).replace("+ -", "- ")


Dim: TypeAlias = int | Index
Shape: TypeAlias = tuple[Dim, ...]


def bounds(dim: Dim) -> tuple[int, int]:
    return (dim.low, dim.high) if isinstance(dim, Index) else (dim, dim)


def variables(dim: Dim) -> frozenset[Atom]:
    """The loop variables and symbols that `dim` depends on."""
    return dim.variables if isinstance(dim, Index) else frozenset()


def terms_of(dim: Dim) -> tuple[tuple[Atom, int], ...]:
    return dim.terms if isinstance(dim, Index) else ()


def constant_of(dim: Dim) -> int:
    return dim.constant if isinstance(dim, Index) else dim


def factors_of(atom: Atom) -> tuple[Atom, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def _monomial(factors: Sequence[Atom]) -> Dim:
    if len(factors) < 2:
        return factors[0].index if factors else 1
    return Product(*sorted(factors, key=lambda atom: atom.order)).index


def _assemble(weights: Mapping[Atom, int], constant: int) -> Dim:
    terms = sorted((term for term in weights.items() if term[1]), key=lambda term: term[0].order)
    return Index(tuple(terms), constant) if terms else constant


def total(dims: Iterable[Dim]) -> Dim:
    weights: dict[Atom, int] = {}
    constant = 0
    for dim in dims:
        constant += constant_of(dim)
        for atom, weight in terms_of(dim):
            weights[atom] = weights.get(atom, 0) + weight
    return _rejoined(_assemble(weights, constant))


def _rejoined(dim: Dim) -> Dim:
    """`x // n * n + x % n` is `x`. This is how a reshape and its inverse cancel."""
    for atom, weight in terms_of(dim):
        if isinstance(atom, Residue) and len(terms_of(dim)) > 1:
            whole = divide(atom.left, atom.right)[0] * atom.right * weight
            if terms_of(whole) and set(terms_of(whole)) <= set(terms_of(dim)):
                return total([dim, -whole, atom.index * -weight, atom.left * weight])
    return dim


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def never_negative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved. False means "not known"."""
    low, high = bounds(dim)
    if low >= 0 or high < 0:
        return low >= 0
    floor = total([constant_of(dim), *(atom.limit(n < 0) * n for atom, n in terms_of(dim))])
    return floor != dim and never_negative(floor)


def minimum(first: Dim, second: Dim) -> Dim:
    if never_negative(second - first):
        return first
    return second if never_negative(first - second) else Least(first, second).index


def maximum(first: Dim, second: Dim) -> Dim:
    return -minimum(-first, -second)


def divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Floor division by a positive divisor, and its remainder."""
    if divisor in (0, 1):  # a size of 0 only divides the addresses of an empty tensor
        return dividend, 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    whole, rest = _multiples(dividend, divisor)
    if rest == 0 or (never_negative(rest) and never_negative(divisor - 1 - rest)):
        return whole, rest
    if isinstance(divisor, Index):
        if rest == divisor:
            return whole + 1, 0
        return whole + Quotient(rest, divisor).index, Residue(rest, divisor).index
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return whole + low // divisor, rest - low // divisor * divisor
    for step in sorted({math.gcd(weight, divisor) for _, weight in terms_of(rest)}, reverse=True):
        # Terms that together stay below `step` cannot carry, so they pass to the remainder.
        coarse, fine = _multiples(rest, step)
        if step > 1 and bounds(fine)[0] >= 0 and bounds(fine)[1] < step:
            quotient, remainder = divide(coarse, divisor // step)
            return whole + quotient, remainder * step + fine
    quotient, remainder = Quotient(rest, divisor).index, Residue(rest, divisor).index
    match terms_of(rest), constant_of(rest):
        case ((Quotient(left=inner, right=int(first)), 1),), 0:
            quotient = divide(inner, first * divisor)[0]
        case ((Residue(left=inner, right=int(first)), 1),), 0 if first % divisor == 0:
            remainder = divide(inner, divisor)[1]
            quotient = divide(divide(inner, divisor)[0], first // divisor)[1]
    return whole + quotient, remainder


def _multiples(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Split `dividend` into `whole * divisor + rest`, term by term."""
    if isinstance(divisor, int):
        needed: tuple[Atom, ...] = ()
        scale, (carried, constant) = divisor, divmod(constant_of(dividend), divisor)
    elif len(divisor.terms) == 1 and divisor.constant == 0:
        needed, scale = factors_of(divisor.terms[0][0]), divisor.terms[0][1]
        carried, constant = 0, constant_of(dividend)
    else:  # long division, led by whichever term of the divisor leaves the least
        leads = [_multiples(dividend, atom.index * weight)[0] for atom, weight in divisor.terms]
        tries = [(whole, dividend - whole * divisor) for whole in (0, *leads)]
        return min(tries, key=lambda attempt: len(terms_of(attempt[1])))
    whole: list[Dim] = [carried]
    rest: dict[Atom, int] = {}
    for atom, weight in terms_of(dividend):
        factors = list(factors_of(atom))
        if weight % scale == 0 and all(factors.count(f) >= needed.count(f) for f in needed):
            for factor in needed:
                factors.remove(factor)
            whole.append(_monomial(factors) * (weight // scale))
        else:
            rest[atom] = weight
    return total(whole), _assemble(rest, constant)


@overload
def ceiling_divide(dividend: int, divisor: int) -> int: ...
@overload
def ceiling_divide(dividend: Dim, divisor: Dim) -> Dim: ...
def ceiling_divide(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


def substitute(dim: Dim, values: Mapping[Any, Dim]) -> Dim:
    """`dim` with some of its variables and symbols replaced."""
    if not isinstance(dim, Index) or dim.variables.isdisjoint(values):
        return dim

    def replaced(atom: Atom) -> Dim:
        return values[atom] if atom in values else atom.rebuilt(lambda d: substitute(d, values))

    return total([dim.constant, *(replaced(atom) * weight for atom, weight in dim.terms)])


def known(dim: Dim, values: Mapping[Any, int] | None = None) -> int:
    """The number that `dim` stands for, once its symbols have `values`."""
    return int(substitute(dim, values or {}))


def ravel(index: Sequence[Dim], shape: Shape) -> Dim:
    """The row-major offset of an element."""
    return _ravel(tuple(index), shape)


@lru_cache(maxsize=4096)  # a network's layers ask for the same few, again and again
def _ravel(index: Shape, shape: Shape) -> Dim:
    offset: Dim = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def unravel(offset: Dim, shape: Shape) -> Shape:
    index: list[Dim] = []
    for size in reversed(shape[1:]):
        offset, position = divide(offset, size)
        index.append(position)
    return (offset, *reversed(index)) if shape else ()
