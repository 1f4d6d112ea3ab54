"""Index checks outlive the values that needed them: a bad index must raise, however we rewrite."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld._graph.body import Call, with_inner
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._ops import CheckIndex, Concat, Slice, ToDevice, cast, reshape


def checks_in(roots: Sequence[Node]) -> list[Node]:
    """The checks, and the results of the calls that hold any."""
    found, checking = [], set()
    for node in ordered(roots):
        if isinstance(node.op, Call) and any(
            isinstance(x.op, CheckIndex) for x in with_inner([node])
        ):
            checking.add(node)
        elif isinstance(node.op, CheckIndex) or (checking and not checking.isdisjoint(node.inputs)):
            found.append(node)
    return found


def with_checks(roots: Sequence[Node], checks: Sequence[Node]) -> list[Node]:
    """The same values, made to depend on each of the `checks` that they no longer read."""
    kept = set(checks_in(roots)) if checks else set()
    lost = [check for check in checks_in(checks) if check not in kept]
    if not lost:
        return list(roots)
    # None of a check's elements is appended, so this costs nothing but the check itself.
    first = roots[0]
    nothing = [Slice(0, 0, 0)(cast(_flat(check), first.dtype)) for check in lost]
    if device := first.device or next((check.device for check in lost if check.device), None):
        nothing = [x if x.device in (None, device) else ToDevice(device)(x) for x in nothing]
    return [reshape(Concat(0)(_flat(first), *nothing), first.shape), *roots[1:]]


def _flat(x: Node) -> Node:
    return reshape(x, [x.type.size])
