"""Differentiation. Forward mode is the only derivative; reverse mode transposes it.

Differentiate with respect to parameter nodes made for the purpose. Interning makes equal
expressions one node, so with respect to `u`, the product `u * v` would count `v` too whenever
the two happen to be equal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorweld._core.dtypes import is_float
from tensorweld._graph.node import Node
from tensorweld._graph.walk import dependents, ordered
from tensorweld._ops import add, full_like, parameter


def jvp(outputs: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node | None]:
    """The tangent of each output, given those of some nodes. None is zero."""
    tangents: dict[Node, Node | None] = dict(seeds)
    for node in ordered(outputs, stop=seeds):
        incoming = [tangents.get(x) for x in node.inputs]
        if node not in seeds and is_float(node.dtype) and any(incoming):
            tangents[node] = node.op.jvp(node, incoming)
    return [tangents.get(output) for output in outputs]


def transpose(
    outputs: Sequence[Node | None], cotangents: Sequence[Node | None], inputs: Sequence[Node]
) -> list[Node]:
    """Run backwards the linear function from `inputs` to `outputs`."""
    order = ordered((output for output in outputs if output), stop=set(inputs))
    linear = dependents(order, inputs)
    sums: dict[Node, Node] = {}

    def give(node: Node | None, cotangent: Node | None) -> None:
        if node and cotangent and node in linear:
            sums[node] = add(sums[node], cotangent) if node in sums else cotangent

    for output, cotangent in zip(outputs, cotangents, strict=True):
        give(output, cotangent)
    ends = set(inputs)
    for node in reversed(order):
        if node in sums and node not in ends:
            shares = node.op.transpose(node, sums[node], [x in linear for x in node.inputs])
            for x, share in zip(node.inputs, shares, strict=True):
                give(x, share)
    return [sums.get(x) or full_like(x, 0) for x in inputs]


def vjp(
    outputs: Sequence[Node], cotangents: Sequence[Node | None], inputs: Sequence[Node]
) -> list[Node]:
    """The cotangent of each of `inputs`, given those of the outputs."""
    seeds = {x: parameter("tangent", x.type, x.device) for x in inputs}
    return transpose(jvp(outputs, seeds), cotangents, [seeds[x] for x in inputs])
