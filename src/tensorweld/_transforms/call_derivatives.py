"""The derivative of a call is a call, and so is its transpose."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

from tensorweld import _ops as ops
from tensorweld._control.drafts import Bindings, BranchDraft, Carry, LoopDraft, inner, opened
from tensorweld._control.pruning import Results, restricted
from tensorweld._core.dtypes import working_dtype
from tensorweld._core.errors import TraceError
from tensorweld._graph.node import Node, Tangents, Type

Forwards: TypeAlias = Callable[[Sequence[Node], Mapping[Node, Node]], Tangents]
Backwards: TypeAlias = Callable[[Tangents, Tangents, Sequence[Node]], list[Node]]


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
    call: Node, cotangents: Results, is_linear: Callable[[Node], bool], backwards: Backwards
) -> list[tuple[Node, Node]]:
    """Inputs of a linear `call`, each with a cotangent. `backwards` transposes a body."""
    draft, kept = restricted(opened(call), cotangents)
    given = [cotangents.get(n) for n in kept]
    constants = [x for x, outer in draft.constants.items() if is_linear(outer)]
    if isinstance(draft, LoopDraft):
        sequences = [x for x, outer in draft.sequences.items() if is_linear(outer)]
        return _loop_shares(draft, given, sequences, constants, backwards)
    assert isinstance(draft, BranchDraft)
    inside = [x and draft.constant(x) for x in given]
    shares = [backwards(outputs, inside, constants) for outputs in draft.branches]
    reached = [
        n for n, some in enumerate(zip(*shares, strict=True)) if not all(map(_is_zero, some))
    ]
    branches = [[own[n] for n in reached] for own in shares]
    found = replace(draft, branches=branches, recomputes=draft.selector is None).close()
    return [(draft.constants[constants[n]], x) for n, x in zip(reached, found, strict=True)]


def _loop_shares(
    loop: LoopDraft,
    given: Tangents,
    sequences: Sequence[Node],
    constants: Sequence[Node],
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
    sources = [*(x.parameter for x in loop.carries), *constants, *sequences]
    shares = dict(zip(sources, backwards(loop.outputs, [*carried, *rows], sources), strict=True))
    back.carries = [
        Carry(x, last or ops.full_like(x, 0), shares[old.parameter])
        for x, last, old in zip(carried, given, loop.carries, strict=False)
    ]
    constants, sequences = (
        [x for x in xs if not _is_zero(shares[x])] for xs in (constants, sequences)
    )
    for x in constants:
        total = inner(Type(working_dtype(x.dtype), x.shape))  # 16 bits would lose the later terms
        term = ops.cast(shares[x], total.dtype)
        back.carries.append(Carry(total, ops.full_like(total, 0), _added(total, term)))
    back.rows = [shares[x] for x in sequences]
    outer = [x.first for x in loop.carries] + [loop.constants[x] for x in constants]
    outer += [loop.sequences[x] for x in sequences]
    return [(x, ops.cast(y, x.dtype)) for x, y in zip(outer, back.close(), strict=True)]


def _is_zero(x: Node) -> bool:
    return (value := ops.uniform_value(x)) is not None and bool(value == 0)


def _added(total: Node, term: Node) -> Node:
    """A scatter into zeros goes into `total` instead, so that a step touches only its own rows."""
    if isinstance(term.op, ops.ScatterAdd):
        return term.op(_added(total, term.inputs[0]), *term.inputs[1:])
    if isinstance(term.op, ops.Add) and any(isinstance(x.op, ops.ScatterAdd) for x in term.inputs):
        terms, waiting = [], [term]
        while waiting:
            x = waiting.pop()
            if isinstance(x.op, ops.Add) and any(
                isinstance(y.op, ops.ScatterAdd) for y in x.inputs
            ):
                waiting += x.inputs
            else:
                terms.append(x)
        return reduce(_added, terms, total)
    return total if _is_zero(term) else ops.add(total, term)
