"""The two points at which a graph is rewritten: before differentiation and before compilation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld._graph.node import Node


def optimise(
    roots: Sequence[Node], passes: Sequence[Any] = (), fast_math: bool = False
) -> tuple[list[Node], list[str]]:
    """The rewritten roots, and the name of each rule that fired."""
    return list(roots), []


def before_gradient(roots: Sequence[Node]) -> tuple[list[Node], list[str]]:
    """Only the rewrites that keep every derivative, and that make the backward pass cheaper."""
    return list(roots), []
