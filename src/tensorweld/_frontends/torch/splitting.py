"""Cutting torch's graph into segments for us, and the nodes between them that stay with torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import fx

from tensorweld._frontends.compiling import Options
from tensorweld._frontends.torch import memory
from tensorweld._frontends.torch.nodes import SCALARS, example, is_view, lacking
from tensorweld._frontends.torch.segments import Segment
from tensorweld._frontends.torch.symbols import formula

_SIZES = {"aten.sym_size", "aten.sym_numel", "aten.sym_stride", "aten.sym_storage_offset"}
_CHECKS = {"aten._assert_scalar", "aten._assert_async", "aten.sym_constrain_range"}
_CHECKS |= {"aten.sym_constrain_range_for_size"}
_DROPPED = "aten._assert_tensor_metadata"
_STRIDED = {"aten.as_strided", "aten.as_strided_copy", "aten.as_strided_scatter", "aten.set"}


def split(
    module: fx.GraphModule, options: Options, lacks: Callable[[Sequence[str]], None]
) -> fx.GraphModule:
    """A module that does the same. `lacks` is told the operations that are left to torch."""
    nodes = [x for x in module.graph.nodes if _name(x) != _DROPPED]
    reasons = {x: lacking(x) for x in nodes if _is_operation(x)}
    if any(reason and _name(x) in _STRIDED for x, reason in reasons.items()):
        # These see what lies in the gaps of a tensor's memory, which we do not keep.
        for x, reason in reasons.items():
            gaps = isinstance(example(x), torch.Tensor) and not memory.is_dense(example(x))
            reasons[x] = reason or (_name(x) if gaps and not is_view(x) else "")
    ours = {x for x, reason in reasons.items() if not reason}
    lacks([*dict.fromkeys(filter(None, reasons.values()))])
    builder = _Builder(partial(Segment, options=options, lacks=lacks))
    for node in nodes:
        if node in ours or (node.target is getitem and node.args[0] in ours):
            builder.take(node)
        else:
            builder.leave(node)
    return fx.GraphModule(module, builder.graph)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", ""))


def _is_operation(node: fx.Node) -> bool:
    """Arithmetic on Python's numbers, and checks, are no work for a compiler."""
    if node.op != "call_function" or node.target is getitem or _name(node) in _CHECKS:
        return False
    return not isinstance(example(node), SCALARS)


class _Builder:
    def __init__(self, segment: Callable[[list[fx.Node], list[fx.Node]], Segment]) -> None:
        self.graph, self._segment = fx.Graph(), segment
        self._made: dict[fx.Node, fx.Node] = {}  # in the new graph
        self._waiting: dict[fx.Node, None] = {}  # the segment that is growing
        self._views: set[fx.Node] = set()  # of ours, which torch takes again if it needs them
        self._checks: list[fx.Node] = []  # of values in that segment
        self._symbols: dict[Any, fx.Node] = {}

    def take(self, node: fx.Node) -> None:
        self._waiting[node] = None
        if is_view(node):
            self._views.add(node)

    def leave(self, node: fx.Node) -> None:
        """What does not read the growing segment goes before it."""
        value = example(node)
        symbolic = value.node.expr if isinstance(value, torch.SymInt) else None
        free = set() if symbolic is None else symbolic.free_symbols
        if _name(node) in _SIZES and free and free <= self._symbols.keys():
            given = {x: self._symbols[x] for x in free}
            self._made[node] = self.graph.call_function(
                formula(value, [*given]), (*given.values(),)
            )
            return
        if node.op == "output" or any(map(self._waits, node.all_input_nodes)):
            if _name(node) == "aten._assert_async":
                self._checks.append(node)
                return
            self._finish()
        made = self._copied(node)
        if symbolic is not None and symbolic.is_Symbol:
            self._symbols.setdefault(symbolic, made)

    def _waits(self, node: fx.Node) -> bool:
        return self._base(node) in self._waiting

    def _base(self, node: fx.Node) -> fx.Node:
        while node in self._views:
            node = node.args[0]
        return node

    def _copied(self, node: fx.Node) -> fx.Node:
        if node not in self._made:
            self._made[node] = self.graph.node_copy(node, self._copied)
        return self._made[node]

    def _finish(self) -> None:
        def escapes(node: fx.Node) -> bool:
            return any(
                user not in self._made
                and _name(user) != _DROPPED
                and (user not in self._waiting or (user in self._views and escapes(user)))
                for user in node.users
            )

        outputs = [x for x in self._waiting if x not in self._views and escapes(x)]
        for x in [x for x in outputs if not isinstance(example(x), torch.Tensor)]:
            outputs.remove(x)
            self._made[x] = self.graph.call_function(getitem, ((None,), 0))  # not asked for
        if outputs:
            segment = self._segment(self._needed(outputs), outputs)
            call = self.graph.call_function(segment.run, (*map(self._copied, segment.arguments),))
            for n, y in enumerate(outputs):
                self._made[y] = self.graph.call_function(getitem, (call, n))
        self._waiting.clear()
        while self._checks:
            self._copied(self._checks.pop(0))

    def _needed(self, outputs: Sequence[fx.Node]) -> list[fx.Node]:
        """Views from earlier segments come again, since a slice would otherwise be copied."""
        found, stack = set(outputs), [*outputs]
        while stack:
            for x in stack.pop().all_input_nodes:
                if x not in found and (x in self._waiting or x in self._views):
                    found.add(x)
                    stack.append(x)
        return sorted(found)
