"""Reduce a program to the primitives that lowering knows, with its index checks made explicit."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.caching import cached_property
from tensorweld._core.index import Dim, Index, Symbol, bounds, known, maximum
from tensorweld._graph.body import bodies_of
from tensorweld._graph.node import Node, Sizes
from tensorweld._graph.program import Program
from tensorweld._graph.walk import ordered, rebuild


class Check(NamedTuple):
    """All `total` indices are in range if the scalar `furthest` is below `span`.

    `furthest` is the largest distance from `low`, without sign, so one maximum tests both ends.
    """

    op: ops.CheckIndex
    furthest: Node
    low: Dim
    span: Dim
    total: Dim
    signed: bool

    def error(self, distance: int, sizes: Sizes) -> Exception:
        modulus = 2 ** (8 * self.furthest.dtype.itemsize)
        index = (distance + known(self.low, sizes)) % modulus
        return self.op.error(index - modulus * (self.signed and 2 * index >= modulus), sizes)


@dataclass(frozen=True)
class NormalProgram(Program):
    checks: tuple[Check, ...] = ()

    @property
    def roots(self) -> list[Node]:
        return [*(check.furthest for check in self.checks), *self.outputs]

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.roots)

    @cached_property
    def tables(self) -> list[Node]:
        """The constants that are too large to be written into code. They follow the inputs."""
        return [x for x in self.nodes if isinstance(x.op, ops.Constant) and x.type.size != 1]

    @cached_property
    def symbols(self) -> list[Symbol]:
        dims: list[object] = [dim for check in self.checks for dim in (check.low, check.span)]
        for node in self.nodes:
            dims += [*node.shape, *(getattr(node.op, field.name) for field in fields(node.op))]
        found = {x for dim in dims if isinstance(dim, Index) for x in dim.variables}
        return sorted((x for x in found if isinstance(x, Symbol)), key=lambda x: x.name)

    def fingerprint(self) -> str:
        """Equal for programs that compile to the same code."""
        parts: list[object] = [_spelled(self.inputs, self.roots), self.donations, self.expendable]
        parts += [self.steady, [(x.name, x.high, x.usual) for x in self.symbols]]
        parts += [(check.span, check.total) for check in self.checks]
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _spelled(inputs: Sequence[Node], roots: Sequence[Node]) -> list[object]:
    numbers = {node: position for position, node in enumerate(inputs)}
    parts: list[object] = [[x.type for x in inputs]]
    for node in ordered(roots):
        if node not in numbers:
            numbers[node] = len(inputs) + len(numbers)
            detail = node.op.bits if isinstance(node.op, ops.Constant) else node.op.label()
            parts.append((detail, node.type, [numbers[x] for x in node.inputs]))
            parts += [_spelled(body.arguments, body.outputs) for body in bodies_of(node)]
    return [*parts, [numbers[x] for x in roots]]


def normalise(program: Program) -> NormalProgram:
    checks: dict[tuple[Node, Dim], Check] = {}

    def simplest(node: Node) -> Node:
        op = node.op
        if isinstance(op, ops.CheckIndex) and node.type.size != 0:
            check = _check(op, node.inputs[0])
            checks.setdefault((check.furthest, check.span), check)
        if isinstance(op, ops.Contract):
            node = _untransposed(op, *node.inputs)
            op = node.op
        if isinstance(op, ops.ScatterSet) and _replaces_everything(op, *node.inputs[:2]):
            return ops.reshape(node.inputs[2], node.shape)
        if isinstance(op, ops.Fold) and isinstance(node.inputs[0].op, ops.Contract):
            return _folded_channels_last(op, node.inputs[0])
        if isinstance(op, ops.Fold) and (tiled := _side_by_side(op, node.inputs[0])):
            return tiled
        if dtypes.is_half(node.dtype) and isinstance(op, _ACCUMULATING):
            wide = [
                ops.cast(x, dtypes.float32) if x.dtype == node.dtype else x for x in node.inputs
            ]
            return ops.cast(op(*wide), node.dtype)
        if isinstance(op, ops.ToDevice) and node.inputs[0].device not in (None, node.device):
            return node  # without it, its readers would mix two devices
        if isinstance(op, ops.Elementwise) and op.cost:
            return node  # it stays whole while fusion decides what to store
        return op.decompose(node) or node

    outputs = tuple(rebuild(program.outputs, simplest))
    return NormalProgram(
        program.inputs,
        outputs,
        program.donations,
        tuple(checks.values()),
        expendable=program.expendable,
        steady=program.steady,
    )


_ACCUMULATING = (ops.Reduction, ops.Contract, ops.ScatterAdd, ops.ScatterExtremum, ops.Fold)


def _untransposed(op: ops.Contract, *operands: Node) -> Node:
    """The same product, with labels that show how its operands really lie in memory."""
    labelled: list[tuple[Node, Sequence[int]]] = []
    for x, labels in zip(operands, (op.left, op.right), strict=True):
        if isinstance(x.op, ops.Transpose):
            labelled.append((x.inputs[0], [labels[x.op.order.index(n)] for n in range(x.rank)]))
        else:
            labelled.append((x, labels))
    return ops.contract(*labelled[0], *labelled[1], op.out)


def _replaces_everything(op: ops.ScatterSet, table: Node, ids: Node) -> bool:
    """Its store would be plain, and nothing orders two plain stores to one buffer."""
    sizes = {table.shape[op.shared], *ids.shape[op.shared :]}
    return sizes == {1} and not (op.masked and dtypes.kind(ids.dtype) == "i")


def _folded_channels_last(op: ops.Fold, windows: Node) -> Node:
    """Fold into memory whose last axis is whole vectors that no two windows share."""
    sliding, rank = op.windows, len(op.shape)
    others = [axis for axis in range(1, rank) if axis not in sliding.axes]
    if not others or not isinstance(size := op.shape[others[-1]], int) or size < 16:
        return op(windows)
    order = [*(axis for axis in range(rank) if axis != others[-1]), others[-1]]
    moved = replace(sliding, axes=tuple(order.index(axis) for axis in sliding.axes))
    turned = ops.transpose(windows, [*order, *range(rank, windows.rank)])
    folded = ops.Fold(moved, tuple(op.shape[axis] for axis in order))(turned)
    return ops.move_axis(folded, rank - 1, others[-1])


def _side_by_side(op: ops.Fold, windows: Node) -> Node | None:
    """Windows that tile their axes, as in most pooling, are put back by a view."""
    sliding, rank = op.windows, len(op.shape)
    settings = zip(sliding.axes, sliding.sizes, sliding.strides, sliding.dilations, strict=True)
    for axis, size, stride, dilation in settings:
        if (stride, dilation) != (size, 1) or windows.shape[axis] * size != op.shape[axis]:
            return None
    within = {axis: [rank + n] for n, axis in enumerate(sliding.axes)}
    order = [n for axis in range(rank) for n in (axis, *within.get(axis, []))]
    tiled = ops.reshape(ops.transpose(windows, order), op.shape)
    return ops.add(tiled, ops.full_like(tiled, 0))  # a sum that starts from 0 is never -0


def _check(op: ops.CheckIndex, ids: Node) -> Check:
    signed = dtypes.kind(ids.dtype) == "i"
    low = op.low if signed else maximum(op.low, 0)
    narrow = ids.dtype.itemsize <= 4 and bounds(low)[0] >= -(2**31) and bounds(op.size)[1] <= 2**31
    dtype = dtypes.int32 if narrow else dtypes.int64
    start = ops.constant(low, dtype) if isinstance(low, int) else ops.cast(ops.Size(low)(), dtype)
    distance = ops.subtract(ops.cast(ids, dtype), ops.broadcast_to(start, ids.shape))
    unsigned = ops.Bitcast(dtypes.unsigned_like(dtype))(distance)
    furthest = ops.Max(tuple(range(ids.rank)))(unsigned)
    return Check(op, furthest, low, maximum(op.size - low, 0), ids.type.size, signed)
