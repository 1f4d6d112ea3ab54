"""The two points at which a graph is rewritten: before differentiation and before compilation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld._core.errors import RewriteError
from tensorweld._graph.node import Node
from tensorweld._rewrite import linear
from tensorweld._rewrite.checks import checks_in, with_checks
from tensorweld._rewrite.driver import rewrite
from tensorweld._rewrite.rule import Rule
from tensorweld._rewrite.rules import BEFORE_GRADIENT, BUILT_IN


def optimise(
    roots: Sequence[Node], passes: Sequence[Any] = (), fast_math: bool = False
) -> tuple[list[Node], list[str]]:
    """The rewritten roots, and the name of each rule that fired."""
    for given in passes:
        if not isinstance(given, Rule):
            raise RewriteError(f"passes takes rules made by tensorweld.rewrite.rule, not {given!r}")
    own, built_in = (
        [rule for rule in rules if fast_math or not rule.changes_rounding]
        for rules in (passes, BUILT_IN)
    )
    count, fired = len(roots), list[str]()
    roots = [*roots, *checks_in(roots)]
    if own:  # alone at first, so that they see the graph as it was written
        roots, fired = rewrite(roots, own)
    roots, names = rewrite(roots, own + built_in)
    if fast_math and (flat := linear.flatten_sums(roots)) != roots:
        roots, later = rewrite(flat, own + built_in)
        names += [linear.NAME, *later]
    return with_checks(roots[:count], roots[count:]), list(dict.fromkeys(fired + names))


def before_gradient(roots: Sequence[Node]) -> tuple[list[Node], list[str]]:
    """Only the rewrites that keep every derivative, and that make the backward pass cheaper."""
    return rewrite(roots, BEFORE_GRADIENT)
