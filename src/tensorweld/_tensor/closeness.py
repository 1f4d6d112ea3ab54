"""Comparison within a tolerance."""

from __future__ import annotations

from tensorweld._flags import check_flags
from tensorweld._tensor.elementwise import abs, add, isfinite, isnan, multiply
from tensorweld._tensor.operands import Operand, promoted, widened
from tensorweld._tensor.tensor import Tensor


def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    check_flags("isclose", equal_nan=equal_nan)
    x, y = (Tensor(widened(node)) for node in promoted(a, b, floating=True))
    close = ((abs(x - y) <= add(atol, multiply(rtol, abs(y)))) & isfinite(y)) | (x == y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere, as a tensor without axes."""
    check_flags("allclose", equal_nan=equal_nan)
    return isclose(a, b, rtol, atol, equal_nan).all()
