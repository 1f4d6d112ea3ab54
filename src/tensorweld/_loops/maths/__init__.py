"""Transcendental functions of float32 and float64 registers.

Ours are straight-line code that treats every lane alike, so a result does not depend on the vector
width or on its neighbours. None relies on `fma` being fused.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tensorweld._core.dtypes import float32, float64
from tensorweld._loops.ir import Register
from tensorweld._loops.maths import exponentials, logarithms, waves
from tensorweld._loops.maths.parts import library

Function = Callable[..., Register]


def _float32_only(ours: Function, name: str) -> Function:
    return lambda *x: ours(*x) if x[0].dtype == float32 else library(name, *x)


def _hypot(x: Register, y: Register) -> Register:
    """Squares of float32 are exact in float64. Windows has no `hypotf` to call."""
    first, second = x.to(float64), y.to(float64)
    length = x.builder.apply("sqrt", first * first + second * second).to(float32)
    return (abs(x).equals(math.inf) | abs(y).equals(math.inf)).choose(math.inf, length)


FUNCTIONS: dict[str, Function] = {
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "sigmoid": exponentials.sigmoid,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "erf": _float32_only(exponentials.erf, "erf"),
    "log2": _float32_only(logarithms.log2, "log2"),
    "log10": _float32_only(logarithms.log10, "log10"),
    "power": _float32_only(logarithms.power, "pow"),
    "hypot": _float32_only(_hypot, "hypot"),
    "sin": _float32_only(waves.sin, "sin"),
    "cos": _float32_only(waves.cos, "cos"),
} | {
    name: partial(library, name)
    for name in ("tan", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
}
