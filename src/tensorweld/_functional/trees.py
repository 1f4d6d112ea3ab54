"""Nested containers taken apart into leaves and put together again.

A `Layout` is plain nested tuples, because `jit` builds and hashes one on every call.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorweld._core.errors import InputError

# None is a leaf. Anything else is the container's class, its settings and its children's layouts.
Layout: TypeAlias = "tuple[type, Any, tuple[Layout, ...]] | None"
IsLeaf: TypeAlias = Callable[[Any], bool] | None


class Static:
    """A value in a cache key. Unlike Python, it tells 1 from 1.0 and True, and 0.0 from -0.0."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.key = value, exact(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and bool(self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return repr(self.value)


def exact(value: Any) -> Any:
    """What `Static` compares."""
    kind = type(value)
    if kind is str or kind is int or value is None:
        return value
    if isinstance(value, tuple):
        return (kind, *map(exact, value))
    if isinstance(value, float | np.floating):
        return kind, float(value).hex()
    if isinstance(value, frozenset):
        return kind, frozenset(map(exact, value))
    if dataclasses.is_dataclass(kind):
        compared = (field.name for field in dataclasses.fields(kind) if field.compare)
        settings = (getattr(value, name, None) for name in compared)
        return kind, value, *(exact(x) for x in settings if isinstance(x, int | float | tuple))
    return kind, value


class Container(NamedTuple):
    split: Callable[[Any], tuple[Iterable[Any], Any]]
    join: Callable[[Any, list[Any]], Any]
    names: Callable[[Any], Sequence[Hashable] | None] = lambda settings: None


def _mapping(kind: type) -> Container:
    return Container(
        lambda x: (x.values(), tuple(x)),
        lambda keys, children: kind(zip(keys, children, strict=True)),
        lambda keys: keys,
    )


def _dataclass(kind: type) -> Container:
    fields = dataclasses.fields(kind)
    static = tuple(field.name for field in fields if field.metadata.get("static"))
    varying = tuple(field.name for field in fields if field.name not in static)
    members = [(name, getattr(kind, name, None)) for name in dir(kind)]
    cached = [name for name, member in members if isinstance(member, functools.cached_property)]
    declared = {*static, *varying, *cached}

    def split(x: Any) -> tuple[Iterable[Any], Any]:
        names = varying + tuple(name for name in getattr(x, "__dict__", ()) if name not in declared)
        settings = Static(tuple(getattr(x, name) for name in static)) if static else None
        return [getattr(x, name) for name in names], (names, settings)

    def join(settings: Any, children: list[Any]) -> Any:
        # Not through __init__: a __post_init__ that checks or scales must not see a gradient.
        x: Any = object.__new__(kind)
        values = [*children, *(settings[1].value if static else ())]
        for name, value in zip(settings[0] + static, values, strict=True):
            object.__setattr__(x, name, value)
        return x

    return Container(split, join, lambda settings: settings[0])


class _Containers(dict[type, Container | None]):
    """How to take each class apart. None marks a leaf."""

    def __missing__(self, kind: Any) -> Container | None:
        container = None
        if dataclasses.is_dataclass(kind):
            container = _dataclass(kind)  # type: ignore[arg-type]
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            container = Container(
                lambda x: (x, None),
                lambda _, children: kind._make(children),
                lambda _: kind._fields,
            )
        self[kind] = container
        return container


CONTAINERS = _Containers(
    {
        type(None): Container(lambda x: ((), None), lambda _, children: None),
        tuple: Container(lambda x: (x, None), lambda _, children: tuple(children)),
        list: Container(lambda x: (x, None), lambda _, children: children),
        dict: _mapping(dict),
        OrderedDict: _mapping(OrderedDict),
        defaultdict: Container(
            lambda x: (x.values(), (tuple(x), x.default_factory)),
            lambda kept, children: defaultdict(kept[1], zip(kept[0], children, strict=True)),
            lambda kept: kept[0],
        ),
    }
)


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Layout]:
    leaves: list[Any] = []
    return leaves, collect(tree, leaves, is_leaf)


