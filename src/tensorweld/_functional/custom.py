"""Functions that bring their own derivative."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tensorweld._core.dtypes import is_float
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._functional import trees
from tensorweld._functional.boundary import Flat, partner
from tensorweld._functional.signature import Signature, name_of, positions
from tensorweld._graph.node import Node, Tangents, Type
from tensorweld._graph.walk import ordered, replace
from tensorweld._ops import Parameter, StopGradient, add, full, full_like
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import Trace
from tensorweld._transforms.custom import Custom, Pullback

Function = Callable[..., Any]


class _Call:
    """One call of a custom function, which translates between nodes and the user's trees.

    The operands of its `Custom` nodes are the differentiable leaves, then the tensors among the
    other arguments, then the traced parameters that the function closed over. Transforms change
    those operands later, so a rule must be given whatever stands there when it runs.
    """

    def __init__(self, owner: _CustomFunction, args: Sequence[Any]) -> None:
        self.title = f"{owner.transform}({owner.name})"
        self.fixed = positions(owner.nondiff_argnums, len(args), "nondiff_argnums")
        self.fixed.sort()
        self.free = [i for i in range(len(args)) if i not in self.fixed]
        advice, title = "; list it in nondiff_argnums", owner.signature.title
        parts = [Flat.of(args[i], title(i), self.title, advice) for i in self.free]
        self.inputs = Flat.joined(parts)._replace(nodes=[])
        self.count = len(self.inputs.titles)
        others, self.others_layout = trees.flatten([args[i] for i in self.fixed])
        self.others = [_Slot(x._weak) if isinstance(x, Tensor) else x for x in others]
        self.captured: list[Node] = []
        self.given = [x for part in parts for x in part.nodes]
        self.given += [x._node for x in others if isinstance(x, Tensor)]

    def run(self, fun: Function) -> tuple[Flat, list[Node]]:
        """The results, cut off from the arguments' tangents, and the operands."""
        given, self.given = self.given, []  # a rule must not keep its own graph alive
        stopped = [StopGradient()(x) for x in given]
        outputs = Flat.of(fun(*self.arguments(stopped)), "result", self.title)
        self.outputs, self.types = outputs._replace(nodes=[]), [y.type for y in outputs.nodes]
        inside = ordered(outputs.nodes, stop=set(stopped))
        self.captured = [x for x in inside if isinstance(x.op, Parameter)]
        return outputs, given + self.captured

    def fixed_arguments(self, operands: Sequence[Node]) -> list[Any]:
        rest = iter(operands[self.count :])
        leaves = [Tensor(next(rest), x.weak) if isinstance(x, _Slot) else x for x in self.others]
        return list(trees.unflatten(self.others_layout, leaves))

    def arguments(self, operands: Sequence[Node]) -> list[Any]:
        values = [*self.inputs.tree(operands[: self.count]), *self.fixed_arguments(operands)]
        placed = dict(zip(self.free + self.fixed, values, strict=True))
        return [placed[i] for i in sorted(placed)]

    def like_results(self, tree: Any, subject: str) -> list[Node | None]:
        """The leaves of what a rule gave for the results. None, and any integer's, is zero."""
        subject = f"{self.title}: {subject}"
        leaves = trees.matching(self.outputs.layout, tree, subject)
        return [
            partner(leaf, _zeros(y), f"{subject} for {title}")
            if leaf is not None and is_float(y.dtype)
            else None
            for leaf, y, title in zip(leaves, self.types, self.outputs.titles, strict=True)
        ]

    def updated(self, nodes: Tangents, operands: Sequence[Node]) -> list[Node | None]:
        """`nodes`, with what a rule closed over replaced by what now stands for it."""
        now = operands[len(operands) - len(self.captured) :]
        changes = {old: new for old, new in zip(self.captured, now, strict=True) if old is not new}
        if not changes:
            return list(nodes)
        changed = iter(replace([x for x in nodes if x], {x: x for x in operands} | changes))
        return [x and next(changed) for x in nodes]

    def pair(self, result: Any, rule: str, expected: str) -> tuple[Any, Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(f"{self.title}: the {rule} rule must return a pair {expected}")
        return result[0], result[1]


class _Slot:
    """Where a tensor stood in a tree whose other leaves are kept as they are."""

    def __init__(self, weak: bool) -> None:
        self.weak = weak


def _zeros(type: Type) -> Node:
    return full(type.shape, 0, type.dtype)


class _CustomFunction:
    transform: ClassVar[str]

    def __init__(
        self,
        fun: Function,
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun, self.name, self.signature = fun, name_of(fun, self.transform), Signature(fun)
        named = self.signature.select(nondiff_argnames, "nondiff_argnames")
        self.nondiff_argnums = [*{*nondiff_argnums, *(i for i in named if isinstance(i, int))}]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < len(self.signature.positional):
            bound = inspect.signature(self.fun).bind(*args, **kwargs)
            bound.apply_defaults()
            if kwargs.keys() & bound.kwargs.keys():
                raise InputError(
                    f"{self.transform}({self.name}): the rules take arguments by position, so "
                    f"{', '.join(bound.kwargs)} cannot be keyword-only"
                )
            args = bound.args
        call = _Call(self, args)
        outputs, operands = call.run(self.fun)

        def rule(primals: Sequence[Node], tangents: Tangents) -> list[Node | None]:
            if not any(tangents[: call.count]):
                return [None] * len(call.types)
            with Trace(self.transform, self.name):
                return self._tangents(call, primals, tangents[: call.count])

        marked = [
            Custom(self.name, position, rule)(y, *operands) if is_float(y.dtype) else y
            for position, y in enumerate(outputs.nodes)
        ]
        return outputs.tree(marked)

    def _tangents(
        self, call: _Call, operands: Sequence[Node], tangents: Tangents
    ) -> list[Node | None]:
        raise NotImplementedError


class custom_jvp(_CustomFunction):
    """Decorate a function whose derivative `defjvp` will give, for both modes.

    The arguments at `nondiff_argnums` may be anything, and have no derivative.
    """

    transform = "custom_jvp"
    _rule: Function | None = None

    def defjvp(self, jvp: Function) -> Function:
        """Set `jvp(*nondiff, primals, tangents) -> (result, tangent)`, linear in `tangents`."""
        self._rule = jvp
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Set one `jvp(tangent, result, *primals)` for each argument. None contributes zero."""
        if self.nondiff_argnums:
            raise InputError(f"custom_jvp({self.name}): with nondiff_argnums, use defjvp")

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            result = self(*primals)
            flat = Flat.of(result, "result", self.name)
            sums = [full_like(y, 0) for y in flat.nodes]
            for rule, tangent in zip(jvps, tangents, strict=True):
                if rule is not None:
                    terms = flat.partners(rule(tangent, result, *primals), f"{self.name}: the term")
                    sums = [add(y, t) if t else y for y, t in zip(sums, terms, strict=True)]
            return result, flat.tree(sums)

        self._rule = jvp

    def _tangents(
        self, call: _Call, operands: Sequence[Node], tangents: Tangents
    ) -> list[Node | None]:
        if self._rule is None:
            raise InputError(f"{call.title} has no rule yet; give it one with defjvp")
        primals = operands[: call.count]
        dense = [t or full_like(x, 0) for t, x in zip(tangents, primals, strict=True)]
        fixed = call.fixed_arguments(operands)
        found = self._rule(*fixed, call.inputs.tree(primals), call.inputs.tree(dense))
        result, tangent = call.pair(found, "JVP", "(result, tangent)")
        call.like_results(result, "the rule's value")
        return call.updated(call.like_results(tangent, "the rule's tangent"), operands)


class custom_vjp(_CustomFunction):
    """Decorate a function whose backward pass `defvjp` will give.

    The arguments at `nondiff_argnums` may be anything, and have no derivative. Forward mode works
    too, if the backward rule is linear in its cotangent.
    """

    transform = "custom_vjp"
    _rules: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set `fwd(*args) -> (result, residuals)` and `bwd(*nondiff, residuals, cotangent)`.

        `bwd` returns a tuple with a cotangent, or None, for each differentiable argument.
        """
        self._rules = fwd, bwd

    def _tangents(
        self, call: _Call, operands: Sequence[Node], tangents: Tangents
    ) -> list[Node | None]:
        if self._rules is None:
            raise InputError(f"{call.title} has no rules yet; give it them with defvjp")
        fwd, bwd = self._rules
        result, saved = call.pair(fwd(*call.arguments(operands)), "forward", "(result, residuals)")
        call.like_results(result, "the forward rule's value")
        leaves, layout = trees.flatten(saved)
        residuals = call.updated([x._node for x in leaves if isinstance(x, Tensor)], operands)
        slots = [_Slot(x._weak) if isinstance(x, Tensor) else x for x in leaves]
        kept, count = [*operands, *(x for x in residuals if x)], len(operands)
        wanted = [position for position, tangent in enumerate(tangents) if tangent]

        def rule(primals: Sequence[Node], cotangents: Tangents) -> list[Node | None]:
            now, rest = primals[:count], iter(primals[count:])
            filled = [Tensor(next(rest), x.weak) if isinstance(x, _Slot) else x for x in slots]
            dense = [c or _zeros(y) for c, y in zip(cotangents, call.types, strict=True)]
            with Trace(self.transform, self.name):
                fixed = call.fixed_arguments(now)
                found = bwd(*fixed, trees.unflatten(layout, filled), call.outputs.tree(dense))
            return call.updated(_shares(call, found, now, wanted), now)

        linear = [tangent for tangent in tangents if tangent]
        return [
            Pullback(self.name, position, rule, len(kept), tuple(call.types))(*kept, *linear)
            for position in range(len(call.types))
        ]


def _shares(
    call: _Call, found: Any, operands: Sequence[Node], wanted: Sequence[int]
) -> list[Node | None]:
    """The `wanted` leaves of what a backward rule returned, in which None may cover a branch."""
    subject = f"{call.title}: the backward rule's cotangent"
    if not isinstance(found, tuple | list) or len(found) != len(call.free):
        raise ShapeError(
            f"{call.title}: the backward rule must return a tuple of {len(call.free)}, with a "
            "cotangent or None for each differentiable argument"
        )
    leaves = trees.spread(tuple(found), call.inputs.layout, lambda x: x is None, subject)
    return [
        None
        if leaves[i] is None
        else partner(leaves[i], operands[i], f"{subject} for {call.inputs.titles[i]}")
        for i in wanted
    ]
