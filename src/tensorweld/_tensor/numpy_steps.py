"""One small operation without compiling it, within the promises of the CPU's numerics.

Exact operations and sums go to NumPy. Maths functions go to one kernel each, which serves every
shape and gives the bits that they have in any other program.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.index import Symbol, never_negative
from tensorweld._graph.node import Node, Op, Type
from tensorweld._graph.program import Bound
from tensorweld._ops.base import exact_dtype
from tensorweld._runtime import devices
from tensorweld._runtime.executable import Executable, Options

Step: TypeAlias = Callable[..., Any]  # from the values of a node's inputs to its own

MOST_ELEMENTS = 1 << 13  # of one operation, which NumPy then does in about the time to record it
_TERMS_FOR_AN_ELEMENT = 4  # of a product, which needs memory for them all
_LENGTH = Symbol("length")
_FUNCTIONS = (ops.Smooth, ops.Hypot, ops.Atan2, ops.Power)
_EXACT_POWERS = (0, 1, 2, -1, 0.5)  # which a rule replaces, if it can see them
_VIEWS = (ops.Slice, ops.Transpose, ops.Broadcast)  # cost nothing, whatever their size
_OTHERS = (ops.View, ops.Piecewise, ops.Indexed, ops.Running, ops.Ordering, ops.Constant, ops.Iota)


def elements(node: Node) -> float:
    size = math.prod(node.type.shape)
    return size if type(size) is int else math.inf


def step_of(node: Node) -> Step | None:
    """None if the node is too large, or is not of a kind that can do without compiling."""
    op, size = node.op, elements(node)
    if size == math.inf or node.device not in (None, devices.DEFAULT):
        return None
    if isinstance(op, ops.Elementwise):
        return _elementwise(node, op) if size <= MOST_ELEMENTS else None
    if type(op) is ops.Data:
        return lambda: op.array
    if isinstance(op, ops.Slice | ops.Pad) and not isinstance(op.start, int):
        return None
    if isinstance(op, _VIEWS):
        return partial(_broadcast, node, op) if isinstance(op, ops.Broadcast) else _defined(node)
    if isinstance(op, ops.Contract):
        terms = math.prod(op.extents(*(x.type for x in node.inputs)).values())
        fits = max(size, int(terms) / _TERMS_FOR_AN_ELEMENT) <= MOST_ELEMENTS
        return _contraction(op, node.dtype) if fits else None
    # A table is only read where it is picked.
    if max([size, *map(elements, node.inputs[isinstance(op, ops.Gather) :])]) > MOST_ELEMENTS:
        return None
    if not all(never_negative(x.margin) for x in op.requirements(*(x.type for x in node.inputs))):
        return None  # compiled code gives the error
    if isinstance(op, ops.Reshape):
        return lambda x: x.reshape(op.shape)
    if isinstance(op, ops.Reduction):
        return _reduction(op, node.dtype)
    return _defined(node) if isinstance(op, _OTHERS) else None


def _defined(node: Node) -> Step:
    return lambda *inputs: node.op.evaluate(node, [np.asarray(x) for x in inputs], {})


def _elementwise(node: Node, op: ops.Elementwise) -> Step:
    dtype = node.inputs[0].dtype
    if isinstance(op, _FUNCTIONS) and dtypes.is_float(dtype) and elements(node):
        return _function(node)
    function = getattr(type(op), "function", None)
    is_plain = type(op).evaluate is ops.Elementwise.evaluate and not dtypes.is_half(dtype)
    return function if is_plain and isinstance(function, np.ufunc) else _defined(node)


def _broadcast(node: Node, op: ops.Broadcast, x: Array) -> Array:
    """NumPy's own function takes longer than most operations on what it gives."""
    if x.size > MOST_ELEMENTS:
        return op.evaluate(node, [x], {})
    source = np.asarray(x, order="C")
    strides = list(source.strides)
    for axis in sorted(op.axes):
        strides.insert(axis, 0)
    return np.ndarray(op.shape, source.dtype, source, 0, strides)


def _reduction(op: ops.Reduction, dtype: DType) -> Step:
    reduce, axes = type(op).function.reduce, op.axes
    exact = dtypes.working_dtype(dtype) if isinstance(op, ops.Extremum) else exact_dtype(dtype)
    return lambda x: np.asarray(reduce(x, axes, exact), dtype)


def _contraction(op: ops.Contract, dtype: DType) -> Step:
    """Not by BLAS, whose bits may depend on where the arrays lie."""
    labels, exact, summed = op.summed + op.out, exact_dtype(dtype), tuple(range(len(op.summed)))
    orders = [[own.index(n) for n in labels if n in own] for own in (op.left, op.right)]
    keys = [
        (*(slice(None) if n in own else None for n in labels), ...) for own in (op.left, op.right)
    ]

    def step(x: Array, y: Array) -> Array:
        x = np.asarray(x.transpose(orders[0]), exact, order="C")[keys[0]]
        y = np.asarray(y.transpose(orders[1]), exact, order="C")[keys[1]]
        return np.asarray(np.add.reduce(x * y, summed, exact), dtype)

    return step


def _function(node: Node) -> Step:
    found = ops.uniform_value(node.inputs[1]) if isinstance(node.op, ops.Power) else None
    exponent = float(found) if found is not None and float(found) in _EXACT_POWERS else None
    key, shape = (node.op, node.dtype, len(node.inputs), exponent), node.shape
    bound: Bound | None = None

    def step(*inputs: Array) -> Array:
        nonlocal bound
        if bound is None:  # only now is the whole graph known to be small
            bound = _at_length(key, inputs[0].size)
        return bound([*map(np.ascontiguousarray, inputs)])[0].reshape(shape)

    return step


# These caches take no lock, so threads and forked children can share them.
@lru_cache(maxsize=256)
def _at_length(key: tuple[Op, DType, int, float | None], length: int) -> Bound:
    return _kernel(*key).bound({_LENGTH: length})


@lru_cache(maxsize=256)
def _kernel(op: Op, dtype: DType, count: int, exponent: float | None) -> Executable:
    given = [ops.parameter(f"array{n}", Type(dtype, (_LENGTH.index,))) for n in range(count)]
    operands = given if exponent is None else [given[0], ops.full_like(given[0], exponent)]
    return Executable(given, [op(*operands)], Options(threads=1))
