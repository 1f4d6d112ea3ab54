"""The derivative of a call is a call, and so is its transpose."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld import _ops as ops
from tensorweld._control.drafts import Bindings, Carry, LoopDraft, inner, opened
from tensorweld._control.pruning import Results, restricted
from tensorweld._core.dtypes import working_dtype
from tensorweld._core.errors import TraceError
from tensorweld._graph.node import Node, Tangents, Type

Forwards: TypeAlias = Callable[[Sequence[Node], Mapping[Node, Node]], Tangents]
Totals: TypeAlias = dict[Node, Node]  # for some inputs, what their cotangents are added to
Backwards: TypeAlias = Callable[[Tangents, Tangents, Sequence[Node], Totals], list[Node]]


def call_tangents(call: Node, incoming: Tangents, forwards: Forwards) -> Results:
    """The tangents of those results that have one. `forwards` differentiates a body."""
    given = {x: tangent for x, tangent in zip(call.inputs, incoming, strict=True) if tangent}
    draft = opened(call)
    seeds = _seeds(draft.constants, given)
    if isinstance(draft, LoopDraft):
        return _loop_tangents(draft, given, seeds | _seeds(draft.sequences, given), forwards)
    found = [forwards(outputs, seeds) for outputs in draft.branches]
    moving = [n for n, some in enumerate(zip(*found, strict=True)) if any(some)]
    pairs = zip(found, draft.branches, strict=True)
    draft.branches = [[own[n] or ops.full_like(ys[n], 0) for n in moving] for own, ys in pairs]
    return dict(zip(moving, draft.close(), strict=True))


def _seeds(bindings: Bindings, given: Mapping[Node, Node]) -> dict[Node, Node]:
    """Add the tangents to `bindings`."""
    seeds = {x: inner(x.type) for x, outer in bindings.items() if outer in given}
    bindings |= {seed: given[bindings[x]] for x, seed in seeds.items()}
    return seeds


def _loop_tangents(
    loop: LoopDraft, given: Mapping[Node, Node], seeds: dict[Node, Node], forwards: Forwards
) -> Results:
    carries, count = loop.carries, len(loop.carries)
    more = [x.parameter for x in carries if x.first in given]
    while True:  # a tangent may take several steps to reach a carry
        seeds |= {x: inner(x.type) for x in more}
        found = forwards(loop.outputs, seeds)
        pairs = zip(carries, found, strict=False)
        if not (more := [x.parameter for x, moved in pairs if moved and x.parameter not in seeds]):
            break
    moving = {n: x for n, x in enumerate(carries) if x.parameter in seeds}
    rows = {n: x for n, x in enumerate(found) if x and n >= count}
    loop.rows = list(rows.values())
    for n, (x, first, _) in moving.items():
        zeros = ops.full_like(x, 0)
        loop.carries.append(Carry(seeds[x], given.get(first, zeros), found[n] or zeros))
    return dict(zip([*moving, *rows], loop.close()[count:], strict=True))


def call_shares(
    call: Node,
    cotangents: Results,
    is_linear: Callable[[Node], bool],
    totals: Totals,
    backwards: Backwards,
) -> list[tuple[Node, Node]]:
    """Inputs of a linear `call`, each with a cotangent. `backwards` transposes a body.

    That of an input among `totals` is added there, inside the call, so that a step which reads one
    row of a table changes one row of its gradient.
    """
    draft, kept = restricted(opened(call), cotangents)
    given = [cotangents.get(n) for n in kept]
    constants = {x: outer for x, outer in draft.constants.items() if is_linear(outer)}
    if isinstance(draft, LoopDraft):
        sequences = [x for x, outer in draft.sequences.items() if is_linear(outer)]
        return _loop_shares(draft, given, sequences, constants, totals, backwards)
    inside = [x and draft.constant(x) for x in given]
    starts = {x: draft.constant(totals[outer]) for x, outer in constants.items() if outer in totals}
    shares = [backwards(outputs, inside, list(constants), starts) for outputs in draft.branches]
    columns = zip(constants.values(), zip(*shares, strict=True), strict=True)
    reached = [(outer, some) for outer, some in columns if not all(map(_is_zero, some))]
    branches = [[some[n] for _, some in reached] for n in range(len(shares))]
    results = replace(draft, branches=branches, recomputes=draft.selector is None).close()
    found = [(outer, x) for (outer, _), x in zip(reached, results, strict=True)]
    return _without_totals(found, totals)


def _without_totals(shares: list[tuple[Node, Node]], totals: Totals) -> list[tuple[Node, Node]]:
    others = [(x, share) for x, share in shares if x not in totals]
    totals |= {x: share for x, share in shares if x in totals}
    return others


def _loop_shares(
    loop: LoopDraft,
    given: Tangents,
    sequences: Sequence[Node],
    constants: Bindings,
    totals: Totals,
    backwards: Backwards,
) -> list[tuple[Node, Node]]:
    if loop.length is None:
        raise TraceError(
            "reverse mode cannot go through while_loop, nor through a fori_loop whose bounds are "
            "traced, since their steps cannot be counted beforehand. Use scan, or fori_loop with "
            "fixed bounds; or use jvp, stop_gradient or custom_vjp"
        )
    back, count = replace(loop, reverse=not loop.reverse), len(loop.carries)
    carried = [inner(x.parameter.type) for x in loop.carries]
    rows = [x and back.sequence(x) for x in given[count:]]
    # In 16 bits a sum would lose its later terms.
    sums = {x: inner(Type(working_dtype(x.dtype), x.shape)) for x in constants}
    starts = {x: total for x, total in sums.items() if total.dtype == x.dtype}
    sources = [*(x.parameter for x in loop.carries), *constants, *sequences]
    found = backwards(loop.outputs, [*carried, *rows], sources, starts)
    shares = dict(zip(sources, found, strict=True))
    for x in (x for x in sums if x not in starts):
        shares[x] = added(sums[x], ops.cast(shares[x], sums[x].dtype))
    back.carries = [
        Carry(x, last or ops.full_like(x, 0), shares[old.parameter])
        for x, last, old in zip(carried, given, loop.carries, strict=False)
    ]
    sums = {x: total for x, total in sums.items() if shares[x] is not total}
    for x, total in sums.items():
        back.carries.append(
            Carry(total, totals.get(constants[x], ops.full_like(total, 0)), shares[x])
        )
    sequences = [x for x in sequences if not _is_zero(shares[x])]
    back.rows = [shares[x] for x in sequences]
    outer = [x.first for x in loop.carries] + [constants[x] for x in sums]
    outer += [loop.sequences[x] for x in sequences]
    pairs = [(x, ops.cast(y, x.dtype)) for x, y in zip(outer, back.close(), strict=True)]
    end = count + len(sums)
    return [*pairs[:count], *_without_totals(pairs[count:end], totals), *pairs[end:]]


def _is_zero(x: Node) -> bool:
    return (value := ops.uniform_value(x)) is not None and bool(value == 0)


def added(total: Node, term: Node) -> Node:
    """A scatter into zeros goes into `total` instead, so that it touches only its own rows."""
    waiting = [term]
    while waiting:
        x = waiting.pop()
        if isinstance(x.op, ops.Add) and any(map(_is_scattered, x.inputs)):
            waiting += x.inputs
        elif not _is_scattered(x):
            total = total if _is_zero(x) else ops.add(total, x)
        elif isinstance(x.op, ops.Reshape):
            total = ops.reshape(added(ops.reshape(total, x.inputs[0].shape), x.inputs[0]), x.shape)
        else:
            total = x.op(added(total, x.inputs[0]), *x.inputs[1:])
    return total


def joined(first: Node, second: Node) -> Node:
    """Their sum, by `added` if either is a scatter into zeros."""
    base = first
    while isinstance(base.op, ops.Reshape | ops.ScatterAdd):
        base = base.inputs[0]
    return added(second, first) if _is_zero(base) else added(first, second)


def _is_scattered(x: Node) -> bool:
    return (
        _is_scattered(x.inputs[0])
        if isinstance(x.op, ops.Reshape)
        else isinstance(x.op, ops.ScatterAdd)
    )
