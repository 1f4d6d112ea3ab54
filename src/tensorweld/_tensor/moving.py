"""Slices of a known length whose start is only known when the code runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, IndexRangeError, TraceError
from tensorweld._core.index import Dim, bounds, ceiling_divide
from tensorweld._graph.node import Node
from tensorweld._tensor import operators
from tensorweld._tensor.operands import Lazy, as_dim, node_of

_DEPTH = 8  # ends differ in their last few steps, and a longer history may be shared many ways


@dataclass(frozen=True)
class MovingSlice:
    """`start : start + span : step`. It raises where a fixed slice would be cut short.

    With `reaches_end`, `-2 : 0` is the last two elements. To Python it is none, so by default
    it raises.
    """

    start: Node
    span: Dim
    step: int = 1
    reaches_end: bool = False

    def __post_init__(self) -> None:
        if self.start.rank or not dtypes.is_integer(self.start.dtype):
            raise DTypeError(f"the start of a slice must be one integer, not {self.start.type}")

    def positions(self, axis: int, size: Dim) -> Node:
        """The indices that it takes from an axis of this size."""
        if bounds(size - self.span)[1] < 0:
            raise IndexRangeError(
                f"a slice of length {self.span} does not fit into axis {axis} of size {size}"
            )
        subject = f"a slice of length {self.span} on axis {axis}"
        low = 0 if self.start.dtype.kind == "u" else -size
        checked = ops.CheckIndex(low, size - self.span + 1, f"the start of {subject}")(self.start)
        start = ops.cast(checked, dtypes.int64)
        backwards = operators.less(start, 0)
        stop = operators.where(backwards, operators.add(start, self.span), -1)
        stop = ops.CheckIndex(-size - 1, int(self.reaches_end), f"the stop of {subject}")(stop)
        first = operators.where(backwards, operators.add(stop, size - self.span), start)
        steps = ops.Iota(ceiling_divide(self.span, self.step), dtypes.int64)()
        return operators.add(first, operators.multiply(steps, self.step))


def resolved(key: slice) -> slice | MovingSlice:
    """`key` with the values of the tensors at its ends, or if they are traced, a moving slice."""
    if not (isinstance(key.start, Lazy) or isinstance(key.stop, Lazy)):
        return key
    try:
        start, stop = (end if end is None else as_dim(end) for end in (key.start, key.stop))
        return slice(start, stop, key.step)
    except TraceError as error:
        span, step = _span(key.start, key.stop), 1 if key.step is None else int(as_dim(key.step))
        if span is None or bounds(span)[1] < 0 or step <= 0:
            raise TraceError(
                "a slice with a traced end needs a fixed length and a positive step: write "
                f"x[i : i + n], or use tw.dynamic_slice. {error}"
            ) from None
    return slice(0, 0) if span == 0 else MovingSlice(node_of(key.start), span, step)


def _span(start: Any, stop: Any) -> Dim | None:
    """`stop - start`, if all that is traced cancels."""
    if start is None or stop is None:
        return None
    ends = node_of(start), node_of(stop)
    if any(end.rank or not dtypes.is_integer(end.dtype) for end in ends):
        raise DTypeError(f"a slice's ends must be integers, not {ends[0].type} and {ends[1].type}")
    # A term that is opened on one side only would not cancel, so both stop at what they share.
    shared = _ancestors(ends[0]) & _ancestors(ends[1])
    terms: dict[Node | None, Dim] = {}
    _collect(ends[1], 1, terms, shared, _DEPTH)
    _collect(ends[0], -1, terms, shared, _DEPTH)
    span = terms.pop(None, 0)
    return span if all(weight == 0 for weight in terms.values()) else None


def _ancestors(x: Node) -> set[Node]:
    found = {x}
    for _ in range(_DEPTH):
        found |= {source for node in found for source in node.inputs}
    return found


def _collect(
    x: Node, weight: Dim, terms: dict[Node | None, Dim], shared: set[Node], depth: int
) -> None:
    """Add `weight * x` to a sum of multiples of nodes, whose constant stands under None."""
    if (value := _fixed(x)) is not None:
        terms[None] = terms.get(None, 0) + weight * value
    elif depth and x not in shared and (parts := _parts(x)):
        for part, factor in parts:
            _collect(part, weight * factor, terms, shared, depth - 1)
    else:
        terms[x] = terms.get(x, 0) + weight


def _parts(x: Node) -> list[tuple[Node, Dim]]:
    """`x` as a sum of multiples of its inputs, or nothing if it is not one."""
    if x.op in (ops.add, ops.subtract):
        return [(x.inputs[0], 1), (x.inputs[1], 1 if x.op == ops.add else -1)]
    if x.op == ops.negative:
        return [(x.inputs[0], -1)]
    if x.op == ops.multiply:
        for part, other in (x.inputs, x.inputs[::-1]):
            if (factor := _fixed(other)) is not None:
                return [(part, factor)]
    if _is_integer_cast(x) and x.dtype.itemsize >= x.inputs[0].dtype.itemsize:
        return [(x.inputs[0], 1)]
    return []


def _is_integer_cast(x: Node) -> bool:
    return isinstance(x.op, ops.Cast) and dtypes.is_integer(x.inputs[0].dtype)


def _fixed(x: Node) -> Dim | None:
    """The number or the run-time size that `x` is, if it is one."""
    source = x.inputs[0] if _is_integer_cast(x) else x
    if isinstance(source.op, ops.Size):
        return source.op.size
    value = ops.uniform_value(x)
    return None if value is None else int(value)
