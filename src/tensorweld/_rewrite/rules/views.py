"""Shorter chains of views. Any chain is free to the back end; a short one lets other rules fire."""

from __future__ import annotations

from dataclasses import replace

from tensorweld._core import dtypes
from tensorweld._core.index import never_negative
from tensorweld._graph.node import Node
from tensorweld._ops import (
    Broadcast,
    Concat,
    Max,
    Pad,
    Reduction,
    Reshape,
    Slice,
    Sum,
    Transpose,
    add,
    broadcast,
    full_like,
    reshape,
    transpose,
)
from tensorweld._rewrite.patterns import of
from tensorweld._rewrite.rule import rule, some


@rule(
    of((Reshape, Transpose, Broadcast, Slice, Pad), "x"),
    examples=lambda: [Slice(0, 0, 3)(some(3)), Pad(0, 0, 3)(some(3)), Reshape((3,))(some(3))],
)
def drop_idle_view(node: Node, x: Node) -> Node | None:
    match node.op:
        case _ if node.shape != x.shape:
            return None
        case Transpose(order=order):
            return transpose(x, order)
        case Slice(start=start, step=step) | Pad(start=start, step=step):
            return x if (start, step) == (0, 1) else None
    return x


@rule(of(Reshape, of(Reshape, "x")), examples=lambda: [reshape(reshape(some(6), (2, 3)), (3, 2))])
def merge_reshapes(node: Node, x: Node) -> Node:
    return reshape(x, node.shape)


@rule(
    of(Transpose, "inner"),
    examples=lambda: [transpose(transpose(some(2, 3, 4), (1, 2, 0)), (0, 2, 1))],
)
def merge_transposes(node: Node, inner: Node) -> Node | None:
    match node.op, inner.op:
        case Transpose(order=second), Transpose(order=first):
            return transpose(inner.inputs[0], [first[axis] for axis in second])
    return None


@rule(
    of(Broadcast, "inner"),
    examples=lambda: [broadcast(broadcast(some(3), (3, 2), [1]), (4, 3, 2), [0])],
)
def merge_broadcasts(node: Node, inner: Node) -> Node | None:
    match node.op, inner.op:
        case Broadcast(axes=second), Broadcast(axes=first):
            kept = [axis for axis in range(node.rank) if axis not in second]
            return broadcast(inner.inputs[0], node.shape, [*second, *(kept[a] for a in first)])
    return None


@rule(of(Slice, "inner"), examples=lambda: [Slice(0, 2, 2, -1)(Slice(0, 1, 4, 2)(some(9)))])
def merge_slices(node: Node, inner: Node) -> Node | None:
    match node.op, inner.op:
        # With a size of 0 at run time, the merged start could lie outside the input.
        case Slice(size=int()) as second, Slice() as first if first.axis == second.axis:
            start = first.start + second.start * first.step
            return Slice(first.axis, start, second.size, first.step * second.step)(*inner.inputs)
    return None


@rule(
    of(Slice, "whole"),
    examples=lambda: [
        Slice(0, 4, 2, -1)(Concat(0)(some(2), some(3), some(1))),
        Slice(0, 3, 2)(Pad(0, 2, 7)(some(3))),
    ],
)
def slice_of_piece(node: Node, whole: Node) -> Node | None:
    """A slice that lies within one piece of a concat or a pad reads that piece alone."""
    match node.op, whole.op:
        case Slice() as wanted, Concat(axis=axis) as joined if axis == wanted.axis:
            parts = joined.slices(*(x.type for x in whole.inputs))
        case Slice() as wanted, Pad(axis=axis, step=1) as pad if axis == wanted.axis:
            parts = [pad.inverse(whole.inputs[0].type)]
        case _:
            return None
    for piece, part in zip(whole.inputs, parts, strict=True):
        if part == wanted:
            return piece
        first = wanted.start - part.start
        ends = (first, first + (wanted.size - 1) * wanted.step)
        if all(never_negative(end) and never_negative(part.size - 1 - end) for end in ends):
            return replace(wanted, start=first)(piece)
    return None


@rule(of(Concat), examples=lambda: [Concat(0)(some(2), some(0), some(1)), Concat(0)(some(2))])
def drop_empty_pieces(node: Node) -> Node | None:
    pieces = [x for x in node.inputs if 0 not in x.shape]
    if len(pieces) < 2:
        return pieces[0] if pieces else None
    return node.op(*pieces)


@rule(of(Reduction, "x"), examples=lambda: [Sum((1,))(some(30, 1)), Max((0, 2))(some(1, 3, 1))])
def reduce_one_element(node: Node, x: Node) -> Node | None:
    if not isinstance(node.op, Reduction) or any(x.shape[axis] != 1 for axis in node.op.axes):
        return None
    x = reshape(x, node.shape)
    # A sum starts from 0.0, which turns -0.0 into 0.0.
    return add(x, full_like(x, 0)) if isinstance(node.op, Sum) and dtypes.is_float(x.dtype) else x


RULES = (
    drop_idle_view,
    merge_reshapes,
    merge_transposes,
    merge_broadcasts,
    merge_slices,
    slice_of_piece,
    drop_empty_pieces,
    reduce_one_element,
)
