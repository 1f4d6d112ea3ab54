"""Named inputs, and the checks that stand between a user's arrays and generated code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import DTypeError, IndexRangeError, InputError, ShapeError
from tensorweld._core.index import Symbol
from tensorweld._graph.node import Type
from tensorweld._ops import parameter

BATCH = Symbol("batch")
Batch = Mapping[str, Any]


class Input:
    """`span` is the lowest and highest valid index, for an input that holds indices."""

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: DType, span: tuple[int, int] | None = None
    ) -> None:
        self.name, self.shape, self.dtype, self.span = name, shape, dtype, span
        self.node = parameter(name, Type(dtype, (BATCH.index, *shape)))

    def checked(self, value: Any) -> Array:
        """`value` exactly as generated code needs it, copied only if it is not so already."""
        array = value if type(value) is np.ndarray else as_array(value, f"input {self.name!r}")
        if array.shape[1:] != self.shape or not array.ndim:
            raise ShapeError(
                f"input {self.name!r} must have shape {self.node.shape}, not {array.shape}"
            )
        if array.dtype != self.dtype:
            self._check_conversion(array)
        elif (flags := array.flags).c_contiguous and flags.aligned:
            return array
        return np.array(array, self.dtype, order="C")

    def made_up(self, size: int, random: np.random.Generator) -> Array:
        """Values to profile with. Integers of unknown range are 0, which any lookup accepts."""
        shape = (size, *self.shape)
        if self.span:
            return random.integers(0, self.span[1] + 1, shape).astype(self.dtype)
        if family(self.dtype) == "floats":
            return random.random(shape).astype(self.dtype)
        return np.zeros(shape, self.dtype)

    def _check_conversion(self, array: Array) -> None:
        if family(array.dtype) != family(self.dtype):
            raise DTypeError(
                f"input {self.name!r} must hold {family(self.dtype)} ({self.dtype}), "
                f"not {array.dtype}"
            )
        if dtypes.is_integer(self.dtype) and array.size:
            low, high = self.span or dtypes.extremes(self.dtype)
            for value in (int(array.min()), int(array.max())):
                if not low <= value <= high:
                    raise IndexRangeError(
                        f"input {self.name!r}: {'index ' * bool(self.span)}{value} is out of "
                        f"range; expected {low} to {high}"
                    )


def family(dtype: DType) -> str:
    """Arrays are converted within a family, and never from one to another."""
    if dtype.kind == "f" or dtypes.is_bfloat16(dtype):
        return "floats"
    return {"i": "integers", "u": "integers", "b": "booleans"}.get(dtype.kind, "objects")


def as_array(value: Any, subject: str) -> Array:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{subject} is not a rectangular array: {error}") from error


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def read_batch(
    batch: Batch, declared: Mapping[str, Input], needed: Sequence[str]
) -> tuple[list[Array], int]:
    """The arrays of the `needed` inputs, and the batch size. Every input given is checked."""
    if not isinstance(batch, Mapping):
        raise InputError(
            f"a batch is a dict from input names ({listed(declared)}) to arrays, "
            f"not {type(batch).__name__}"
        )
    arrays = {}
    for name, value in batch.items():
        if name not in declared:
            raise InputError(f"unknown input {name!r}; the inputs are {listed(declared)}")
        arrays[name] = declared[name].checked(value)
    if missing := [name for name in needed if name not in arrays]:
        wanted = ", ".join(f"{name!r} ({declared[name].node.type})" for name in missing)
        raise InputError(f"the batch lacks input {wanted}")
    sizes = {len(array) for array in arrays.values()}
    if len(sizes) > 1:
        found = ", ".join(f"{name!r} has {len(array)}" for name, array in arrays.items())
        raise ShapeError(f"the inputs must have one batch size, but {found}")
    return [arrays[name] for name in needed], sizes.pop() if sizes else 1
