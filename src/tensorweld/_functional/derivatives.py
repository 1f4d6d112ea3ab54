"""Derivatives of functions: forward mode, reverse mode and whole Jacobians."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorweld._core.dtypes import int64, is_float
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._functional.boundary import Flat
from tensorweld._functional.signature import Argnums, Signature, name_of, positions
from tensorweld._graph.node import Node, Tangents
from tensorweld._graph.walk import replace
from tensorweld._ops import Iota, broadcast, cast, equal, full_like, move_axis, reshape
from tensorweld._rewrite.optimise import before_gradient
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import ACTIVE, Trace, refuse_leaked
from tensorweld._tensor.tracing import parameters as free_parameters
from tensorweld._transforms import differentiate
from tensorweld._transforms.batch import batch

Function = Callable[..., Any]


class _Traced:
    """`fun` run once on stand-ins for the arguments at `argnums`, ready to be differentiated."""

    def __init__(
        self,
        transform: str,
        fun: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        argnums: Argnums | None = None,
        has_aux: bool = False,
    ) -> None:
        check_flags(transform, has_aux=has_aux)
        self.trace = trace = Trace(transform, name_of(fun, transform))
        everything = range(len(args))
        chosen = positions(everything if argnums is None else argnums, len(args), "argnums")
        title = Signature(fun).title
        advice = "; leave it out of the arguments that are differentiated"
        parts = [Flat.of(args[i], title(i), str(trace), advice) for i in chosen]
        single = isinstance(argnums, int)
        self.inputs = parts[0] if single else Flat.joined(parts)
        self.parameters = self.inputs.parameters(trace)
        self.values = dict(zip(self.parameters, self.inputs.nodes, strict=True))
        stand_ins = self.inputs.tree(self.parameters)
        swapped = dict(zip(chosen, [stand_ins] if single else stand_ins, strict=True))
        self._aux: Any
        with trace:
            result = fun(*(swapped.get(i, args[i]) for i in everything), **(kwargs or {}))
            result, self._aux = self._split(result) if has_aux else (result, None)
            outputs = Flat.of(result, "result", str(trace), "; return it with has_aux=True")
            refuse_leaked(free_parameters(outputs.nodes))
        nodes, fired = before_gradient(outputs.nodes)
        self.outputs = outputs._replace(nodes=nodes)
        for outer in ACTIVE.get():
            outer.rules += fired
        self.seeds = {
            x: trace.parameter("a tangent", x.type, x.device)
            for x in self.parameters
            if is_float(x.dtype)
        }

    def _split(self, result: Any) -> tuple[Any, Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(
                f"{self.trace}: with has_aux=True the function must return a pair "
                f"(result, auxiliary data), not {trees.describe(trees.flatten(result)[1])}"
            )
        return result[0], result[1]

    def require_floats(self, flat: Flat, advice: str) -> None:
        for node, title in zip(flat.nodes, flat.titles, strict=True):
            if not is_float(node.dtype):
                raise DTypeError(
                    f"{self.trace}: {title} is {node.type}, and only floats have derivatives; "
                    + advice
                )

    def settled(self, nodes: Sequence[Node]) -> list[Node]:
        """`nodes` in terms of the real arguments."""
        return replace(nodes, self.values)

    def result(self) -> Any:
        return self.outputs.tree(self.settled(self.outputs.nodes))

    def aux(self) -> Any:
        leaves, layout = trees.flatten(self._aux)
        nodes = iter(self.settled([x._node for x in leaves if isinstance(x, Tensor)]))
        leaves = [Tensor(next(nodes), x._weak) if isinstance(x, Tensor) else x for x in leaves]
        return trees.unflatten(layout, leaves)

    def forwards(self, tangents: Tangents) -> list[Node]:
        """The outputs' tangents, still in terms of the stand-ins."""
        pairs = zip(self.parameters, tangents, strict=True)
        seeds = {x: tangent for x, tangent in pairs if tangent and x in self.seeds}
        with self.trace:
            found = differentiate.jvp(self.outputs.nodes, seeds)
        return [t or full_like(y, 0) for t, y in zip(found, self.outputs.nodes, strict=True)]

    def backwards(self) -> Callable[[Tangents], list[Node]]:
        """From the outputs' cotangents to the inputs', still in terms of the stand-ins."""
        with self.trace:
            linear = differentiate.linearise(self.outputs.nodes, self.seeds)

        def pull(cotangents: Tangents) -> list[Node]:
            with self.trace:
                shares = iter(differentiate.transpose(linear, cotangents, [*self.seeds.values()]))
            return [next(shares) if x in self.seeds else full_like(x, 0) for x in self.parameters]

        return pull


_CONVERT = "convert it to a float, or leave it out of argnums"


def value_and_grad(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, allow_int: bool = False
) -> Function:
    """Like `grad`, but the new function returns `(value, gradient)`.

    With `has_aux` it returns `((value, aux), gradient)`.
    """
    check_flags("grad", has_aux=has_aux, allow_int=allow_int)
    name_of(fun, "grad")

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        traced = _Traced("grad", fun, args, kwargs, argnums, has_aux)
        if not allow_int:
            traced.require_floats(traced.inputs, f"{_CONVERT}, or pass allow_int=True for zeros")
        outputs = traced.outputs
        if outputs.layout is not None:
            raise ShapeError(
                f"{traced.trace}: the function must return one scalar, not "
                f"{trees.describe(outputs.layout)}; for (loss, extras), pass has_aux=True"
            )
        if outputs.nodes[0].rank:
            raise ShapeError(
                f"{traced.trace}: the function must return a scalar, not {outputs.nodes[0].type}; "
                "reduce it with tw.sum or tw.mean, or use vjp or jacrev"
            )
        traced.require_floats(outputs, "return a float")
        shares = traced.backwards()([full_like(outputs.nodes[0], 1)])
        *shares, output = traced.settled([*shares, *outputs.nodes])
        value = outputs.tree([output])
        return (value, traced.aux()) if has_aux else value, traced.inputs.tree(shares)

    return differentiated


