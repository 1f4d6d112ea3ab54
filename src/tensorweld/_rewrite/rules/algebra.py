"""Identities that floats obey too, for NaN, infinities and signed zeros."""

from __future__ import annotations

import math

from tensorweld._core import dtypes
from tensorweld._graph.node import Node
from tensorweld._ops import (
    Abs,
    Add,
    And,
    Cast,
    Divide,
    Less,
    Multiply,
    Negative,
    Not,
    Or,
    Power,
    Sqrt,
    Subtract,
    Where,
    add,
    cast,
    divide,
    equal,
    full,
    full_like,
    less,
    multiply,
    negative,
    subtract,
    where,
)
from tensorweld._rewrite.patterns import either, of, such_that, uniform, value
from tensorweld._rewrite.rule import rule, some

_f32, _i32, _bool = dtypes.float32, dtypes.int32, dtypes.bool_
_negated = either(of(Negative, "b"), of(Multiply, "b", value(-1)))
_flag = such_that("flag", lambda x: x.dtype == _bool and uniform(x) is not None)


def _filled(number: float) -> Node:
    return full((30,), number, _f32)


@rule(
    either(
        of((Multiply, Divide), "x", value(1)),
        of(Add, "x", value(-0.0)),  # adding 0.0 is not idle: it turns -0.0 into 0.0
        of(Subtract, "x", value(0.0)),
    ),
    examples=lambda: [
        multiply(_filled(1), some(30)),
        divide(some(30), _filled(1)),
        add(some(30), _filled(-0.0)),
        subtract(some(30), _filled(0.0)),
        add(some(30, dtype=_i32), full((30,), 0, _i32)),
    ],
)
def drop_neutral_operand(x: Node) -> Node:
    return x


@rule(
    of(Add, "a", _negated),
    examples=lambda: [
        add(some(30), multiply(_filled(-1), some(30))),
        add(negative(some(30)), some(30)),
    ],
)
def add_negated_to_subtract(a: Node, b: Node) -> Node:
    return subtract(a, b)


@rule(of(Subtract, "a", _negated), examples=lambda: [subtract(some(30), negative(some(30)))])
def subtract_negated_to_add(a: Node, b: Node) -> Node:
    return add(a, b)


@rule(
    either(of(Negative, of(Negative, "x")), of(Not, of(Not, "x"))),
    examples=lambda: [negative(negative(some(30))), Not()(Not()(some(30, dtype=_i32)))],
)
def cancel_negations(x: Node) -> Node:
    return x


def _neither_less(dtype: dtypes.DType) -> Node:
    a, b = some(60, dtype=dtype), some(60, dtype=dtype)
    return subtract(full((60,), 1, _f32), add(cast(less(a, b), _f32), cast(less(b, a), _f32)))


@rule(
    of(
        Subtract,
        value(1),
        either(
            of(Add, of(Cast, of(Less, "a", "b")), of(Cast, of(Less, "b", "a"))),
            of(Cast, of(Or, of(Less, "a", "b"), of(Less, "b", "a"))),  # + on bools is "or"
        ),
    ),
    examples=lambda: [_neither_less(_f32), _neither_less(_i32)],
)
def comparisons_to_equal(node: Node, a: Node, b: Node) -> Node:
    """For floats this is "equal or unordered", one instruction: the expression gives 1 for NaN."""
    same = Not()(Or()(less(a, b), less(b, a))) if dtypes.is_float(a.dtype) else equal(a, b)
    return cast(same, node.dtype)


@rule(
    of(Power, "x", "exponent"),
    examples=lambda: [Power()(some(30), _filled(p)) for p in (0, 1, 2, -1, 0.5)],
)
def exact_power(x: Node, exponent: Node) -> Node | None:
    """The powers that one correctly rounded operation gives."""
    found = uniform(exponent)
    match None if found is None else float(found):
        case 0:
            return full_like(x, 1)
        case 1:
            return x
        case 2:
            return multiply(x, x)
        case -1 if dtypes.is_float(x.dtype):
            return divide(full_like(x, 1), x)
        case 0.5:  # unlike sqrt, a power takes -0.0 to 0.0 and -inf to inf
            infinite = equal(x, full_like(x, -math.inf))
            return where(infinite, full_like(x, math.inf), Abs()(Sqrt()(x)))
    return None


@rule(
    of((And, Or), "x", _flag),
    examples=lambda: [
        op(some(9, dtype=_bool), full((9,), flag, _bool))
        for op in (And(), Or())
        for flag in (False, True)
    ],
)
def known_logic(node: Node, x: Node, flag: Node) -> Node:
    return x if bool(uniform(flag)) == isinstance(node.op, And) else flag


@rule(
    of(Where, _flag, "x", "y"),
    examples=lambda: [where(full((9,), flag, _bool), some(9), some(9)) for flag in (False, True)],
)
def known_condition(flag: Node, x: Node, y: Node) -> Node:
    return x if uniform(flag) else y


@rule(
    of(Where, "condition", "x", "x"),
    examples=lambda: [where(some(9, dtype=_bool), x := some(9), x)],
)
def equal_branches(x: Node) -> Node:
    return x


RULES = (
    drop_neutral_operand,
    add_negated_to_subtract,
    subtract_negated_to_add,
    cancel_negations,
    comparisons_to_equal,
    exact_power,
    known_logic,
    known_condition,
    equal_branches,
)
