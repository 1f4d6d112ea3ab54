"""What loops and branches share when they trace a user's function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tensorweld import _ops as ops
from tensorweld._control.drafts import Bindings, inner
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._functional import trees
from tensorweld._functional.boundary import Flat, as_tensor
from tensorweld._graph import walk
from tensorweld._graph.body import Call
from tensorweld._graph.node import CLOCK, Node
from tensorweld._tensor.operands import node_of
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import misuse, parameters, refuse_leaked

_FREE = (ops.Broadcast, ops.Reshape, ops.Transpose, Call)  # better redone inside than stored


class Closure:
    """Tells what functions compute from now on from what they only close over."""

    def __init__(self) -> None:
        self._start = next(CLOCK)

    def cut(self, outputs: Sequence[Node], own: Sequence[Node], constants: Bindings) -> list[Node]:
        """`outputs` over their `own` parameters, and over those that are added to `constants`."""
        earlier = _Earlier(self._start, set(own))
        found = [x for x in walk.ordered(outputs, stop=earlier) if x in earlier]
        stand_ins = {x: inner(x.type) for x in found}
        constants |= {parameter: x for x, parameter in stand_ins.items()}
        return walk.replace(outputs, stand_ins)


class _Earlier:
    def __init__(self, start: int, own: set[Node]) -> None:
        self._start, self._own = start, own

    def __contains__(self, node: Any) -> bool:
        if not node.inputs:
            return isinstance(node.op, ops.Source) and node not in self._own
        return node.requested < self._start and not isinstance(node.op, _FREE)


def traced(tree: Any, root: str, context: str) -> Flat:
    """What a function has returned, while its trace is still entered."""
    flat = Flat.of(tree, root, context)
    refuse_leaked(parameters(flat.nodes))
    return flat


def fault(kind: type[Exception], message: str, function: Callable[..., Any]) -> Exception:
    """An error that quotes the caller's line, and says where `function` is."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    where = f"\n  in {code.co_name}, from {code.co_filename}:{code.co_firstlineno}" if code else ""
    return kind(f"{misuse(message)}{where}")


def matched(like: Flat, tree: Any, subject: str, function: Callable[..., Any]) -> Flat:
    """`tree`, with its leaves in the order of `like`."""
    try:
        pairs = zip(trees.matching(like.layout, tree, subject), like.titles, strict=True)
        tensors = [as_tensor(leaf, f"{subject}: {title}") for leaf, title in pairs]
    except (DTypeError, InputError) as error:
        raise fault(type(error), str(error), function) from None
    refuse_leaked(parameters([x._node for x in tensors]))
    return like._replace(nodes=[x._node for x in tensors], weak=[x._weak for x in tensors])


def joined_dtype(nodes: Sequence[Node], weak: Sequence[bool]) -> dtypes.DType:
    """The dtype that Python's numbers among `nodes` would take from the others."""
    strong = [x.dtype for x, flag in zip(nodes, weak, strict=True) if not flag]
    return strong[0] if strong else max((x.dtype for x in nodes), key=dtypes.is_float)


def adapted(x: Node, is_weak: bool, dtype: dtypes.DType) -> Node:
    """A Python number takes `dtype` if nothing is lost but precision. Any other node stays."""
    if not is_weak or dtype == dtypes.bool_ or dtypes.is_float(x.dtype) > dtypes.is_float(dtype):
        return x
    is_known = isinstance(x.op, ops.Data | ops.Constant)
    return node_of(x.op.array.item(), dtype) if is_known else ops.cast(x, dtype)  # type: ignore[attr-defined]


def mismatch(first: Node, second: Node) -> type[Exception] | None:
    if first.shape != second.shape:
        return ShapeError
    return None if first.dtype == second.dtype else DTypeError


def single(x: Any, subject: str) -> Tensor:
    tensor = as_tensor(x, subject)
    if tensor.ndim:
        raise ShapeError(f"{subject} must be one number, not {tensor._node.type}; use any or all")
    return tensor
