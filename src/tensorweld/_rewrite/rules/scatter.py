"""Gradients of a shared table pile into one buffer, and not into one for each use."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from tensorweld._core import dtypes
from tensorweld._graph.node import Node, Op
from tensorweld._ops import Add, Reshape, ScatterAdd, ToDevice, Transpose, add, full, transpose
from tensorweld._rewrite.patterns import Uses, is_filled_with, of
from tensorweld._rewrite.rule import rule, some

_MOST_VIEWS = 4
_LENGTHS: WeakKeyDictionary[Node, int] = WeakKeyDictionary()  # so that no chain is walked twice


def _chain_length(node: Node) -> int:
    """How many scatters lead from zeros to `node`. Negative if they start from anything else."""
    chain = []
    while isinstance(node.op, ScatterAdd) and node not in _LENGTHS:
        chain.append(node)
        node = node.inputs[0]
    length = _LENGTHS.get(node) or (0 if is_filled_with(node, 0) else -1)
    for link in reversed(chain):
        length = _LENGTHS[link] = length + 1 if length >= 0 else -1
    return length


def _examples() -> list[Node]:
    def scattered(table: Node) -> Node:
        return ScatterAdd(masked=True)(table, some(5, dtype=dtypes.int32), some(5, 3))

    zeros = full((4, 3), 0, dtypes.float32)
    return [
        add(scattered(scattered(zeros)), scattered(zeros)),
        add(transpose(scattered(zeros), (1, 0)), transpose(scattered(zeros), (1, 0))),
    ]


@rule(of(Add), examples=_examples)
def merge_scatters(node: Node, uses: Uses) -> Node | None:
    """This only reorders a reduction, so it needs no `fast_math`."""
    first, second = node.inputs
    views: list[Op] = []
    while isinstance(first.op, (Reshape, Transpose, ToDevice)) and first.op == second.op:
        if len(views) == _MOST_VIEWS or uses(first) > 1 or uses(second) > 1:
            return None
        views.append(first.op)
        first, second = first.inputs[0], second.inputs[0]
    if not (isinstance(first.op, ScatterAdd) and isinstance(second.op, ScatterAdd)):
        return None
    if _chain_length(first) < _chain_length(second):
        first, second = second, first
    if _chain_length(second) < 0 or (first.type, first.device) != (second.type, second.device):
        return None
    moved = []
    while isinstance(second.op, ScatterAdd):
        moved.append(second)
        second = second.inputs[0]
    if any(uses(link) > 1 for link in (first, *moved)):
        return None
    for link in reversed(moved):
        first = link.op(first, *link.inputs[1:])
    for view in reversed(views):
        first = view(first)
    return first


RULES = (merge_scatters,)