def grad(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, *, allow_int: bool = False
) -> Function:
    """A function that gives the gradient of the scalar `fun` for the arguments at `argnums`.

    A gradient has its argument's tree structure; a sequence of `argnums` gives a tuple. With
    `has_aux`, `fun` returns `(value, aux)` and the new function `(gradient, aux)`. With
    `allow_int`, integer leaves are accepted and get zeros.
    """
    both = value_and_grad(fun, argnums, has_aux, allow_int=allow_int)

    @functools.wraps(fun, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), pullback)`, followed by the auxiliary data if `has_aux`.

    `pullback(cotangent)` takes a tree like the result and gives a cotangent for each primal.
    """
    traced = _Traced("vjp", fun, primals, has_aux=has_aux)
    pull = traced.backwards()

    def pullback(cotangent: Any) -> Any:
        given = traced.outputs.partners(cotangent, f"{traced.trace}: the cotangent")
        return traced.inputs.tree(traced.settled(pull(given)))

    return (traced.result(), pullback, *([traced.aux()] if has_aux else []))


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`(fun(*primals), its derivative along tangents)`, followed by `aux` if `has_aux`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InputError("jvp: primals and tangents must be tuples, as in jvp(f, (x,), (dx,))")
    traced = _Traced("jvp", fun, primals, has_aux=has_aux)
    given = traced.inputs.partners(tuple(tangents), f"{traced.trace}: the tangent")
    tangent = traced.outputs.tree(traced.settled(traced.forwards(given)))
    return (traced.result(), tangent, *([traced.aux()] if has_aux else []))


def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), linear)`, followed by `aux` if `has_aux`.

    `linear(*tangents)` gives what `jvp` would, without running `fun` again.
    """
    traced = _Traced("linearize", fun, primals, has_aux=has_aux)
    seeds = [traced.seeds.get(x) for x in traced.parameters]
    graph = traced.settled(traced.forwards(seeds))

    def linear(*tangents: Any) -> Any:
        given = traced.inputs.partners(tangents, f"{traced.trace}: the tangent")
        pairs = zip(seeds, given, strict=True)
        return traced.outputs.tree(replace(graph, {x: t or full_like(x, 0) for x, t in pairs if x}))

    return (traced.result(), linear, *([traced.aux()] if has_aux else []))


def _along_basis(
    traced: _Traced, ends: Sequence[Node], which: int, linear: Callable[[Tangents], list[Node]]
) -> list[Node]:
    """`linear` of each unit vector of `ends[which]`, stacked on a new first axis."""
    x = ends[which]
    unit, size = traced.trace.parameter("a unit vector", x.type, x.device), x.type.size
    count = Iota(size, int64)()
    diagonal = equal(broadcast(count, (size, size), [0]), broadcast(count, (size, size), [1]))
    basis = reshape(cast(diagonal, x.dtype), (size, *x.shape))
    results = linear([unit if position == which else None for position in range(len(ends))])
    return batch(results, {unit: basis}, size)


def _jacobian(fun: Function, argnums: Argnums, has_aux: bool, transform: str) -> Function:
    check_flags(transform, has_aux=has_aux)
    name_of(fun, transform)

    @functools.wraps(fun, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        traced = _Traced(transform, fun, args, kwargs, argnums, has_aux)
        traced.require_floats(traced.inputs, _CONVERT)
        traced.require_floats(traced.outputs, "return it with has_aux=True")
        xs, ys = traced.parameters, traced.outputs.nodes
        if transform == "jacrev":
            pull = traced.backwards()
            rows = [_along_basis(traced, ys, j, pull) for j in range(len(ys))]
        else:
            columns = [_along_basis(traced, xs, i, traced.forwards) for i in range(len(xs))]
            rows = [[move_axis(c[j], 0, y.rank) for c in columns] for j, y in enumerate(ys)]
        blocks = [
            reshape(block, y.shape + x.shape)
            for y, row in zip(ys, rows, strict=True)
            for x, block in zip(xs, row, strict=True)
        ]
        tensors = map(Tensor, traced.settled(blocks))
        inner = [trees.unflatten(traced.inputs.layout, tensors) for _ in ys]
        result = trees.unflatten(traced.outputs.layout, inner)
        return (result, traced.aux()) if has_aux else result

    return jacobian


def jacfwd(fun: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The Jacobian of `fun`, by forward mode: the cheaper way when inputs are few.

    It is a tree like the result of trees like the argument. Each block has the result's axes and
    then the argument's.
    """
    return _jacobian(fun, argnums, has_aux, "jacfwd")


def jacrev(fun: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The same Jacobian as `jacfwd`, by reverse mode: the cheaper way when outputs are few."""
    return _jacobian(fun, argnums, has_aux, "jacrev")


def hessian(fun: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The second derivatives of `fun`, as `jacfwd(jacrev(fun))`."""
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux)
