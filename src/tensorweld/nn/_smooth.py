"""The activations of dense networks. 16-bit inputs are rounded once, at the end."""

from __future__ import annotations

import math
from typing import Literal

from tensorweld._core.errors import InputError
from tensorweld._tensor.elementwise import erf, exp, expm1, log1p, where
from tensorweld._tensor.operands import Operand, floating, widened
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._activations import sigmoid


def _wide(x: Operand) -> tuple[Tensor, object]:
    node = floating(x)
    return Tensor(widened(node)), node.dtype


def gelu(x: Operand, approximate: bool | Literal["none", "tanh"] = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or the usual tanh form of that.

    `approximate` chooses the latter with True, or as in torch with `"tanh"` in place of `"none"`.
    """
    if isinstance(approximate, str | bytes):
        if approximate not in ("none", "tanh"):
            raise InputError(
                f"gelu: approximate must be 'none', 'tanh', True or False, not {approximate!r}"
            )
        approximate = approximate == "tanh"
    x, dtype = _wide(x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        return (x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))).astype(dtype)
    return (0.5 * x * (1 + erf(x * math.sqrt(0.5)))).astype(dtype)


def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)`."""
    x, dtype = _wide(x)
    return (x * sigmoid(x)).astype(dtype)


def leaky_relu(x: Operand, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `slope * x` elsewhere."""
    x, dtype = _wide(x)
    return where(x > 0, x, slope * x).astype(dtype)


def elu(x: Operand, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x, dtype = _wide(x)
    # The inner choice keeps an overflow in the unused branch out of the gradient.
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x))).astype(dtype)


def softplus(x: Operand) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    x, dtype = _wide(x)
    # Both terms take one side at 0, so that every derivative there is right.
    return (where(x > 0, x, 0) + log1p(exp(where(x > 0, -x, x)))).astype(dtype)


def log_sigmoid(x: Operand) -> Tensor:
    """The logarithm of `sigmoid(x)`, accurate even where that rounds to 0 or 1."""
    return -softplus(-Tensor(floating(x)))
