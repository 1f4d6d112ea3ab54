"""Under `fast_math`, a nest of sums and scalings becomes one flat sum with like terms merged.

This is a pass of its own and not a rule, since it must work from each nest's top downwards: a
rule would flatten again at every level, in quadratic time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld._core import dtypes
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._ops import (
    Add,
    Divide,
    Multiply,
    Negative,
    Subtract,
    ToDevice,
    add,
    full_like,
    multiply,
    negative,
    subtract,
)
from tensorweld._rewrite.patterns import uniform

NAME = "linear_combination"


def flatten_sums(roots: Sequence[Node]) -> list[Node]:
    order = ordered(roots)
    nests = _nests(order, roots)
    new: dict[Node, Node] = {}
    for node in order:
        flat = _flat(nests[node], new) if node in nests else None
        new[node] = flat or node.with_inputs([new[x] for x in node.inputs])
    return [new[root] for root in roots]


def _number(x: Node) -> float | None:
    found = uniform(x)
    return float(found) if found is not None and math.isfinite(found) else None


def _terms(node: Node) -> list[tuple[Node, float]] | None:
    """`node` as a weighted sum of its inputs, if it is one."""
    if not dtypes.is_float(node.dtype):
        return None
    match node.op, node.inputs:
        case Add(), (x, y):
            return [(x, 1), (y, 1)]
        case Subtract(), (x, y):
            return [(x, 1), (y, -1)]
        case Negative(), (x,):
            return [(x, -1)]
        case Multiply(), (x, y) if (scale := _number(y)) is not None:
            return [(x, scale)]
        case Multiply(), (x, y) if (scale := _number(x)) is not None:
            return [(y, scale)]
        case Divide(), (x, y) if scale := _number(y):
            return [(x, 1 / scale)]
    return None


def _nests(order: Sequence[Node], roots: Sequence[Node]) -> dict[Node, list[Node]]:
    """For the top of each nest, the linear nodes that only it needs, each before its inputs."""
    tops: dict[Node, Node | None] = dict.fromkeys(roots)  # None: read from outside one nest
    nests: dict[Node, list[Node]] = {}
    for node in reversed(order):
        top = (tops[node] or node) if _terms(node) else None
        if top:
            nests.setdefault(top, []).append(node)
        for x in node.inputs:
            tops[x] = top if tops.get(x, top) is top else None
    return nests


def _flat(nest: Sequence[Node], new: dict[Node, Node]) -> Node | None:
    top = nest[0]
    weights = {top: 1.0}
    for node in nest:
        weight = weights.pop(node)
        for x, scale in _terms(node) or ():
            weights[x] = weights.get(x, 0.0) + weight * scale
    terms: dict[Node, float] = {}
    offset = 0.0
    for x, weight in weights.items():
        if (number := _number(new[x])) is None:
            terms[new[x]] = terms.get(new[x], 0.0) + weight
        else:
            offset += weight * number
    limits = dtypes.finfo(top.dtype)
    numbers = [abs(number) for number in (offset, *terms.values()) if number]
    if not all(float(limits.tiny) <= number <= float(limits.max) for number in numbers):
        return None  # the merged factor would overflow or vanish where the separate ones did not
    terms = {x: weight for x, weight in terms.items() if weight}
    operations = len(terms) + bool(offset) - 1 + sum(abs(w) != 1 for w in terms.values())
    members = set(nest)
    scales_a_sum = any(
        isinstance(node.op, Multiply | Divide) and not members.isdisjoint(node.inputs)
        for node in nest
    )
    if operations >= len(nest) and not scales_a_sum:
        return None  # it is flat already
    total = _sum_of(terms, offset, top)
    return ToDevice(top.device)(total) if top.device and not total.device else total


def _sum_of(terms: dict[Node, float], offset: float, like: Node) -> Node:
    total = None
    for x, weight in terms.items():
        if abs(weight) != 1:
            x, weight = multiply(x, full_like(x, weight)), 1
        if total is None:
            total = x if weight > 0 else negative(x)
        else:
            total = (add if weight > 0 else subtract)(total, x)
    if total is None:
        return full_like(like, offset)
    return add(total, full_like(like, offset)) if offset else total
