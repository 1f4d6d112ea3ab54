"""`scan`, `while_loop` and `fori_loop`: loops whose body is traced once and compiled."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorweld import _ops as ops
from tensorweld._control.drafts import Carry, LoopDraft, inner
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._core.index import Dim, Index, maximum
from tensorweld._flags import check_flags
from tensorweld._functional import trees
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
from tensorweld._functional.signature import name_of
from tensorweld._graph import walk
from tensorweld._graph.node import Node, Type
from tensorweld._runtime import devices
from tensorweld._tensor.evaluation import value_of
from tensorweld._tensor.operands import as_dim, promoted
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import Trace

Function = Callable[..., Any]
_T = TypeVar("_T")


def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: Dim | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Call `f(carry, x) -> (carry, y)` for each row `x` of `xs`; give the last carry and all `y`.

    All of them may be trees. The carry starts as `init`, and must keep its shapes and dtypes.

    Args:
        length: the number of steps, which is needed if there is no `xs`.
        reverse: go from the last row to the first. Each `y` still stands at the place of its `x`.
        unroll: accepted as in JAX. It has no effect.
    """
    check_flags("scan", reverse=reverse)
    _check_unroll("scan", unroll)
    trace = Trace("scan", name_of(f, "scan"))
    stacks = Flat.of(xs, "xs", str(trace))
    loop = LoopDraft({}, _length(stacks, length, trace), bool(reverse))
    rows = [
        trace.parameter(title, Type(x.dtype, x.shape[1:]), x.device)
        for x, title in zip(stacks.nodes, stacks.titles, strict=True)
    ]
    loop.sequences = dict(zip(rows, stacks.nodes, strict=True))

    def step(carry: Any) -> tuple[Any, Any]:
        result = f(carry, stacks.tree(rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = trees.describe(trees.flatten(result)[1])
            message = f"{trace}: the function must return a pair (carry, y), not {found}"
            raise fault(InputError, message, f)
        return result[0], result[1]

    carries, ys = _trace(trace, loop, init, step, f)
    results = _closed(loop)
    count = len(carries.nodes)
    return carries.tree(results[:count]), ys.tree(results[count:])


def while_loop(cond_fun: Function, body_fun: Function, init_val: _T) -> _T:
    """Replace `init_val`, a tree, with `body_fun` of it for as long as `cond_fun` of it is true.

    It has derivatives in forward mode only. Under `vmap`, each example stops when its own is false.
    """
    trace = Trace("while_loop", name_of(body_fun, "while_loop"))
    return _while(trace, cond_fun, body_fun, init_val, body_fun)  # type: ignore[no-any-return]


def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: _T, *, unroll: int | bool | None = None
) -> _T:
    """Replace `init_val` with `body_fun(i, it)` for each `i` from `lower` up to before `upper`.

    If the bounds are known when it is traced, or are run-time sizes, it is a `scan`. Otherwise it
    is a `while_loop`, and has no reverse mode. `unroll` is accepted as in JAX, and has no effect.
    """
    _check_unroll("fori_loop", 1 if unroll is None else unroll)
    trace = Trace("fori_loop", name_of(body_fun, "fori_loop"))
    ends = [single(x, f"{trace}: each bound") for x in (lower, upper)]
    start, stop = promoted(*ends)
    if not dtypes.is_integer(start.dtype):
        raise DTypeError(f"{trace}: the bounds must be integers, not {start.dtype}")
    first, fixed = Tensor(start, all(x._weak for x in ends)), list(map(_fixed, ends))
    state = _Counted(first, init_val)

    def step(state: _Counted) -> _Counted:
        return _Counted(state.i + 1, body_fun(Tensor(state.i._node, state.i._weak), state.carry))

    if fixed[0] is None or fixed[1] is None:
        last = Tensor(stop, first._weak)
        return _while(trace, lambda x: x.i < last, step, state, body_fun).carry  # type: ignore[no-any-return]
    loop = LoopDraft({}, maximum(fixed[1] - fixed[0], 0))
    carries, _ = _trace(trace, loop, state, lambda x: (step(x), None), body_fun)
    return carries.tree(_closed(loop)).carry  # type: ignore[no-any-return]


class _Counted(NamedTuple):
    i: Any
    carry: Any


def _fixed(bound: Tensor) -> Dim | None:
    op = bound._node.op
    if isinstance(op, ops.Size):
        return op.size
    for node in walk.ordered([bound._node]):
        if isinstance(node.op, ops.Parameter | ops.Size) or isinstance(node.type.size, Index):
            return None
    return int(value_of(bound._node))


def _check_unroll(name: str, unroll: object) -> None:
    if not isinstance(unroll, numbers.Integral) or int(unroll) < 0:
        raise InputError(f"{name}: unroll must be a bool or a whole number, not {unroll!r}")


def _length(stacks: Flat, length: Dim | None, trace: Trace) -> Dim:
    sizes: dict[Dim, str] = {} if length is None else {as_dim(length): "length"}
    for x, title in zip(stacks.nodes, stacks.titles, strict=True):
        if not x.rank:
            raise ShapeError(f"{trace}: {title} is {x.type}, and has no axis to go along")
        sizes.setdefault(x.shape[0], f"the first axis of {title}")
    if not sizes:
        raise InputError(f"{trace}: without xs, give the length")
    if len(sizes) > 1:
        found = ", but ".join(f"{source} is {size}" for size, source in sizes.items())
        raise ShapeError(f"{trace}: there must be one number of steps; {found}")
    (size,) = sizes
    if not isinstance(size, Index) and size < 0:
        raise ShapeError(f"{trace}: the length cannot be negative, but is {size}")
    return maximum(size, 0) if length is not None and not stacks.nodes else size


def _while(
    trace: Trace, cond_fun: Function, body_fun: Function, init: Any, blamed: Function
) -> Any:
    name_of(cond_fun, trace.transform)
    loop = LoopDraft({}, None)
    carries, _ = _trace(trace, loop, init, lambda x: (body_fun(x), None), blamed)
    own, closure = [x.parameter for x in loop.carries], Closure()
    with trace:
        going = traced(cond_fun(carries.tree(own)), "the condition", str(trace))
    if going.layout is not None or going.nodes[0].type != Type(dtypes.bool_, ()):
        found = trees.describe(going.layout) if going.layout else going.nodes[0].type
        kind = DTypeError if going.layout is None and not going.nodes[0].rank else ShapeError
        raise fault(kind, f"{trace}: the condition must be one bool, not {found}", cond_fun)
    # It is asked before the loop, and then at the end of each step.
    (first,) = walk.replace(going.nodes, {x.parameter: x.first for x in loop.carries})
    test = closure.cut(going.nodes, own, loop.constants)
    (again,) = walk.replace(test, {x.parameter: x.update for x in loop.carries})
    loop.carries.insert(0, Carry(inner(first.type), first, again))
    return carries.tree(_closed(loop)[1:])


def _trace(
    trace: Trace,
    loop: LoopDraft,
    init: Any,
    step: Callable[[Any], tuple[Any, Any]],
    blamed: Function,
) -> tuple[Flat, Flat]:
    """Fill in the carries and the rows of `loop`, and give their trees.

    A carry that starts as a Python number takes the dtype that a step gives it, and the step is
    then traced again.
    """
    is_counted = isinstance(init, _Counted)
    firsts = Flat.of(init, "carry", str(trace))
    if is_counted:
        firsts = firsts._replace(titles=["i", *Flat.of(init.carry, "carry", str(trace)).titles])
    firsts = _narrowed(firsts, [*loop.sequences])
    while True:
        named = zip(firsts.nodes, firsts.titles, strict=True)
        own, closure = [trace.parameter(title, x.type, x.device) for x, title in named], Closure()
        with trace:
            carry, y = step(firsts.tree(own))
            found, ys = (
                matched(firsts, carry, f"{trace}: what a step gives", blamed),
                traced(y, "y", str(trace)),
            )
        pairs = list(zip(firsts.nodes, found.nodes, strict=True))
        flags = list(zip(firsts.weak, found.weak, strict=True))
        wanted = list(map(joined_dtype, pairs, flags))
        nodes, weak = list(map(adapted, firsts.nodes, firsts.weak, wanted)), list(map(all, flags))
        updates = list(map(adapted, found.nodes, found.weak, wanted))
        for first, update, title in zip(nodes, updates, firsts.titles, strict=True):
            if kind := mismatch(first, update):
                message = (
                    f"{trace}: {title} goes in as {first.type}, but comes out as {update.type}"
                )
                message += "; a carry must keep its shape and dtype"
                if kind is DTypeError and update.dtype == dtypes.float64:
                    message += ". tw.sin and its like make float64 of a Python number; use astype"
                raise fault(kind, message, blamed)
        if weak == firsts.weak and all(x.type == y.type for x, y in zip(nodes, own, strict=True)):
            break
        firsts = firsts._replace(nodes=nodes, weak=weak)
    loop.carries = list(map(Carry, own, nodes, updates))
    outputs = [*updates, *ys.nodes]
    loop.outputs = closure.cut(outputs, [*own, *loop.sequences], loop.constants)
    return firsts, ys


def _narrowed(firsts: Flat, others: Sequence[Node]) -> Flat:
    """Python's numbers, in the dtypes that they have on the device of the other tensors."""
    device = next((x.device for x in (*firsts.nodes, *others) if x.device), None)
    usual = (devices.default_dtype(x.dtype, device) for x in firsts.nodes)
    nodes = list(map(adapted, firsts.nodes, firsts.weak, usual))
    triples = zip(firsts.weak, firsts.nodes, nodes, strict=True)
    return firsts._replace(
        nodes=nodes, weak=[x and old.type == new.type for x, old, new in triples]
    )


def _closed(loop: LoopDraft) -> list[Node]:
    """A carry that no step changes is a constant, which a gradient need not keep for each."""
    carries = dict(enumerate(loop.carries))
    idle = {
        n: x
        for n, x in carries.items()
        if x.update is x.parameter and (n or loop.length is not None)
    }
    loop.constants |= {x.parameter: x.first for x in idle.values()}
    loop.carries = [x for n, x in carries.items() if n not in idle]
    results = iter(loop.close())
    return [*(idle[n].first if n in idle else next(results) for n in carries), *results]
