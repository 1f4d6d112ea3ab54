"""Part each call into what is known and what is linear, so that the latter can run backwards."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from dataclasses import replace

from tensorweld import _ops as ops
from tensorweld._control.callbacks import Callback
from tensorweld._control.drafts import BranchDraft, LoopDraft, opened
from tensorweld._control.pruning import Results
from tensorweld._core.index import never_negative
from tensorweld._graph import walk
from tensorweld._graph.body import Call, Result, dependence
from tensorweld._graph.node import Node, Type

_MOST_REDONE = 6  # cheap operations that are repeated, so that one value need not be kept


def separated(roots: Sequence[Node], sources: Collection[Node]) -> list[Node]:
    """The same values. If a call then reads any of the `sources`, it gives only what is linear."""
    new, linear = {x: x for x in sources}, set(sources)
    parts: dict[Node, tuple[Results, Results]] = {}
    for node in walk.ordered(roots, stop=sources):
        if node in new:
            continue
        op, inputs = node.op, [new[x] for x in node.inputs]
        if isinstance(op, Result) and node.inputs[0] in parts:
            known, moving = parts[node.inputs[0]]
            new[node] = known.get(op.position) or moving[op.position]
            if op.position not in known:
                linear.add(new[node])
        elif (
            isinstance(op, Call) and not isinstance(op, Callback) and not linear.isdisjoint(inputs)
        ):
            draft, new[node] = opened(node, inputs), node
            if isinstance(draft, LoopDraft):
                parts[node] = _loop_parts(draft, linear)
            else:
                parts[node] = _branch_parts(draft, linear)
        else:
            new[node] = node.with_inputs(inputs)
            if not linear.isdisjoint(inputs):
                linear.add(new[node])
    return [new[root] for root in roots]


def _loop_parts(loop: LoopDraft, outside: Container[Node]) -> tuple[Results, Results]:
    bound = loop.sequences | loop.constants | {x.parameter: x.first for x in loop.carries}
    sources = [x for x, outer in bound.items() if outer in outside]
    while True:
        moving = list(map(bool, dependence(loop.outputs, sources)))
        pairs = zip(loop.carries, moving, strict=False)
        if not (more := [x.parameter for x, flag in pairs if flag and x.parameter not in sources]):
            break
        sources += more
    flags = [x.parameter in sources for x in loop.carries] + moving[len(loop.carries) :]
    if loop.length is None and flags[0]:
        flags = [True] * len(flags)
    whole = loop.close() if loop.length is None else []
    loop.outputs = outputs = separated(loop.outputs, set(sources))
    fixed, varying = ([n for n, flag in enumerate(flags) if flag == kind] for kind in (False, True))
    known, linear = (_part(loop, kept) for kept in (fixed, varying))
    if whole:  # it cannot run backwards, which matters only if a cotangent reaches it
        first = {} if flags[0] else dict(zip(fixed, known.close(), strict=True))
        return first, {n: whole[n] for n in varying}
    order = walk.ordered(outputs)
    inside = walk.dependents(order, sources)
    changing = walk.dependents(order, [*loop.sequences, *(x.parameter for x in loop.carries)])
    free = {x for x in order if x not in changing} | set(loop.sequences)
    results = [x if x in inside else ops.full_like(x, 0) for x in linear.outputs]
    kept = _residuals(results, inside, free)
    known.rows += kept
    stacks = known.close() if fixed or kept else []
    rows = map(linear.sequence, stacks[len(fixed) :])
    linear.outputs = walk.replace(results, dict(zip(kept, rows, strict=True)))
    return dict(zip(fixed, stacks, strict=False)), dict(zip(varying, linear.close(), strict=True))


def _part(loop: LoopDraft, positions: Sequence[int]) -> LoopDraft:
    count = len(loop.carries)
    carries = [loop.carries[n] for n in positions if n < count]
    rows = [loop.rows[n - count] for n in positions if n >= count]
    return replace(loop, carries=carries, rows=rows, sequences=dict(loop.sequences))


def _branch_parts(draft: BranchDraft, outside: Container[Node]) -> tuple[Results, Results]:
    sources = [x for x, outer in draft.constants.items() if outer in outside]
    masks = zip(*(dependence(outputs, sources) for outputs in draft.branches), strict=True)
    flags = [any(some) or draft.selector in outside for some in masks]
    fixed, varying = ([n for n, flag in enumerate(flags) if flag == kind] for kind in (False, True))
    if draft.selector is None:  # a checkpoint keeps nothing but its operands
        (outputs,) = draft.branches
        known, linear = (
            replace(draft, branches=[[outputs[n] for n in x]]) for x in (fixed, varying)
        )
        known.branches = [separated(known.branches[0], set(sources))]
        pairs = (zip(*x, strict=True) for x in ((fixed, known.close()), (varying, linear.close())))
        return dict(next(pairs)), dict(next(pairs))
    slots: dict[tuple[Type, int], int] = {}  # branches share those of one type
    parts = []
    for branch in draft.branches:
        outputs = separated(branch, set(sources))
        order = walk.ordered(outputs)
        inside, read = (walk.dependents(order, x) for x in (sources, draft.constants))
        results = [x if x in inside else ops.full_like(x, 0) for x in (outputs[n] for n in varying)]
        free = {x for x in order if x not in read} | set(draft.constants)
        kept = _residuals(results, inside, free)
        keys = [(x.type, sum(y.type == x.type for y in kept[:n])) for n, x in enumerate(kept)]
        places = {slots.setdefault(key, len(slots)): x for key, x in zip(keys, kept, strict=True)}
        parts.append(([outputs[n] for n in fixed], places, results))
    blanks = [ops.full(x.shape, 0, x.dtype) for x, _ in slots]
    filled = [[*own, *map(places.get, slots.values(), blanks)] for own, places, _ in parts]
    found = replace(draft, branches=filled).close()
    linear = replace(draft, constants=dict(draft.constants))
    given = [linear.constant(x) for x in found[len(fixed) :]]
    linear.branches = [
        walk.replace(results, {x: given[n] for n, x in places.items()})
        for _, places, results in parts
    ]
    return dict(zip(fixed, found, strict=False)), dict(zip(varying, linear.close(), strict=True))


def _residuals(roots: Sequence[Node], linear: Container[Node], free: Container[Node]) -> list[Node]:
    """The values to keep, from which with the `free` ones all that `linear` nodes read follows."""
    order = walk.ordered(roots)
    read = set()
    for x in (x for node in order if node in linear for x in node.inputs if x not in linear):
        while isinstance(x.op, ops.Broadcast | ops.Reshape | ops.Transpose | ops.Windows):
            (x,) = x.inputs
        read.add(x)
    kept: dict[Node, None] = {}
    for node in (x for x in order if x in read and x not in free):
        missing = _missing(node, kept, free)
        if missing is None or not never_negative(
            node.type.bytes - sum(x.type.bytes for x in missing)
        ):
            missing = {node: None}
        kept |= missing
    return list(kept)


def _missing(root: Node, kept: Container[Node], free: Container[Node]) -> dict[Node, None] | None:
    """What else a few cheap operations need to give `root`."""
    missing, waiting, steps = dict[Node, None](), [root], 0
    while waiting:
        node = waiting.pop()
        if node in kept or node in free:
            continue
        is_view = isinstance(node.op, ops.View | ops.Identity)
        if is_view or (isinstance(node.op, ops.Elementwise) and node.op.cost <= 1):
            if (steps := steps + (not is_view)) > _MOST_REDONE:
                return None
            waiting += dict.fromkeys(node.inputs)
        else:
            missing[node] = None
    return missing
