"""The variable that counts the elements of a vector."""

from __future__ import annotations

from collections.abc import Iterable

from tensorweld._core.index import Atom, Dim, Var


class Lane(Var):
    """Counts the elements of one vector."""


def lane(lanes: int) -> Dim:
    return Lane("lane", lanes).index


def lane_in(used: Iterable[Atom]) -> Lane | None:
    return next((atom for atom in used if isinstance(atom, Lane)), None)


def lanes_of(used: Iterable[Atom]) -> int:
    found = lane_in(used)
    return found.high + 1 if found else 1
