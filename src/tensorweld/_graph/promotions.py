"""Where float64 came into narrower arithmetic without being asked for.

The note rides on the cast's operation, which transforms carry along. It is no setting of that, so
it changes neither which nodes are equal nor any compiled code.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld._graph.body import with_inner
from tensorweld._graph.node import Node, Op
from tensorweld._graph.walk import ordered

ADVICE = "Give it a narrower dtype, use a Python number, or ask for float64 with astype."


def noted(cast: Op, note: str) -> Op:
    vars(cast)["promotion"] = note
    return cast


def promotions_in(roots: Sequence[Node]) -> list[str]:
    notes = (vars(node.op).get("promotion") for node in with_inner(ordered(roots)))
    return list(dict.fromkeys(filter(None, notes)))
