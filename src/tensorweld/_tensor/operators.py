"""What Python's operators mean, on nodes. `Tensor` and the named functions share these."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._graph.node import Node, Op
from tensorweld._tensor.immediate import at_once
from tensorweld._tensor.operands import (
    Operand,
    aligned,
    common_shape,
    fits,
    node_of,
    promoted,
    scalar_kind,
)

Binary = Callable[[Operand, Operand], Node]


def apply(op: Op, *operands: Operand, floating: bool = False) -> Node:
    """An elementwise primitive, after promotion and broadcasting."""
    return op(*aligned(promoted(*operands, floating=floating)))


@at_once
def add(x: Operand, y: Operand) -> Node:
    nodes = aligned(promoted(x, y))
    return (ops.Or() if nodes[0].dtype == dtypes.bool_ else ops.add)(*nodes)


@at_once
def multiply(x: Operand, y: Operand) -> Node:
    nodes = aligned(promoted(x, y))
    return (ops.And() if nodes[0].dtype == dtypes.bool_ else ops.multiply)(*nodes)


subtract: Binary = at_once(partial(apply, ops.subtract))
divide: Binary = at_once(partial(apply, ops.divide, floating=True))
floor_divide: Binary = at_once(partial(apply, ops.FloorDivide()))
remainder: Binary = at_once(partial(apply, ops.Remainder()))
bitwise_and: Binary = at_once(partial(apply, ops.And()))
bitwise_or: Binary = at_once(partial(apply, ops.Or()))
bitwise_xor: Binary = at_once(partial(apply, ops.Xor()))
shift_left: Binary = at_once(partial(apply, ops.ShiftLeft()))
shift_right: Binary = at_once(partial(apply, ops.ShiftRight()))
maximum: Binary = at_once(partial(apply, ops.Maximum()))
minimum: Binary = at_once(partial(apply, ops.Minimum()))


@at_once
def negative(x: Node) -> Node:
    return ops.negative(x)


def absolute(x: Node) -> Node:
    return x if dtypes.kind(x.dtype) in "bu" else ops.Abs()(x)


@at_once
def where(condition: Operand, x: Operand, y: Operand) -> Node:
    return ops.where(*aligned([node_of(condition, dtypes.bool_), *promoted(x, y)]))


@at_once
def power(x: Operand, y: Operand) -> Node:
    base, exponent = aligned(promoted(x, y))
    value = ops.uniform_value(exponent)
    if value is None:
        return ops.Power()(base, exponent)
    number = value.item()
    if dtypes.is_float(base.dtype):
        if number == 0.5:
            return ops.Sqrt()(base)
        if number == -1:
            return ops.divide(ops.full_like(base, 1), base)
        # Each multiplication rounds, so only short chains stay as accurate as the primitive.
        if number not in range(3 if dtypes.is_half(base.dtype) else 5):
            return ops.Power()(base, exponent)
    elif base.dtype == dtypes.bool_:
        return ops.Power()(base, exponent)  # refuses, and says why
    elif number < 0:
        raise ValueError(f"integers cannot be raised to the power {number}; convert with astype")
    return _repeated_product(base, int(number))


def _repeated_product(x: Node, count: int) -> Node:
    if count == 0:
        ones = ops.full_like(x, 1)
        return ops.ToDevice(x.device)(ones) if x.device else ones
    result = x
    for digit in bin(count)[3:]:
        result = ops.multiply(result, result)
        result = ops.multiply(result, x) if digit == "1" else result
    return result


def compare(op: ops.Comparison, x: Operand, y: Operand) -> Node:
    """A comparison. Integers compare exactly, even where no dtype holds them both."""
    pair = [v if scalar_kind(v) else node_of(v) for v in (x, y)]
    for side, (mine, other) in enumerate((pair, pair[::-1])):
        if not isinstance(other, Node) or not dtypes.is_integer(other.dtype):
            continue
        if isinstance(mine, int) and not fits(mine, other.dtype):
            # The answer is the same for every element, and so is that of 0 against 1 or -1.
            zero = ops.cast(ops.not_equal(other, other), dtypes.int8)
            return apply(op, *_ordered(side, 1 if mine > 0 else -1, zero))
        if scalar_kind(mine) == "i" and not isinstance(mine, int):
            mine = pair[side] = node_of(mine)  # a run-time size may not fit either
        if isinstance(mine, Node) and mine.dtype.kind == "i" and other.dtype == dtypes.uint64:
            unsigned = apply(op, *_ordered(side, ops.cast(mine, other.dtype), other))
            negative = bool(type(op).function(*_ordered(side, -1, 0)))
            return where(apply(ops.less, mine, 0), negative, unsigned)
    return apply(op, *pair)


def _ordered(side: int, mine: Operand, other: Operand) -> tuple[Operand, Operand]:
    return (other, mine) if side else (mine, other)


less: Binary = at_once(partial(compare, ops.less))
less_equal: Binary = at_once(partial(compare, ops.less_equal))
equal: Binary = at_once(partial(compare, ops.equal))
not_equal: Binary = at_once(partial(compare, ops.not_equal))


def greater(x: Operand, y: Operand) -> Node:
    return less(y, x)


def greater_equal(x: Operand, y: Operand) -> Node:
    return less_equal(y, x)


def stacked_product(name: str, x: Node, left: list[int], y: Node, right: list[int]) -> Node:
    """Contract label -1 of two operands' last axes, labelled negatively; the rest broadcast."""
    stacks = [x.shape[: x.rank - len(left)], y.shape[: y.rank - len(right)]]
    try:
        shape = common_shape(*stacks)
    except ShapeError:
        raise ShapeError(f"{name}: the stacks of {x.type} and {y.type} do not broadcast") from None
    operands = []
    for node, stack, core in zip((x, y), stacks, (left, right), strict=True):
        # An axis of size 1 is dropped, not stretched, so that its gradient is no separate sum.
        kept = [a for a, n in enumerate(stack, len(shape) - len(stack)) if n == shape[a]]
        sizes = [*(shape[axis] for axis in kept), *node.shape[len(stack) :]]
        operands.append((ops.reshape(node, sizes), kept + core))
    out = [*range(len(shape)), *(label for label in left + right if label != -1)]
    return ops.contract(*operands[0], *operands[1], out)


@at_once
def matmul(first: Operand, second: Operand) -> Node:
    x, y = promoted(first, second)
    if not x.rank or not y.rank:
        raise ShapeError(f"matmul: {x.type} and {y.type} need an axis each; scale with *")
    if x.dtype == dtypes.bool_:
        raise DTypeError(f"matmul takes numbers, not {x.type}; convert with astype")
    left, right = [-2, -1][-x.rank :], [-1, -3][: y.rank]
    columns, rows = x.shape[-1], y.shape[-len(right)]
    if columns != rows:
        raise ShapeError(f"matmul: {x.type} has {columns} columns, but {y.type} has {rows} rows")
    return stacked_product("matmul", x, left, y, right)
