"""Lets einops work on tensors, without importing it.

einops looks among the subclasses of its `AbstractBackend` and has no entry points. So ours is
defined at once if einops is loaded, and otherwise by an import hook when it is.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._tensor import creation, manipulation
from tensorweld._tensor.einsum import einsum
from tensorweld._tensor.tensor import Tensor

_BACKENDS = "einops._backends"
_DEFINED: list[type] = []  # a class holds its subclasses only weakly


class _Methods:
    """What `AbstractBackend` does not already do with a tensor's own methods."""

    framework_name = "tensorweld"

    from_numpy = staticmethod(creation.asarray)
    arange = staticmethod(creation.arange)
    stack_on_zeroth_dimension = staticmethod(manipulation.stack)
    add_axis = staticmethod(manipulation.expand_dims)
    tile = staticmethod(manipulation.tile)
    concat = staticmethod(manipulation.concat)
    einsum = staticmethod(einsum)

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return dtypes.is_float(x.dtype)

    def to_numpy(self, x: Tensor) -> Array:
        return np.asarray(x)


def _define(backends: ModuleType) -> None:
    if base := getattr(backends, "AbstractBackend", None):  # another einops must still import
        _DEFINED.append(type("TensorweldBackend", (_Methods, base), {}))


class _Loader:
    """Runs the real loader, and then defines the back end."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _define(module)


class _Finder:
    """Leaves every import but one to the other finders."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _BACKENDS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def register() -> None:
    if backends := sys.modules.get(_BACKENDS):
        _define(backends)
    else:
        sys.meta_path.insert(0, _Finder())
