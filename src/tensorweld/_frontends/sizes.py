"""Deciding about run-time sizes, which Python cannot compare.

A translation is made while one call's sizes are at hand. It decides by those, and notes what it has
assumed, so that its code serves just the calls for which it would have decided alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensorweld._core.index import Dim as Dim
from tensorweld._core.index import Symbol as Symbol
from tensorweld._core.index import known, never_negative

Sizes = Mapping[Symbol, int]


@dataclass
class Assumptions:
    sizes: Sizes
    margins: dict[Dim, None] = field(default_factory=dict)  # none is negative
    gaps: dict[Dim, None] = field(default_factory=dict)  # none is 0

    def hold_for(self, sizes: Sizes) -> bool:
        fits = all(known(margin, sizes) >= 0 for margin in self.margins)
        return fits and all(known(gap, sizes) != 0 for gap in self.gaps)


_CURRENT: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


@contextmanager
def assuming(sizes: Sizes) -> Iterator[Assumptions]:
    token = _CURRENT.set(made := Assumptions(sizes))
    try:
        yield made
    finally:
        _CURRENT.reset(token)


def _current() -> Assumptions:
    """Inside a user's own `jit` no sizes are at hand, and a decision raises `TraceError`."""
    return _CURRENT.get() or Assumptions({})


def at_least(first: Dim, second: Dim) -> bool:
    margin, shortfall = first - second, second - first - 1
    if never_negative(margin) or never_negative(shortfall):
        return never_negative(margin)
    holds = known(margin, _current().sizes) >= 0
    _current().margins[margin if holds else shortfall] = None
    return holds


def same(first: Dim, second: Dim) -> bool:
    gap = first - second
    if never_negative(gap - 1) or never_negative(-gap - 1):
        return False
    if known(gap, _current().sizes) != 0:
        _current().gaps[gap] = None
        return False
    return at_least(first, second) and at_least(second, first)


def fixed(size: Dim) -> int:
    """The number that `size` is now. Another needs another translation."""
    number = known(size, _current().sizes)
    same(size, number)
    return number


def least(first: Dim, second: Dim) -> Dim:
    return second if at_least(first, second) else first


def greatest(first: Dim, second: Dim) -> Dim:
    return first if at_least(first, second) else second
