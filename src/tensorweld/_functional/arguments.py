"""The arguments of a `jit` call: which are static, donated or of run-time size, and their data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._core.index import LARGEST, Dim, Symbol
from tensorweld._functional import trees
from tensorweld._functional.boundary import as_tensor
from tensorweld._functional.signature import Key, Signature
from tensorweld._functional.staging import Argument
from tensorweld._graph.node import Type
from tensorweld._tensor.evaluation import materialise
from tensorweld._tensor.operands import as_shape

# Each argument's position or name, with its static value or the layout of its leaves.
Parts: TypeAlias = "tuple[tuple[Key, trees.Static | trees.Layout], ...]"
# What is checked of a leaf on each call: its dtype, shape and device, and whether it is weak.
Form: TypeAlias = tuple[tuple[dtypes.DType, tuple[int, ...]], str | None, bool]

STATIC_ADVICE = "; list it in static_argnums or static_argnames, or mark its dataclass field static"
_DIRECT = frozenset(dtypes.NATIVE) - {dtypes.bool_}


class ShapeDtypeStruct:
    """A shape and a dtype without values, for `jit(f).plan` and `pure_callback`."""

    def __init__(self, shape: Sequence[Any], dtype: Any) -> None:
        self.shape: tuple[Any, ...] = as_shape(shape)  # ints, or symbols as in a traced tensor's
        self.dtype = dtypes.as_dtype(dtype)

    def __repr__(self) -> str:
        return f"ShapeDtypeStruct({self.shape}, {self.dtype})"


def host_array(leaf: Any) -> tuple[Array, str | None, bool]:
    """A leaf's values in a supported dtype, its device, and whether it is weak."""
    kind = type(leaf)
    if kind is np.ndarray and (leaf.dtype in _DIRECT or _is_bfloat16(leaf.dtype)):
        return leaf, None, False
    if kind is float:
        return np.array(leaf), None, True
    if kind is int:
        return np.array(leaf, dtypes.int64), None, True
    if kind is np.ndarray and leaf.dtype == dtypes.bool_ and leaf.view(np.uint8).max(initial=0) < 2:
        return leaf, None, False
    if isinstance(leaf, np.generic) and leaf.dtype in _DIRECT:
        return np.array(leaf), None, False
    tensor = as_tensor(leaf, "an argument")
    return materialise([tensor])[0], tensor._node.device, tensor._weak


def _is_bfloat16(dtype: dtypes.DType) -> bool:
    return dtypes.is_bfloat16(dtype) and dtype == dtypes.bfloat16  # in this machine's byte order


