"""Trees: tensors nested in tuples, lists, dicts, named tuples, dataclasses and registered classes.

Anything else is a leaf, and `None` is a tree without leaves. A dict keeps its own order, and two
dicts are matched by key. A dataclass field declared with `metadata={"static": True}` is part of
the structure and not a leaf.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from tensorweld._core.errors import InputError
from tensorweld._functional import trees

__all__ = ["Structure", "flatten", "leaves", "map", "paths", "register", "structure", "unflatten"]

_T = TypeVar("_T")


class Structure:
    """A tree without its leaves. Structures can be compared and hashed."""

    __slots__ = ("_layout",)

    def __init__(self, layout: trees.Layout) -> None:
        self._layout = layout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._layout == other._layout

    def __hash__(self) -> int:
        return hash(self._layout)

    def __repr__(self) -> str:
        return f"Structure({trees.describe(self._layout)})"


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves and the structure of `tree`. `is_leaf` can keep a container whole."""
    found, layout = trees.flatten(tree, is_leaf)
    return found, Structure(layout)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree that has `structure` and `leaves`."""
    leaves, expected = list(leaves), trees.count(structure._layout)
    if len(leaves) != expected:
        raise InputError(f"unflatten: {structure} has {expected} leaves, not {len(leaves)}")
    return trees.unflatten(structure._layout, leaves)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of `tree`, depth first."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Structure:
    """`tree` without its leaves."""
    return flatten(tree, is_leaf)[1]


def paths(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[Hashable, ...]]:
    """For each leaf, the keys, field names and positions that lead to it."""
    return trees.paths(trees.flatten(tree, is_leaf)[1])


def map(
    f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A tree like `tree`, of `f` applied to each leaf and to what the `rest` hold in its place."""
    found, layout = trees.flatten(tree, is_leaf)
    others = [trees.matching(layout, other, "tree.map") for other in rest]
    return trees.unflatten(layout, [f(*group) for group in zip(found, *others, strict=True)])


def register(
    cls: type[_T],
    flatten: Callable[[_T], tuple[Iterable[Any], Hashable]],
    unflatten: Callable[[Any, list[Any]], _T],
    names: Callable[[Any], Iterable[Hashable]] | None = None,
) -> None:
    """Make instances of exactly `cls` containers.

    `flatten(x)` returns the children and hashable settings, and `unflatten(settings, children)`
    undoes it. `names(settings)` names the children in `paths`; without it they are numbered.
    """

    def split(x: _T) -> tuple[Iterable[Any], trees.Static]:
        children, settings = flatten(x)
        return children, trees.Static(settings)

    trees.CONTAINERS[cls] = trees.Container(
        split,
        lambda settings, children: unflatten(settings.value, children),
        lambda settings: list(names(settings.value)) if names else None,
    )
