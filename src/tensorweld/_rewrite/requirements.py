"""What run-time sizes must satisfy. Code that does not run asks nothing of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tensorweld import _ops as ops
from tensorweld._control.calls import Branch, Loop
from tensorweld._control.drafts import BranchDraft
from tensorweld._core.dtypes import bool_, int32
from tensorweld._core.index import minimum, never_negative
from tensorweld._graph.body import Body, bodies_of, rebuild_inside
from tensorweld._graph.node import Node, Requirement, Sizes
from tensorweld._graph.walk import ordered
from tensorweld._rewrite.checks import with_checks


def refusal(message: str, error: type[Exception], sizes: Sizes) -> Exception:
    found = ", ".join(f"{symbol} is {size}" for symbol, size in sizes.items())
    return error(f"{message} when {found}")


def requirements_of(nodes: Iterable[Node]) -> list[Requirement]:
    """Those that may fail, in order. A branch sees to its own, once it is `guarded`."""
    found = (x for node in nodes for x in _own(node))
    return list(dict.fromkeys(x for x in found if not never_negative(x.margin)))


def _own(node: Node) -> Iterator[Requirement]:
    op = node.op
    yield from op.requirements(*(x.type for x in node.inputs))
    if isinstance(op, Branch | Loop):
        for result in op.results:
            yield from (Requirement(x, f"{result} has a negative size") for x in result.shape)
    if not isinstance(op, Branch):
        steps = op.length if isinstance(op, Loop) and op.length is not None else 1
        for inner in requirements_of(x for body in bodies_of(node) for x in body.nodes):
            yield inner._replace(margin=inner.margin * steps)


@dataclass(frozen=True)
class _Required(ops.CheckIndex):
    kind: type[Exception]

    def error(self, index: int, sizes: Sizes) -> Exception:  # type: ignore[override]
        return refusal(self.subject, self.kind, sizes)


def guarded(roots: Sequence[Node]) -> list[Node]:
    """Each branch begins by raising if its own requirements are not met."""

    def change(node: Node) -> Node:
        if not isinstance(op := node.op, Branch):
            return node
        return dataclasses.replace(op, bodies=tuple(map(_guarded, op.bodies)))(*node.inputs)

    return rebuild_inside(roots, change) if any(map(bodies_of, ordered(roots))) else list(roots)


def _guarded(body: Body) -> Body:
    if not (needed := requirements_of(body.nodes)):
        return body
    faults = [ops.cast(ops.Size(minimum(x.margin, 0))(), bool_) for x in needed]
    checks = [
        _Required(0, 1, x.message, x.error)(ops.cast(fault, int32))
        for x, fault in zip(needed, faults, strict=True)
    ]
    raising = with_checks([ops.full_like(x, 0) for x in body.outputs], checks)
    selector = ops.cast(reduce(ops.Or(), faults), int32)
    draft = BranchDraft({}, [list(body.outputs), raising], selector)
    return Body(body.types, tuple(draft.close()))