class Convention:
    """What `jit` was told about a function's arguments."""

    def __init__(
        self,
        signature: Signature,
        static: Iterable[Key],
        donated: Iterable[Key],
        dynamic_axes: Mapping[Key, Any],
        usual_sizes: Mapping[str, int],
    ) -> None:
        sizes = usual_sizes.values() if isinstance(usual_sizes, Mapping) else [None]
        if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise InputError(
                f"usual_sizes must map names to whole numbers from 1 up, not {usual_sizes!r}"
            )
        named = trees.flatten(list(dynamic_axes.values()))[0]
        if stray := [name for name in usual_sizes if name not in named]:
            raise InputError(f"usual_sizes gives {stray[0]!r}, which dynamic_axes does not name")
        self.signature, self.usual = signature, {name: int(n) for name, n in usual_sizes.items()}
        self.static = signature.select(static, "static_argnums or static_argnames")
        self.donated = signature.select(donated, "donate_argnums or donate_argnames")
        self.dynamic = {
            alias: axes
            for key, axes in dynamic_axes.items()
            for alias in signature.aliases(key, "dynamic_axes")
        }
        if both := [key for key in self.static if key in self.donated or key in self.dynamic]:
            raise InputError(
                f"{signature.title(both[0])} is static, so it cannot be donated or have "
                "dynamic axes"
            )

    def without_donations(self) -> Convention:
        return Convention(self.signature, self.static, (), self.dynamic, self.usual)

    def split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Parts]:
        leaves: list[Any] = []
        parts: list[tuple[Key, trees.Static | trees.Layout]] = []
        static, count = self.static, len(args)
        for i, x in enumerate(args):
            fixed = i in static or i - count in static
            parts.append((i, trees.Static(x) if fixed else trees.collect(x, leaves)))
        for name, x in kwargs.items():
            parts.append((name, trees.Static(x) if name in static else trees.collect(x, leaves)))
        return leaves, tuple(parts)

    def signed(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], tuple[Any, ...]]:
        """The leaves, and a key that tells apart the same calls as `split` does, only faster."""
        leaves: list[Any] = []
        key: list[Any] = [*kwargs]
        static, count = self.static, len(args)
        key.append(count)
        for i, x in enumerate(args):
            fixed = i in static or i - count in static
            key.append(trees.exact(x) if fixed else trees.collect(x, leaves))
        for name, x in kwargs.items():
            key.append(trees.exact(x) if name in static else trees.collect(x, leaves))
        return leaves, tuple(key)

    @staticmethod
    def join(leaves: Iterable[Any], parts: Parts) -> tuple[list[Any], dict[str, Any]]:
        rest = iter(leaves)
        values = {
            key: part.value if isinstance(part, trees.Static) else trees.unflatten(part, rest)
            for key, part in parts
        }
        args = [x for key, x in values.items() if isinstance(key, int)]
        return args, {key: x for key, x in values.items() if isinstance(key, str)}

    def titles(self, parts: Parts) -> list[str]:
        return [
            title
            for key, part in parts
            if not isinstance(part, trees.Static)
            for title in trees.titles(part, self.signature.title(key))
        ]

    def describe(
        self, parts: Parts, forms: Sequence[Form], subject: str
    ) -> tuple[tuple[Argument, ...], dict[Symbol, int]]:
        """The leaves with symbols for their run-time sizes, and those sizes in this call."""
        count = sum(isinstance(key, int) for key, _ in parts)
        axes: list[Any] = []
        donated: list[bool] = []
        roots: list[str] = []
        for key, part in parts:
            if not isinstance(part, trees.Static):
                keys = [key, key - count] if isinstance(key, int) else [key]
                named = next((self.dynamic[k] for k in keys if k in self.dynamic), None)
                axes += trees.spread(named, part, _names_axes, f"{subject}: dynamic_axes")
                donated += [not self.donated.isdisjoint(keys)] * trees.count(part)
                roots += [self.signature.title(key)] * trees.count(part)
        sizes = _Sizes(subject, self.usual)
        leaves = zip(self.titles(parts), forms, axes, donated, roots, strict=True)
        arguments = tuple(
            Argument(title, Type(dtype, sizes.symbolic(title, shape, named)), weak, given, root)
            for title, ((dtype, shape), _, weak), named, given, root in leaves
        )
        return arguments, sizes.found


def _names_axes(axes: Any) -> bool:
    return axes is None or (
        isinstance(axes, dict)
        and all(isinstance(axis, int) and isinstance(name, str) for axis, name in axes.items())
    )


class _Sizes:
    def __init__(self, subject: str, usual: Mapping[str, int]) -> None:
        self.subject = subject
        self.symbols = {name: Symbol(name, LARGEST, size) for name, size in usual.items()}
        self.found: dict[Symbol, int] = {}
        self.sources: dict[Symbol, str] = {}

    def symbolic(self, title: str, shape: tuple[int, ...], axes: Any) -> tuple[Dim, ...]:
        if not _names_axes(axes):
            raise InputError(
                f"{self.subject}: dynamic_axes gives {axes!r} for {title}; write the axes and "
                "their names, as in {0: 'batch'}"
            )
        result: list[Dim] = list(shape)
        for axis, name in (axes or {}).items():
            if not -len(shape) <= axis < len(shape):
                raise ShapeError(
                    f"{self.subject}: {title} has shape {shape}, with no axis {axis} for {name!r}"
                )
            symbol, size = self.symbols.get(name) or Symbol(name), shape[axis]
            source = self.sources.setdefault(symbol, f"axis {axis} of {title}")
            if self.found.setdefault(symbol, size) != size:
                raise ShapeError(
                    f"{self.subject}: {name!r} is {self.found[symbol]} in {source}, but {size} "
                    f"in axis {axis} of {title}"
                )
            result[axis] = symbol.index
        return tuple(result)
