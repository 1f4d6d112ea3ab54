"""The two points at which a graph is rewritten: before differentiation and before compilation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld._control.pruning import has_calls, pruned
from tensorweld._core.errors import RewriteError
from tensorweld._graph.body import each_body
from tensorweld._graph.node import Node
from tensorweld._rewrite import hoisting, linear
from tensorweld._rewrite.calls import inlined, merged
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
    fired: list[str] = []

    def improved(roots: Sequence[Node]) -> list[Node]:
        count = len(roots)
        if has_calls(roots):
            roots, moved = hoisting.hoisted(pruned(merged(_inlined_with_checks(pruned(roots)))))
            fired.extend([hoisting.NAME] * moved)
            roots = each_body(roots, improved)
        roots, names = _rewritten(roots, own, built_in, fast_math)
        fired.extend(names)
        return with_checks(roots[:count], roots[count:])

    return improved(roots), list(dict.fromkeys(fired))


def _inlined_with_checks(roots: Sequence[Node]) -> list[Node]:
    """The roots, and after them the checks of all that a call read, whatever became of it."""
    while True:
        before = [*roots, *(x for x in checks_in(roots) if x not in roots)]
        if (roots := inlined(before)) == before:
            return before


def _rewritten(
    roots: Sequence[Node], own: list[Rule], built_in: list[Rule], fast_math: bool
) -> tuple[list[Node], list[str]]:
    """The roots, and after them their checks."""
    roots, fired = [*roots, *checks_in(roots)], list[str]()
    if own:  # alone at first, so that they see the graph as it was written
        roots, fired = rewrite(roots, own)
    roots, names = rewrite(roots, own + built_in)
    if fast_math and (flat := linear.flatten_sums(roots)) != roots:
        roots, later = rewrite(flat, own + built_in)
        names += [linear.NAME, *later]
    return roots, fired + names


def before_gradient(roots: Sequence[Node]) -> tuple[list[Node], list[str]]:
    """Only the rewrites that keep every derivative, and that make the backward pass cheaper."""
    fired: list[str] = []

    def improved(roots: Sequence[Node]) -> list[Node]:
        roots, names = rewrite(roots, BEFORE_GRADIENT)
        fired.extend(names)
        return each_body(merged(roots), improved) if has_calls(roots) else roots

    return improved(roots), list(dict.fromkeys(fired))
