"""Transcendental functions of float32 and float64 registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorweld._loops.ir import Register


def _library(name: str, *operands: Register) -> Register:
    builder, dtype = operands[0].builder, operands[0].dtype
    return builder.assemble(
        [
            builder.pure("library", dtype, 1, *(x.lane(n) for x in operands), detail=name)
            for n in range(max(x.lanes for x in operands))
        ]
    )


_NAMES = "exp expm1 log log2 log10 log1p erf sin cos tan asin acos atan atan2 hypot"
FUNCTIONS: dict[str, Callable[..., Register]] = {
    name: partial(_library, name) for name in f"{_NAMES} sinh cosh tanh asinh acosh atanh".split()
}
FUNCTIONS["power"] = partial(_library, "pow")
FUNCTIONS["sigmoid"] = lambda x: 1 / (1 + FUNCTIONS["exp"](-x))
