"""Modules: objects that are trees of their tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tensorweld._core.errors import InputError
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._tensor.tensor import Tensor


class Module:
    """The base of layers and models. A subclass sets attributes and defines `__call__`.

    A module is a tree. Its leaves are the tensors and NumPy arrays in its attributes, however deep
    in lists, tuples, dicts and other modules; everything else is static. So it can be an argument
    or a result of `jit`, `grad` and `vmap`, and its gradient is a module of the same class.
    """

    buffers: ClassVar[tuple[str, ...]] = ()
    """Attributes whose tensors are saved and loaded, but which optimisers leave alone."""

    training: bool = True
    frozen: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        trees.CONTAINERS[cls] = _container(cls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")

    def modules(self) -> Iterator[Module]:
        """This module and all those inside it."""
        yield self
        for leaf in trees.flatten(vars(self), _is_module)[0]:
            if isinstance(leaf, Module):
                yield from leaf.modules()

    def train(self, training: bool = True) -> Self:
        """Switch dropout and batch statistics on, as they are at first, in all of this module."""
        check_flags("train", training=training)
        return self._set("training", bool(training))

    def eval(self) -> Self:
        """Switch dropout and batch statistics off in all of this module."""
        return self.train(False)

    def freeze(self, frozen: bool = True) -> Self:
        """Make optimisers leave all of this module alone, or with False, train it again."""
        check_flags("freeze", frozen=frozen)
        return self._set("frozen", bool(frozen))

    def _set(self, setting: str, value: bool) -> Self:
        for module in self.modules():
            # The default is not stored, so that switching back restores the tree's structure.
            vars(module).pop(setting, None)
            if value != getattr(module, setting):
                vars(module)[setting] = value
        return self

    def __repr__(self) -> str:
        shown = (f"{k}={_shown(v)}" for k, v in vars(self).items() if not k.startswith("_"))
        return f"{type(self).__name__}({', '.join(shown)})"


def _shown(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return getattr(value, "__name__", None) or repr(value)


def _is_module(value: object) -> bool:
    return isinstance(value, Module)


_CHILDREN = (Tensor, Module, np.ndarray)
_STAND_INS = "_stand_ins"


class _Settings(NamedTuple):
    layout: trees.Layout  # of the attributes
    static: tuple[trees.Static | None, ...]  # for each of its leaves; None marks a child


def _split(module: Module) -> tuple[Sequence[Any], _Settings]:
    attributes = vars(module)
    if _STAND_INS in attributes:
        return attributes[_STAND_INS]  # type: ignore[no-any-return]
    leaves, layout = trees.flatten(attributes, _is_module)
    static = tuple([None if isinstance(x, _CHILDREN) else trees.Static(x) for x in leaves])
    return [x for x in leaves if isinstance(x, _CHILDREN)], _Settings(layout, static)


def _names(settings: _Settings) -> list[Hashable]:
    paths = zip(trees.paths(settings.layout), settings.static, strict=True)
    return [".".join(map(str, path)) for path, static in paths if static is None]


def _container(kind: type[Module]) -> trees.Container:
    def join(settings: _Settings, children: list[Any]) -> Module:
        module, rest = object.__new__(kind), iter(children)
        leaves = [next(rest) if static is None else static.value for static in settings.static]
        vars(module).update(trees.unflatten(settings.layout, leaves))
        # A module of shapes or of axes, from `tree.map`, must come apart as its original did.
        if not all(isinstance(child, _CHILDREN) for child in children):
            vars(module)[_STAND_INS] = (children, settings)
        return module

    return trees.Container(_split, join, _names)


trees.CONTAINERS[Module] = _container(Module)


def leaf_names(layout: trees.Layout) -> list[str]:
    """Each leaf's path, joined by dots."""
    names = [".".join(map(str, path)) for path in trees.paths(layout)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"two tensors of this tree have the name {twice!r}")
    return names


def trainable(tree: Any, wanted: bool = True) -> list[bool]:
    """For each leaf of `tree`, whether it is neither a buffer nor in a frozen module."""
    if isinstance(tree, Module):
        children, settings = _split(tree)
        owners = (str(name).partition(".")[0] for name in _names(settings))
        return [
            flag
            for owner, child in zip(owners, children, strict=True)
            for flag in trainable(
                child,
                wanted and owner not in tree.buffers and (_is_module(child) or not tree.frozen),
            )
        ]
    leaves = trees.flatten(tree, _is_module)[0]
    return [f for x in leaves for f in (trainable(x, wanted) if _is_module(x) else [wanted])]
