"""The steps that an engine takes with its integers, which floats have no need of."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal, NamedTuple

import tensorweld as tw
from tensorweld._flags import check_flags

from .._errors import ChessError

ROUNDINGS = ("down", "zero", "nearest")
MOST_FACTOR = 2**31 - 1


class Rescaling(NamedTuple):
    times: int
    over: int
    rounding: str
    bits: int
    final: bool


# Set while a network's integer form is being worked out.
marker: ContextVar[Callable[[tw.Tensor, Rescaling], tw.Tensor] | None] = ContextVar(
    "what marks a rescaling", default=None
)


def rescale(
    x: tw.Tensor,
    *,
    times: int = 1,
    over: int = 1,
    shift: int = 0,
    rounding: Literal["down", "zero", "nearest"] | None = None,
    bits: Literal[32, 64] = 32,
    final: bool = False,
) -> tw.Tensor:
    """`x` as it is. An engine computes `x * times / over` or `(x * times) >> shift` here.

    That changes the integer that stands for 1, and not what the number means.

    Args:
        rounding: by default down for a `shift` and towards zero for `over`, as in C. "nearest"
            adds half the divisor, and then rounds down.
        bits: the width of the product, and of `x` if that is itself a product. The result has 32.
        final: the result is the evaluation, so no scaling to centipawns follows.
    """
    check_flags("rescale", final=final)
    ranges = {"times": (times, 1, MOST_FACTOR), "over": (over, 1, MOST_FACTOR)}
    for name, (value, low, high) in (ranges | {"shift": (shift, 0, 30)}).items():
        if not (isinstance(value, numbers.Integral) and low <= int(value) <= high):
            raise ChessError(
                f"rescale: {name} must be a whole number from {low} to {high:,}, not {value!r}"
            )
    if shift and over > 1:
        raise ChessError("rescale takes a shift or a divisor; call it twice for both")
    if rounding not in (None, *ROUNDINGS):
        raise ChessError(f"rescale: rounding is one of {', '.join(ROUNDINGS)}, not {rounding!r}")
    if bits not in (32, 64):
        raise ChessError(f"rescale: bits must be 32 or 64, not {bits!r}")
    usual = "down" if shift else "zero"
    how = Rescaling(int(times), int(over) << int(shift), rounding or usual, bits, final)
    return mark(x, how) if (mark := marker.get()) else x
