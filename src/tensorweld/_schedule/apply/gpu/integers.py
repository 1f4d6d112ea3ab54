"""Count and look up with int32 values, which every GPU has."""

from __future__ import annotations

from dataclasses import dataclass

from tensorweld._core import dtypes
from tensorweld._core.index import Dim
from tensorweld._stages.expression import (
    Buffer,
    Lookup,
    Position,
    Value,
    apply,
    number,
)

MOST = 2**31 - 1
_TESTS = ("less", "equal", "not_equal")


@dataclass(eq=False)
class Counts(Buffer):
    """Its numbers go up to its size, so a call at whose sizes that exceeds `MOST` is refused."""


def counts(name: str, *shape: Dim) -> Buffer:
    return Counts(name, dtypes.int32, shape, "workspace")


def integer(x: Value | Dim) -> Value:
    if isinstance(x, Value):
        return apply("cast", dtypes.int32, x)
    return number(x, dtypes.int32) if isinstance(x, int) else integer(Position(x))


def computed(name: str, *operands: Value | Dim) -> Value:
    return apply(name, dtypes.bool_ if name in _TESTS else dtypes.int32, *map(integer, operands))


def either(condition: Value, first: Value | Dim, second: Value | Dim) -> Value:
    return apply("where", dtypes.int32, condition, integer(first), integer(second))


def both(first: Value, second: Value) -> Value:
    return apply("and", dtypes.bool_, first, second)


def looked_up(value: Value, size: Dim) -> Dim:
    return Lookup(value, size, False, 0).index
