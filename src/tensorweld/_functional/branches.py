"""`cond` and `switch`, which run one of several functions, and `checkpoint`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorweld import _ops as ops
from tensorweld._control.drafts import BranchDraft
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, InputError
from tensorweld._flags import check_flags
from tensorweld._functional.bodies import (
    Closure,
    adapted,
    fault,
    joined_dtype,
    matched,
    mismatch,
    single,
    traced,
)
from tensorweld._functional.boundary import Flat
from tensorweld._functional.signature import Key, Signature, name_of, positions
from tensorweld._graph.node import Node
from tensorweld._tensor.tracing import Trace

Function = Callable[..., Any]
_ABSENT: Any = ...


def cond(
    pred: Any, true_fun: Function, false_fun: Function, *operands: Any, operand: Any = _ABSENT
) -> Any:
    """`true_fun(*operands)` if `pred` is not zero, and otherwise `false_fun(*operands)`.

    Both are traced, and must give trees of the same shapes and dtypes. Only one runs or raises.
    `operand=x` is another way to give a single operand.
    """
    flag = ops.cast(single(pred, "cond: pred")._node, dtypes.bool_)
    functions = {"false_fun": false_fun, "true_fun": true_fun}
    return _choose("cond", ops.cast(flag, dtypes.int32), functions, operands, operand)


def switch(index: Any, branches: Sequence[Function], *operands: Any, operand: Any = _ABSENT) -> Any:
    """`branches[index](*operands)`, as in `cond`. An index past an end means that end."""
    if callable(branches):
        raise InputError("switch: branches must be a list of functions, not one function")
    functions = {f"branch {n}": function for n, function in enumerate(branches)}
    x = single(index, "switch: index")._node
    if not dtypes.is_integer(x.dtype):
        raise DTypeError(f"switch: index must be an integer, not {x.dtype}; for a bool, use cond")
    if not functions:
        raise InputError("switch needs at least one branch")
    last = min(len(functions) - 1, int(dtypes.extremes(x.dtype)[1]))
    x = ops.Minimum()(ops.Maximum()(x, ops.full_like(x, 0)), ops.full_like(x, last))
    return _choose("switch", ops.cast(x, dtypes.int32), functions, operands, operand)


def _choose(
    name: str, selector: Node, functions: dict[str, Function], operands: Sequence[Any], operand: Any
) -> Any:
    if operand is not _ABSENT:
        if operands:
            raise InputError(f"{name}: give the operands by position or as operand=, not both ways")
        operands = (operand,)
    given, draft = Flat.of(tuple(operands), "operands", name), BranchDraft({}, [], selector)
    found: list[Flat] = []
    own: list[Node] = []
    closure = Closure()
    for role, function in functions.items():
        with Trace(name, name_of(function, name)) as trace:
            pairs = zip(given.nodes, given.titles, strict=True)
            inside = [trace.parameter(title, x.type, x.device) for x, title in pairs]
            draft.constants |= dict(zip(inside, given.nodes, strict=True))
            own += inside
            result = function(*given.tree(inside))
            if found:
                found.append(matched(found[0], result, f"{name}: what {role} gives", function))
            else:
                found.append(traced(result, "result", str(trace)))
    flags = list(zip(*(x.weak for x in found), strict=True))
    wanted = list(map(joined_dtype, zip(*(x.nodes for x in found), strict=True), flags))
    branches = [list(map(adapted, x.nodes, x.weak, wanted)) for x in found]
    for (role, function), outputs in zip(functions.items(), branches, strict=True):
        for first, other, title in zip(branches[0], outputs, found[0].titles, strict=True):
            if kind := mismatch(first, other):
                message = f"{title} is {first.type} from {next(iter(functions))}, but {other.type}"
                raise fault(kind, f"{name}: {message} from {role}; they must agree", function)
    draft.branches = [closure.cut(outputs, own, draft.constants) for outputs in branches]
    return found[0]._replace(weak=list(map(all, flags))).tree(draft.close())


def checkpoint(
    fun: Function,
    *,
    prevent_cse: bool = True,
    policy: None = None,
    static_argnums: int | Sequence[int] = (),
) -> Function:
    """`fun`, but that reverse mode keeps only its arguments, and computes the rest again.

    Args:
        prevent_cse: accepted as in JAX. It has no effect.
        policy: must be None. To keep more, checkpoint smaller functions.
        static_argnums: arguments that `fun` sees as they are, and that need not be tensors.
    """
    check_flags("checkpoint", prevent_cse=prevent_cse)
    name, title = name_of(fun, "checkpoint"), Signature(fun).title
    if policy is not None:
        raise InputError("checkpoint has no policies; to keep more, checkpoint smaller functions")

    @functools.wraps(fun, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        trace, advice = Trace("checkpoint", name), "; list it in static_argnums"
        static = positions(static_argnums, len(args), "static_argnums")
        named: dict[Key, Any] = {n: x for n, x in enumerate(args) if n not in static}
        named.update(kwargs.items())
        given = Flat.joined(
            [Flat.of(x, title(key), str(trace), advice) for key, x in named.items()]
        )
        own, closure = given.parameters(trace), Closure()
        swapped = dict(zip(named, given.tree(own), strict=True))
        with trace:
            positional = [swapped.get(n, x) for n, x in enumerate(args)]
            result = fun(*positional, **{key: swapped[key] for key in kwargs})
            outputs = traced(result, "result", str(trace))
        draft = BranchDraft(dict(zip(own, given.nodes, strict=True)), [])
        draft.branches = [closure.cut(outputs.nodes, own, draft.constants)]
        return outputs.tree(draft.close())

    return checkpointed
