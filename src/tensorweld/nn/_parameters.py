"""Checking a layer's settings, and making its first weights."""

from __future__ import annotations

import math
import numbers
from typing import Any, TypeAlias

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, InputError
from tensorweld._tensor.creation import asarray, zeros
from tensorweld._tensor.tensor import Tensor
from tensorweld.init import Initialiser, Uniform, Zeros

Seed: TypeAlias = "int | np.random.Generator | None"

_unseeded: list[np.random.Generator] = []  # made on first use, since importing it takes time


def generator(seed: Seed) -> np.random.Generator:
    """Layers without a seed draw in turn from one generator, so a program repeats itself."""
    if seed is not None:
        return np.random.default_rng(seed)
    if not _unseeded:
        _unseeded.append(np.random.default_rng(0))
    return _unseeded[0]


def float_dtype(layer: str, dtype: Any) -> dtypes.DType:
    if not dtypes.is_float(checked := dtypes.as_dtype(dtype)):
        raise DTypeError(f"{layer}: weights need a floating dtype, not {checked}")
    return checked


def drawn(
    shape: tuple[int, ...], init: Initialiser, random: np.random.Generator, dtype: dtypes.DType
) -> Tensor:
    if isinstance(init, Zeros):
        return zeros(shape, dtype=dtype)  # takes no memory, so a model to be loaded is cheap
    array = np.empty(shape, np.float64 if dtype == dtypes.float64 else np.float32)
    init.fill(array, random)
    return asarray(array, dtype=dtype)


def weight_and_bias(
    layer: str,
    shape: tuple[int, ...],
    biases: int | None,
    init: Initialiser | None,
    seed: Seed,
    dtype: Any,
) -> tuple[Tensor, Tensor | None]:
    """Both as torch draws them. With an `init` for the weight, the bias starts at zero."""
    random, dtype = generator(seed), float_dtype(layer, dtype)
    bound = math.prod(shape[1:]) ** -0.5
    default = Uniform(-bound, bound)
    weight = drawn(shape, init or default, random, dtype)
    bias = None if biases is None else drawn((biases,), Zeros() if init else default, random, dtype)
    return weight, bias


def whole(subject: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{subject}: {name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def per_axis(subject: str, name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    """A whole number for each of `axes`, from one for all or from a sequence."""
    values = list(value) if isinstance(value, list | tuple) else [value] * axes
    if len(values) != axes:
        raise InputError(f"{subject}: {name} must be one number or {axes}, not {value!r}")
    return tuple(whole(subject, name, each, least) for each in values)
