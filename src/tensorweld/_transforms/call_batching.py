"""Loops and branches over a new leading axis.

Where examples disagree about running a body, those that would not run it take the values of one
that does. They then raise no error, loop no longer and make no NaN that it would not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tensorweld import _ops as ops
from tensorweld._control.callbacks import Callback
from tensorweld._control.drafts import Bindings, BranchDraft, Carry, LoopDraft, inner, opened
from tensorweld._core import dtypes
from tensorweld._core.index import Dim, bounds
from tensorweld._graph import walk
from tensorweld._graph.body import Call, dependence, results_of
from tensorweld._graph.node import Node, Type
from tensorweld._transforms.idling import idling


class Batched(NamedTuple):
    node: Node
    mapped: bool

    def stacked(self, size: Dim) -> Node:
        x = self.node
        return x if self.mapped else ops.broadcast(x, (size, *x.shape), [0])


Batcher: TypeAlias = Callable[[Sequence[Node], Mapping[Node, Node], Dim], list[Batched]]


def batched_call(call: Node, given: Sequence[Batched], size: Dim, batch: Batcher) -> list[Batched]:
    if isinstance(call.op, Callback):
        inputs = [x.node for x in given]
        op = call.op.stacked(inputs, [x.mapped for x in given], size)
        return [Batched(x, True) for x in results_of(op, inputs)]
    draft = opened(call)
    outer = dict(zip(call.inputs, given, strict=True))
    stacks = _rebind(draft.constants, outer, size, lambda x: x)
    if isinstance(draft, LoopDraft):
        stacks |= _rebind(draft.sequences, outer, size, lambda x: ops.move_axis(x, 0, 1))
        return _loop(draft, outer, stacks, size, batch)
    if draft.selector:
        draft.selector, differs = outer[draft.selector]
        if differs:
            return [Batched(x, True) for x in _every_branch(draft, stacks, size, batch)]
    found = [batch(outputs, stacks, size) for outputs in draft.branches]
    flags = [any(x.mapped for x in some) for some in zip(*found, strict=True)]
    draft.branches = [_given_axes(outputs, flags, size) for outputs in found]
    return list(map(Batched, draft.close(), flags))


def _stack_of(x: Node, size: Dim) -> Node:
    return inner(Type(x.dtype, (size, *x.shape)))


def _rebind(
    bindings: Bindings, outer: Mapping[Node, Batched], size: Dim, arrange: Callable[[Node], Node]
) -> dict[Node, Node]:
    """Bind to the nodes that now stand outside, and give the stack of each mapped parameter."""
    stacks = {x: _stack_of(x, size) for x, old in bindings.items() if outer[old].mapped}
    for x in list(bindings):
        node = outer[bindings.pop(x)].node
        bindings[stacks.get(x, x)] = arrange(node) if x in stacks else node
    return stacks


def _given_axes(outputs: Sequence[Batched], flags: Sequence[bool], size: Dim) -> list[Node]:
    return [x.stacked(size) if flag else x.node for x, flag in zip(outputs, flags, strict=True)]


def _loop(
    loop: LoopDraft, outer: Mapping[Node, Batched], stacks: Bindings, size: Dim, batch: Batcher
) -> list[Batched]:
    carries, outputs = loop.carries, loop.outputs
    more = [x.parameter for x in carries if outer[x.first].mapped]
    while True:
        stacks |= {x: _stack_of(x, size) for x in more}
        differs = loop.length is None and carries[0].parameter in stacks
        pairs = zip(carries, dependence(outputs, list(stacks)), strict=False)
        more = [x.parameter for x, mask in pairs if (mask or differs) and x.parameter not in stacks]
        if not more:
            break
    flags = [x.parameter in stacks for x in carries]
    firsts = _given_axes([outer[x.first] for x in carries], flags, size)
    inside, has_calls = stacks, any(isinstance(x.op, Call) for x in walk.ordered(outputs))
    if differs and not has_calls:
        outputs = idling(carries)
    elif differs:
        stand_in = _StandIn(stacks[carries[0].parameter])
        inside = {x: stand_in(stack) for x, stack in stacks.items()}
    found = batch(outputs, inside, size)
    flags += [x.mapped for x in found[len(carries) :]]
    pairs_now = zip(carries, firsts, strict=True)
    loop.carries = [Carry(stacks.get(x, x), first, y) for (x, _, y), first in pairs_now]
    loop.outputs = _given_axes(found, flags, size)
    if differs:
        own, going = loop.carries, loop.carries[0].parameter
        if has_calls:
            own = [x._replace(update=_where(going, x.update, x.parameter)) for x in own]
        some = Carry(inner(Type(dtypes.bool_, ())), _any(own[0].first), _any(own[0].update))
        return [Batched(x, True) for x in replace(loop, carries=[some, *own]).close()[1:]]
    results = loop.close()
    for n in (n for n in range(len(carries), len(results)) if flags[n]):
        results[n] = ops.move_axis(results[n], 1, 0)
    return list(map(Batched, results, flags))


def _every_branch(draft: BranchDraft, stacks: Bindings, size: Dim, batch: Batcher) -> list[Node]:
    """Each branch for all the examples, of which each then takes the results of its own."""
    assert draft.selector
    results: list[Node] = []
    for number, outputs in enumerate(draft.branches):
        taken = ops.equal(draft.selector, ops.full_like(draft.selector, number))
        if _is_light(outputs):
            # Every operand is stacked, or the gradient of a shared one would add up a NaN.
            outer = {x: Batched(y, False).stacked(size) for x, y in draft.constants.items()}
            outer |= {x: draft.constants[stack] for x, stack in stacks.items()}
            masked = {x: _where(taken, y, ops.StopGradient()(y)) for x, y in outer.items()}
            found = [x.stacked(size) for x in batch(outputs, masked, size)]
        else:
            own = BranchDraft(dict(draft.constants), [], ops.cast(_any(taken), dtypes.int32))
            stand_in = _StandIn(own.constant(taken))
            inside = {x: stand_in(stack) for x, stack in stacks.items()}
            found = [x.stacked(size) for x in batch(outputs, inside, size)]
            own.branches = [[ops.full_like(x, 0) for x in found], found]
            found = own.close()
        results = [_where(taken, *pair) for pair in zip(found, results, strict=False)] or found
    return results


def _is_light(outputs: Sequence[Node]) -> bool:
    """Whether it only works element by element, and so costs less than telling examples apart."""
    kinds = ops.Elementwise | ops.View | ops.Piecewise
    found = [x.op for x in walk.ordered(outputs) if x.inputs]
    return all(isinstance(op, kinds) and not isinstance(op, ops.CheckIndex) for op in found)


def _where(flags: Node, x: Node, y: Node) -> Node:
    return ops.where(ops.broadcast(flags, x.shape, range(1, x.rank)), x, y)


def _never_empty(x: Node, filling: Node) -> Node:
    return x if bounds(x.shape[0])[0] > 0 else ops.Concat(0)(x, ops.reshape(filling, (1,)))


def _any(flags: Node) -> Node:
    numbers = _never_empty(ops.cast(flags, dtypes.int32), ops.constant(0, dtypes.int32))
    return ops.cast(ops.Max((0,))(numbers), dtypes.bool_)


class _StandIn:
    """Gives the examples that are not `active` the values of one that is."""

    def __init__(self, active: Node) -> None:
        places, zero = ops.Iota(active.shape[0], dtypes.int32)(), ops.constant(0, dtypes.int32)
        last = ops.Max((0,))(
            _never_empty(ops.where(active, places, ops.full_like(places, 0)), zero)
        )
        self._active, self._ids = active, ops.broadcast_to(last, active.shape)

    def __call__(self, stack: Node) -> Node:
        return _where(self._active, stack, ops.StopGradient()(ops.Gather()(stack, self._ids)))
