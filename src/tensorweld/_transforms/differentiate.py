"""Differentiation. Forward mode is the only derivative; reverse mode transposes it.

Differentiate with respect to parameter nodes made for the purpose. Interning makes equal
expressions one node, so with respect to `u`, the product `u * v` would count `v` too whenever
the two happen to be equal.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tensorweld._control.callbacks import Callback
from tensorweld._control.pruning import Results
from tensorweld._core.dtypes import is_float
from tensorweld._core.errors import GraphError, TraceError
from tensorweld._graph.body import Call, Result
from tensorweld._graph.node import Node, Tangents
from tensorweld._graph.walk import dependents, ordered
from tensorweld._ops import StopGradient, add, full_like, parameter
from tensorweld._transforms.call_derivatives import (
    Forwards,
    Totals,
    added,
    call_shares,
    call_tangents,
    joined,
)
from tensorweld._transforms.custom import Custom, Pullback
from tensorweld._transforms.residuals import separated


def jvp(outputs: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node | None]:
    """The tangent of each output, given those of some nodes. None is zero."""
    tangents = linearise(outputs, seeds, jvp)
    new = {seed: seed for seed in seeds.values()}
    for node in ordered((x for x in tangents if x), stop=set(new)):
        if node not in new:
            changed = node.with_inputs([new[x] for x in node.inputs])
            new[node] = _forwards(changed) if isinstance(node.op, Pullback) else changed
    return [x and new[x] for x in tangents]


class _Ends:
    """What lies only behind a stopped gradient is not asked for a derivative, and may have none."""

    def __init__(self, seeds: Mapping[Node, Node]) -> None:
        self._seeds = seeds

    def __contains__(self, node: Any) -> bool:
        return node in self._seeds or isinstance(node.op, StopGradient)


def linearise(
    outputs: Sequence[Node], seeds: Mapping[Node, Node], in_bodies: Forwards | None = None
) -> list[Node | None]:
    """Like `jvp`, but only fit for `transpose`: a custom VJP is left as a `Pullback`."""
    tangents: dict[Node, Node | None] = dict(seeds)
    results: dict[Node, Results] = {}
    calls: dict[Hashable, Tangents] = {}  # a custom rule runs once for all its function's results
    for node in ordered(outputs, stop=_Ends(seeds)):
        op, incoming = node.op, [tangents.get(x) for x in node.inputs]
        if node in seeds:
            continue
        if isinstance(op, Callback):
            continue
        if isinstance(op, Call) and any(incoming):
            results[node] = call_tangents(node, incoming, in_bodies or linearise)
        elif isinstance(op, Result):
            _refuse_callback(node, tangents)
            tangents[node] = results.get(node.inputs[0], {}).get(op.position)
        if not is_float(node.dtype) or not any(incoming):
            continue
        if not isinstance(op, Custom):
            tangents[node] = op.jvp(node, incoming)
            continue
        if incoming[0]:
            raise TraceError(
                f"{op.title} has a custom derivative, which says nothing about the differentiated "
                "tensor that it closes over; pass that tensor as an argument"
            )
        if (call := (op.rule, node.inputs[1:])) not in calls:
            calls[call] = op.rule(node.inputs[1:], incoming[1:])
        tangents[node] = calls[call][op.position]
    return [tangents.get(output) for output in outputs]


def _refuse_callback(result: Node, tangents: Mapping[Node, Node | None]) -> None:
    (call,) = result.inputs
    if (
        isinstance(call.op, Callback)
        and is_float(result.dtype)
        and any(map(tangents.get, call.inputs))
    ):
        raise TraceError(
            f"pure_callback({call.op.title}) has no derivative. Give it one with custom_jvp or "
            "custom_vjp, or pass its results through stop_gradient"
        )


def transpose(
    outputs: Tangents, cotangents: Tangents, inputs: Sequence[Node], starts: Totals | None = None
) -> list[Node]:
    """Run backwards the linear function from `inputs` to `outputs`.

    Inside a call there are `starts`, to which the cotangents of some inputs are added.
    """
    ends, totals = set(inputs), dict(starts or {})
    order = ordered((output for output in outputs if output), stop=ends)
    if any(isinstance(node.op, Call) for node in order):
        apart = separated([output for output in outputs if output], ends)
        order, rest = ordered(apart, stop=ends), iter(apart)
        outputs = [output and next(rest) for output in outputs]
    results: dict[Node, dict[int, Node]] = defaultdict(dict)
    linear = dependents(order, inputs)
    siblings = _pullbacks(order)
    sums: dict[Node, Node] = {}

    def give(nodes: Tangents, shares: Tangents) -> None:
        for node, share in zip(nodes, shares, strict=True):
            if node and share and node in totals:
                totals[node] = added(totals[node], share)
            elif node and node in sums and share and starts is not None:
                sums[node] = joined(sums[node], share)
            elif node and share and node in linear:
                sums[node] = add(sums[node], share) if node in sums else share

    give(outputs, cotangents)
    for node in reversed(order):
        op = node.op
        if node in ends or node not in linear:
            continue
        if isinstance(op, Call):
            if node in results and isinstance(op, Callback):
                raise GraphError(
                    f"pure_callback({op.title}) cannot be transposed, so it cannot take a tangent "
                    "or a cotangent that must run the other way"
                )
            if node in results:
                shares = call_shares(node, results[node], linear.__contains__, totals, transpose)
                for x, share in shares:
                    give([x], [share])
        elif not is_float(node.dtype):
            raise GraphError(f"{op.name} is not linear, so it cannot be part of a tangent")
        elif isinstance(op, Result):
            if node in sums:
                results[node.inputs[0]][op.position] = sums[node]
        elif not isinstance(op, Pullback):
            if node in sums:
                give(
                    node.inputs, op.transpose(node, sums[node], [x in linear for x in node.inputs])
                )
        elif node in siblings:
            found = {position: sums.get(x) for position, x in siblings[node].items()}
            if any(found.values()):
                gathered = [found.get(position) for position in range(len(op.results))]
                give(node.inputs[op.kept :], op.rule(node.inputs[: op.kept], gathered))
    return [totals.get(x) or sums.get(x) or full_like(x, 0) for x in inputs]


def vjp(outputs: Sequence[Node], cotangents: Tangents, inputs: Sequence[Node]) -> list[Node]:
    """The cotangent of each of `inputs`, given those of the outputs."""
    seeds = {x: parameter("tangent", x.type, x.device) for x in inputs}
    return transpose(linearise(outputs, seeds), cotangents, [seeds[x] for x in inputs])


def _pullbacks(order: Sequence[Node]) -> dict[Node, dict[int, Node]]:
    """All the results of each custom VJP, by position, under the one that comes first.

    Going backwards that one is reached last, when every cotangent of the call is complete.
    """
    calls: dict[Hashable, dict[int, Node]] = {}
    for node in order:
        if isinstance(node.op, Pullback):
            calls.setdefault((node.op.rule, node.inputs), {})[node.op.position] = node
    return {next(iter(results.values())): results for results in calls.values()}


def _forwards(node: Node) -> Node:
    """The value of a `Pullback`, found by transposing its rule."""
    op = node.op
    assert isinstance(op, Pullback)
    cotangents = [
        parameter("a cotangent", x, node.device) if is_float(x.dtype) else None for x in op.results
    ]
    shares = op.rule(node.inputs[: op.kept], cotangents)
    present = [x for x in cotangents if x]
    try:
        tangents = transpose(shares, node.inputs[op.kept :], present)
    except GraphError as error:
        raise TraceError(
            f"forward mode needs the backward rule of {op.title} to be linear in its cotangents, "
            f"but {error}; use reverse mode, or custom_jvp"
        ) from None
    return tangents[op.position - cotangents[: op.position].count(None)]
