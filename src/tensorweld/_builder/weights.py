"""Named weights, and the arrays that hold their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorweld._builder.inputs import as_array, family, listed
from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._graph.node import Type
from tensorweld._ops import parameter
from tensorweld._runtime import memory
from tensorweld.init import Initialiser


class Weight:
    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: DType, init: Initialiser, trainable: bool
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.init, self.trainable = init, trainable
        self.node = parameter(name, Type(dtype, shape))

    def initial(self, seed: int) -> Array:
        # Seeded by name, so that adding a layer leaves the others' values as they were.
        random = np.random.default_rng([seed, *self.name.encode()])
        array = memory.zeros(self.shape, self.dtype)
        drawn = np.zeros(self.shape, np.float32) if dtypes.is_half(self.dtype) else array
        self.init.fill(drawn, random)
        if drawn is not array:
            array[...] = drawn
        return array


class Store:
    """One graph's values. A weight is drawn when first read, since many are set before that."""

    def __init__(self, weights: Mapping[str, Weight], seed: int, device: str) -> None:
        self._weights, self._seed, self._device = weights, seed, device
        self._arrays: dict[str, Array] = {}
        self.assignments = 0

    def __getitem__(self, name: str) -> Array:
        """The array itself, which stays the same object for the graph's life."""
        if name not in self._arrays:
            self._arrays[name] = memory.placed(
                self._weights[name].initial(self._seed), self._device
            )
        return self._arrays[name]

    def assign(self, values: Mapping[str, Any]) -> None:
        shapes = {name: weight.shape for name, weight in self._weights.items()}
        for name, array in checked_values(values, shapes, "weight").items():
            if name not in self._arrays:
                self._arrays[name] = memory.zeros(
                    array.shape, self._weights[name].dtype, self._device
                )
            self._arrays[name][...] = array
        self.assignments += 1

    def move(self, device: str) -> None:
        self._device = device
        self._arrays = {name: memory.placed(x, device) for name, x in self._arrays.items()}


def handed_out(array: Array, copy: bool) -> Array:
    result = array.copy() if copy else np.asarray(array).view()
    result.flags.writeable = copy
    return result


def checked_values(
    values: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], noun: str
) -> dict[str, Array]:
    """All of `values` as arrays of floats, so that a caller writes all of them or none."""
    if not isinstance(values, Mapping):
        raise InputError(
            f"expected a dict from {noun} names to arrays, not {type(values).__name__}"
        )
    arrays = {}
    for name, value in values.items():
        if name not in shapes:
            raise InputError(f"unknown {noun} {name!r}; the names are {listed(shapes)}")
        array = arrays[name] = as_array(value, f"{noun} {name!r}")
        if array.shape != shapes[name]:
            raise ShapeError(f"{noun} {name!r} must have shape {shapes[name]}, not {array.shape}")
        if family(array.dtype) != "floats":
            raise DTypeError(f"{noun} {name!r} must hold floats, not {array.dtype}")
    return arrays
