"""Constant folding. Equal constants end as one node, since nodes are interned by their bits."""

from __future__ import annotations

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import IndexRangeError
from tensorweld._core.index import Index, Shape, product
from tensorweld._graph.body import Result
from tensorweld._graph.node import Node, Op
from tensorweld._ops import (
    Atan2,
    Broadcast,
    CheckIndex,
    Constant,
    Contract,
    Elementwise,
    Exp,
    Hypot,
    Identity,
    Indexed,
    Piecewise,
    Power,
    Reduction,
    Slice,
    Smooth,
    StopGradient,
    Sum,
    ToDevice,
    View,
    add,
    cast,
    constant,
    full,
    full_like,
    reshape,
)
from tensorweld._rewrite.patterns import of, uniform
from tensorweld._rewrite.rule import rule, some

_LARGEST_FOLDED = 64  # elements; anything larger is cheaper to compute than to keep in the code
_FUNCTIONS = (Smooth, Hypot, Atan2, Power)
_f32 = dtypes.float32


def _is_small(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape) and product(shape) <= _LARGEST_FOLDED


def _small_value(x: Node) -> Array | None:
    x = x.inputs[0] if isinstance(x.op, ToDevice) else x
    if isinstance(x.op, Constant):
        return x.op.array
    if isinstance(x.op, Broadcast) and isinstance(source := x.inputs[0].op, Constant):
        return x.op.evaluate(x, [source.array], {}) if _is_small(x.shape) else None
    return None


def _folded(node: Node) -> Node | None:
    """`node` as a constant, if its inputs are constants and no big array comes of it."""
    fills = isinstance(node.op, Elementwise) and all(uniform(x) is not None for x in node.inputs)
    arrays = []
    for x in node.inputs:
        if (array := uniform(x) if fills else _small_value(x)) is None:
            return None
        arrays.append(array)
    if not (fills or _is_small(node.shape)):
        return None
    if any(isinstance(setting, Index) for setting in vars(node.op).values()):
        return None
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(node.op.evaluate(node, arrays, {}), node.dtype)
    except IndexRangeError:
        return None  # it is for the run to raise
    return full_like(node, result) if fills else constant(result, node.dtype)


@rule(of(Op), examples=lambda: [add(some(0, 3), some(0, 3))])
def empty_result(node: Node) -> Node | None:
    """The result of a call stays, since it may be all that keeps the call's checks."""
    is_empty = node.inputs and 0 in node.shape
    return full_like(node, 0) if is_empty and not isinstance(node.op, Result) else None


@rule(
    of((View, Constant)),
    examples=lambda: [reshape(full((2, 3), -0.0, _f32), (6,)), constant([7, 7], _f32)],
)
def uniform_constant(node: Node) -> Node | None:
    """A tensor of one value has one form: a scalar, broadcast."""
    if isinstance(node.op, Constant):
        bits = node.op.bits
        repeats = bits and bits == bits[: node.dtype.itemsize] * node.op.array.size
        return full_like(node, node.op.array.flat[0]) if repeats else None
    found = uniform(node)
    return None if found is None or 0 in node.shape else full_like(node, found)


@rule(
    of((Elementwise, View, Piecewise, Reduction, Contract, Indexed)),
    examples=lambda: [
        cast(cast(full((1000, 3), 2.5, _f32), dtypes.uint8), _f32),
        cast(ToDevice("cpu")(constant(0.1, _f32)), dtypes.float64),
        Sum((0,))(Slice(0, 1, 2)(constant([1, 2, 3], _f32))),
    ],
)
def fold_constants(node: Node) -> Node | None:
    if isinstance(node.op, Broadcast) or (
        isinstance(node.op, Identity) and not isinstance(node.op, CheckIndex)
    ):
        return None
    return (
        None if isinstance(node.op, _FUNCTIONS) and dtypes.is_float(node.dtype) else _folded(node)
    )


@rule(of(_FUNCTIONS), examples=lambda: [Exp()(full((3,), 0.5, _f32))], changes_rounding=True)
def fold_functions(node: Node) -> Node | None:
    """NumPy's last bit may not be the device's, so `exp(1) == exp(x)` could fail where x is 1."""
    return _folded(node)


@rule(
    of(ToDevice, "x"),
    examples=lambda: [ToDevice("cpu")(ToDevice(d)(some(3))) for d in ("cpu", "reference")],
)
def merge_device_moves(node: Node, x: Node) -> Node | None:
    if x.device == node.device:
        return x
    return node.op(x.inputs[0]) if isinstance(x.op, ToDevice) else None


@rule(of(Op), examples=lambda: [StopGradient()(some(3))])
def drop_gradient_marker(node: Node) -> Node | None:
    """Differentiation is over, and a stopped or custom gradient would hide what it wraps."""
    if isinstance(node.op, Elementwise) and not isinstance(node.op, StopGradient):
        return None
    return node.op.decompose(node)


RULES = (
    empty_result,
    uniform_constant,
    fold_constants,
    fold_functions,
    merge_device_moves,
    drop_gradient_marker,
)
