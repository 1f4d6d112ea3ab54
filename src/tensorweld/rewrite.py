"""Rewrite rules of your own. Give them to `jit` or `build` as `passes=[...]`.

A pattern is the expression to look for, written as a function of tensors:

    @rewrite.rule(lambda x: tw.log(tw.exp(x)), examples=[(np.arange(3.0),)], changes_rounding=True)
    def log_of_exp(x):
        return x
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from tensorweld._backends.reference import evaluate
from tensorweld._core.errors import RewriteError
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._ops import broadcast_to, data
from tensorweld._rewrite import driver, traced
from tensorweld._rewrite.patterns import uniform
from tensorweld._rewrite.rule import Rule
from tensorweld._tensor.evaluation import value_of
from tensorweld._tensor.operands import node_of, promoted, scalar_kind
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import Trace

__all__ = ["Rule", "constant_value", "rule", "used_once"]

_marked: ContextVar[set[Node]] = ContextVar("the nodes that a pattern wants used once")


def rule(
    pattern: Callable[..., Tensor],
    *,
    examples: Iterable[Sequence[Any]],
    changes_rounding: bool = False,
) -> Callable[[Callable[..., Tensor | None]], Rule]:
    """Decorate the function that gives what replaces `pattern`, or None to leave it alone.

    The pattern's parameters capture any tensor, and the function gets them in the same order. A
    parameter that is used twice is one tensor both times. Numbers match constants of that value,
    and the operands of `+`, `*`, `==` and the like match in either order. The pattern holds at
    every shape and dtype, but it matches a broadcast or a conversion only where an example has one.

    Each of `examples` is a tuple of arrays for the pattern, in which a Python number stands for a
    constant like the first array. The rule is tried on them at once, and raises `RewriteError`
    unless it fires and keeps every bit. With `changes_rounding` it need only come close, and it
    runs only under `fast_math=True`.
    """
    check_flags("rule", changes_rounding=changes_rounding)

    def trace(arguments: Sequence[Node]) -> traced.Trace:
        token = _marked.set(once := set[Node]())
        try:
            with Trace("rule", "pattern"):  # else an example's value would be computed at once
                result = pattern(*map(Tensor, arguments))
        finally:
            _marked.reset(token)
        if not isinstance(result, Tensor):
            raise RewriteError(f"a pattern must return one tensor, not {type(result).__name__}")
        return traced.Trace(result._node, once)

    def define(function: Callable[..., Tensor | None]) -> Rule:
        name = getattr(function, "__name__", type(function).__name__)

        def replacement(arguments: Sequence[Node]) -> Node | None:
            with Trace("rule", name):
                result = function(*map(Tensor, arguments))
            if result is not None and not isinstance(result, Tensor):
                raise RewriteError(f"rule {name!r} must return a tensor or None, not {result!r}")
            return None if result is None else result._node

        arguments = [_arguments(name, pattern, example) for example in examples]
        if not arguments:
            raise RewriteError(f"rule {name!r} needs at least one example")
        made = traced.traced_rule(name, trace, replacement, arguments, changes_rounding)
        _try_examples(made)
        return made

    return define


def used_once(x: Tensor, /) -> Tensor:
    """In a pattern: `x`, provided that nothing else reads it and that it is no output."""
    if (marked := _marked.get(None)) is None:
        raise RewriteError("used_once has a meaning only inside the pattern of a rule")
    marked.add(x._node)
    return x


def constant_value(x: Tensor, /) -> bool | int | float | None:
    """The number that fills `x`, if it is a constant of the graph; otherwise None.

    Python numbers and `full`, `zeros` and `ones` are constants. Arrays and weights are not.
    """
    found = uniform(x._node)
    return None if found is None else found.item()


def _arguments(name: str, pattern: Callable[..., Tensor], example: Sequence[Any]) -> list[Node]:
    try:
        if not isinstance(example, tuple):
            raise TypeError(f"found {type(example).__name__}")
        inspect.signature(pattern).bind(*example)
    except TypeError as error:
        raise RewriteError(
            f"rule {name!r}: an example is a tuple with a value for each parameter of the "
            f"pattern ({error})"
        ) from None
    # Each array is a node of its own, so that one array given twice is still two captures.
    nodes = [None if scalar_kind(x) else data(value_of(node_of(x))) for x in example]
    first = next((node for node in nodes if node), None)
    if first is None:
        raise RewriteError(f"rule {name!r}: an example needs at least one array")
    return [
        node or broadcast_to(promoted(first, x)[1], first.shape)
        for node, x in zip(nodes, example, strict=True)
    ]


def _try_examples(made: Rule) -> None:
    for number, example in enumerate(made._examples()):
        (rewritten,), fired = driver.rewrite([example], [made])
        if not fired:
            raise RewriteError(f"rule {made.name!r} does not fire on its example {number}")
        expected, found = evaluate([example, rewritten], {}, {})
        if not traced.agree(found, expected, exactly=not made.changes_rounding):
            hint = "" if made.changes_rounding else "; if that is meant, say changes_rounding=True"
            raise RewriteError(
                f"rule {made.name!r} turns {expected!r} into {found!r} in example {number}{hint}"
            )
