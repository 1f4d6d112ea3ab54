"""How a weight gets its first values."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensorweld._core.dtypes import Array
from tensorweld._core.errors import GraphError

__all__ = ["Initialiser", "Normal", "Uniform", "Zeros"]


class Initialiser:
    """The base of initialisers. A subclass defines `fill`."""

    def fill(self, array: Array, random: np.random.Generator) -> None:
        """Overwrite `array`, which is float32 or float64, drawing only on `random`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Zeros(Initialiser):
    """Every element is zero."""

    def fill(self, array: Array, random: np.random.Generator) -> None:
        array[...] = 0


@dataclass(frozen=True)
class Normal(Initialiser):
    """Draws from a normal distribution with deviation `std`."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.mean) and 0 <= self.std < math.inf):
            raise GraphError(f"{self} needs a finite mean, and a finite std of 0 or more")

    def fill(self, array: Array, random: np.random.Generator) -> None:
        random.standard_normal(dtype=array.dtype, out=array)
        array *= self.std
        array += self.mean


@dataclass(frozen=True)
class Uniform(Initialiser):
    """Draws evenly from between `low` and `high`."""

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf:
            raise GraphError(f"{self} needs finite bounds, with low no greater than high")

    def fill(self, array: Array, random: np.random.Generator) -> None:
        random.random(dtype=array.dtype, out=array)
        array *= self.high - self.low
        array += self.low
        np.clip(array, self.low, self.high, out=array)  # rounding can step over a bound
