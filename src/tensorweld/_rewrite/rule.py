"""A rule: a pattern, a pure function that gives the replacement, and examples of both."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import Dim
from tensorweld._graph.node import Node, Type
from tensorweld._ops import parameter
from tensorweld._rewrite.patterns import Kinds, Pattern, Uses

Examples: TypeAlias = Callable[[], Sequence[Node]]


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """A named rewrite. Make one with `tensorweld.rewrite.rule`, and give it in `passes=[...]`."""

    name: str
    changes_rounding: bool
    """Whether it may change rounding or special values, and so runs only under `fast_math`."""
    _kinds: Kinds
    _apply: Callable[[Node, Uses], Node | None]
    _examples: Examples

    def __repr__(self) -> str:
        return f"<rule {self.name}>"


def rule(
    pattern: Pattern, *, examples: Examples, changes_rounding: bool = False
) -> Callable[[Callable[..., Node | None]], Rule]:
    """Make a rule of a function, which returns the replacement, or None to decline.

    Its parameters name what it needs: captures, the matched `node`, or `uses`, which counts the
    readers of a node.
    """

    def define(function: Callable[..., Node | None]) -> Rule:
        wanted = tuple(inspect.signature(function).parameters)

        def apply(node: Node, uses: Uses) -> Node | None:
            for captures in pattern.matches(node, {}, uses):
                known = {"node": node, "uses": uses, **captures}
                result = function(*(known[name] for name in wanted))
                if result is not None and result is not node:
                    return result
            return None

        return Rule(function.__name__, changes_rounding, pattern.kinds(), apply, examples)

    return define


def some(*shape: Dim, dtype: DType = dtypes.float32) -> Node:
    """An input for an example."""
    return parameter("example", Type(dtype, shape))
