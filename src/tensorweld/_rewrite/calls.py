"""Fewer calls: those that need no body of their own lose it, and those that repeat work join."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache

from tensorweld._control.calls import Branch, Checkpoint, Loop
from tensorweld._control.drafts import BranchDraft, Draft, LoopDraft, inner, opened
from tensorweld._control.pruning import Results, each_call
from tensorweld._graph.body import Call, Result
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._ops import full, uniform_value


def inlined(roots: Sequence[Node]) -> list[Node]:
    """Once no more derivatives will be taken. The calls that this brings to light are left."""

    def change(call: Node, inputs: list[Node]) -> Results | None:
        op = call.op
        if isinstance(op, Checkpoint) and not op.recomputes:
            return dict(enumerate(op.bodies[0].applied(inputs)))
        if isinstance(op, Branch) and (selector := uniform_value(inputs[-1])) is not None:
            return dict(enumerate(op.bodies[int(selector)].applied(inputs[:-1])))
        if isinstance(op, Loop) and op.length == 0:
            stacks = [full(x.shape, 0, x.dtype) for x in op.results[op.carries :]]
            return dict(enumerate([*inputs[: op.carries], *stacks]))
        return None

    return each_call(roots, change)


def merged(roots: Sequence[Node]) -> list[Node]:
    """A derivative repeats a call, with more outputs or more carries. One call then serves both.

    Only calls with equally many calls before them are joined, so none can need another's results.
    """
    order, level = ordered(roots), dict[Node, int]()
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in order:
        op = node.op
        level[node] = max((level[x] for x in node.inputs), default=0) + isinstance(op, Call)
        if isinstance(op, Loop):
            groups[level[node], op.length, op.reverse, node.inputs[: op.carries][:1]].append(node)
        elif isinstance(op, Branch):
            groups[level[node], len(op.bodies), node.inputs[-1]].append(node)
    group_of = {call: group for group in groups.values() if len(group) > 1 for call in group}
    if not group_of:
        return list(roots)
    new: dict[Node, Node] = {}
    results: dict[Node, Sequence[Node]] = {}
    for node in sorted(order, key=lambda x: (level[x], not isinstance(x.op, Call))):
        if node in group_of:
            if node not in results:
                results |= _joined({x: [new[y] for y in x.inputs] for x in group_of[node]})
        elif isinstance(node.op, Result) and node.inputs[0] in results:
            new[node] = results[node.inputs[0]][node.op.position]
        else:
            new[node] = node.with_inputs([new[x] for x in node.inputs])
    return [new[root] for root in roots]


def _joined(calls: dict[Node, list[Node]]) -> dict[Node, Sequence[Node]]:
    make = cache(lambda role, type: inner(type))  # so that equal work is the same nodes
    drafts = {call: opened(call, inputs, make) for call, inputs in calls.items()}
    hosts: list[Draft] = []
    places: dict[Node, tuple[int, list[int]]] = {}
    for call, draft in sorted(drafts.items(), key=lambda x: -len(getattr(x[1], "carries", ()))):
        number = next((n for n, host in enumerate(hosts) if _can_take(host, draft)), len(hosts))
        if number == len(hosts):
            hosts.append(draft)
        places[call] = number, _take(hosts[number], draft)
    closed = [host.close() for host in hosts]
    return {call: [closed[host][n] for n in own] for call, (host, own) in places.items()}


def _can_take(host: Draft, guest: Draft) -> bool:
    if isinstance(host, LoopDraft) and isinstance(guest, LoopDraft):
        return host.carries[: len(guest.carries)] == guest.carries
    return True


def _take(host: Draft, guest: Draft) -> list[int]:
    """Add the guest's outputs to the host's, and say where its results stand."""
    host.constants |= guest.constants
    if isinstance(host, LoopDraft) and isinstance(guest, LoopDraft):
        host.sequences |= guest.sequences
        host.rows = [*host.rows, *dict.fromkeys(x for x in guest.rows if x not in host.rows)]
        rows = (len(host.carries) + host.rows.index(x) for x in guest.rows)
        return [*range(len(guest.carries)), *rows]
    assert isinstance(host, BranchDraft) and isinstance(guest, BranchDraft)
    own, wanted = (list(zip(*x.branches, strict=True)) for x in (host, guest))
    columns = {x: n for n, x in reversed(list(enumerate(own)))}
    for column in (x for x in wanted if x not in columns):
        columns[column] = len(own)
        own.append(column)
    host.branches = [list(outputs) for outputs in zip(*own, strict=True)] or host.branches
    return [columns[x] for x in wanted]