def collect(tree: Any, leaves: list[Any], is_leaf: IsLeaf = None) -> Layout:
    """Append the leaves of `tree` to `leaves`."""
    kind = type(tree)
    container = CONTAINERS[kind]
    if container is None or (is_leaf is not None and is_leaf(tree)):
        leaves.append(tree)
        return None
    children, settings = (tree.values(), tuple(tree)) if kind is dict else container.split(tree)
    layouts: list[Layout] = []
    for child in children:
        if CONTAINERS[type(child)] is None:  # spares most leaves a call
            leaves.append(child)
            layouts.append(None)
        else:
            layouts.append(collect(child, leaves, is_leaf))
    return kind, settings, tuple(layouts)


def unflatten(layout: Layout, leaves: Iterable[Any]) -> Any:
    return _build(layout, iter(leaves))


def _build(layout: Layout, leaves: Iterator[Any]) -> Any:
    if layout is None:
        return next(leaves)
    kind, settings, layouts = layout
    children = [next(leaves) if inner is None else _build(inner, leaves) for inner in layouts]
    return CONTAINERS[kind].join(settings, children)  # type: ignore[union-attr]


def count(layout: Layout) -> int:
    return 1 if layout is None else sum(map(count, layout[2]))


def _names(kind: type, settings: Any, length: int) -> Sequence[Hashable]:
    return CONTAINERS[kind].names(settings) or range(length)  # type: ignore[union-attr]


def paths(layout: Layout, start: tuple[Hashable, ...] = ()) -> list[tuple[Hashable, ...]]:
    """The keys, field names and positions that lead to each leaf."""
    if layout is None:
        return [start]
    kind, settings, layouts = layout
    named = zip(_names(kind, settings, len(layouts)), layouts, strict=True)
    return [path for name, inner in named for path in paths(inner, (*start, name))]


def titles(layout: Layout, root: str) -> list[str]:
    """A name for each leaf, for messages."""
    return [root + "".join(f"[{step!r}]" for step in path) for path in paths(layout)]


def describe(layout: Layout) -> str:
    if layout is None:
        return "*"
    kind, settings, layouts = layout
    if kind in (tuple, list, dict, type(None)):
        return repr(_build((kind, settings, (None,) * len(layouts)), map(_Text, layouts)))
    return f"{kind.__name__}({', '.join(map(describe, layouts))})"


class _Text(NamedTuple):
    layout: Layout

    def __repr__(self) -> str:
        return describe(self.layout)


def _children(layout: Layout, tree: Any, subject: str) -> list[Any]:
    """The children of `tree`, in the order of a `layout` whose top level it must share."""
    assert layout is not None
    kind, settings, layouts = layout
    container, reason = CONTAINERS[type(tree)], ""
    if isinstance(tree, dict) and issubclass(kind, dict):
        keys = _names(kind, settings, len(layouts))
        if tree.keys() == set(keys):
            return [tree[key] for key in keys]
    elif container and type(tree) is kind:
        children, found = container.split(tree)
        if len(children := list(children)) == len(layouts):
            if found == settings:
                return children
            reason = f", whose settings {found} are not {settings}"
    raise InputError(
        f"{subject}: the trees differ; expected {describe(layout)} "
        f"but found {describe(flatten(tree)[1])}{reason}"
    )


def matching(layout: Layout, tree: Any, subject: str) -> list[Any]:
    """What `tree` holds at each leaf of `layout`. Dicts are matched by key, in any order."""
    if layout is None:
        return [tree]
    pairs = zip(layout[2], _children(layout, tree, subject), strict=True)
    return [leaf for inner, child in pairs for leaf in matching(inner, child, subject)]


def spread(prefix: Any, layout: Layout, is_leaf: Callable[[Any], bool], subject: str) -> list[Any]:
    """A value for each leaf of `layout`, from a tree in which one value may cover a branch."""
    if is_leaf(prefix) or CONTAINERS[type(prefix)] is None:
        return [prefix] * count(layout)
    if layout is None:
        raise InputError(f"{subject}: {prefix!r} stands where there is a single tensor")
    pairs = zip(layout[2], _children(layout, prefix, subject), strict=True)
    return [leaf for inner, child in pairs for leaf in spread(child, inner, is_leaf, subject)]
