"""Walk a graph a call at a time, and leave out of calls what nothing reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld._control.callbacks import Callback
from tensorweld._control.drafts import BranchDraft, Draft, opened
from tensorweld._graph.body import Call, Result, dependence, inputs_read, set_bits
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered

Results: TypeAlias = Mapping[int, Node]  # those that are not named stay as they were


def has_calls(roots: Sequence[Node]) -> bool:
    return any(isinstance(node.op, Call) for node in ordered(roots))


def each_call(
    roots: Sequence[Node],
    change: Callable[[Node, list[Node]], Results | None],
    order: Sequence[Node] | None = None,
) -> list[Node]:
    """Let `change` replace the results of each call, given that call's inputs as they now are.

    An `order` that is given may leave out the nodes that no result reads.
    """
    new: dict[Node, Node] = {}
    changed: dict[Node, Results] = {}
    for node in ordered(roots) if order is None else order:
        inputs = [new.get(x, x) for x in node.inputs]
        if isinstance(node.op, Call):
            changed[node] = change(node, inputs) or {}
        if isinstance(node.op, Result) and node.op.position in changed[node.inputs[0]]:
            new[node] = changed[node.inputs[0]][node.op.position]
        else:
            new[node] = node.with_inputs(inputs)
    return [new[root] for root in roots]


def pruned(roots: Sequence[Node]) -> list[Node]:
    """Without the carries, outputs and operands that no root needs, at any depth."""
    order, needed = ordered(roots), set(roots)
    wanted: dict[Node, set[int]] = defaultdict(set)
    for node in reversed(order):
        if node in needed:
            needed.update(inputs_read(node))
            if isinstance(node.op, Result):
                wanted[node.inputs[0]].add(node.op.position)
    if not wanted:
        return list(roots)

    def change(call: Node, inputs: list[Node]) -> Results | None:
        if isinstance(call.op, Callback):
            return None
        draft, kept = restricted(opened(call, inputs), wanted[call])
        return dict(zip(kept, draft.close(), strict=True))

    return each_call(roots, change, [x for x in order if x in needed or x in wanted])


def restricted(draft: Draft, wanted: Collection[int]) -> tuple[Draft, list[int]]:
    """A draft with the `wanted` results and those that they need, and which results it has."""
    if isinstance(draft, BranchDraft):
        kept = sorted(wanted)
        return replace(draft, branches=[pruned([x[n] for n in kept]) for x in draft.branches]), kept
    outputs = draft.outputs
    reads = dependence(outputs, [carry.parameter for carry in draft.carries])
    waiting = [*{*wanted, *([0] if draft.length is None else [])}]
    found = set(waiting)
    while waiting:
        more = set(set_bits(reads[waiting.pop()])) - found
        found |= more
        waiting += more
    kept = sorted(found)
    shorter = replace(draft, carries=[x for n, x in enumerate(draft.carries) if n in found])
    shorter.outputs = pruned([outputs[n] for n in kept])
    return shorter, kept
