"""Schedules for the learning rate, and for the weight of the game's result in the target.

A schedule is any function from a `Moment` to a number. A plain number is a constant schedule.
"""

from __future__ import annotations

import ast
import math
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any, NamedTuple, cast

from ._errors import ChessError

__all__ = [
    "Constant",
    "CosineDecay",
    "Drop",
    "ExponentialDecay",
    "Linear",
    "LinearDecay",
    "Moment",
    "Schedule",
    "Sequence",
    "Step",
    "Warmup",
    "parse",
]


class Moment(NamedTuple):
    """A place in a run. `superbatch` counts from 1 to `last`; `batch` from 0, within it."""

    superbatch: int
    batch: int
    last: int
    batches: int


Schedule = Callable[[Moment], float]
_MOST_CHARACTERS, _DEEPEST = 20_000, 100


@dataclass(frozen=True)
class _Checked:
    """Checks each field against its annotation, and gives equal settings one spelling."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kind = getattr(self, field.name), str(field.type)
            subject = f"{type(self).__name__}: {field.name}"
            if isinstance(value, bool) != (kind == "bool"):
                raise ChessError(f"{subject} cannot be {value!r}")
            if kind.startswith("Schedule"):
                value = as_schedule(value)
            elif kind == "float":
                if not (
                    isinstance(value, numbers.Real)
                    and 0 <= cast(float, value) <= sys.float_info.max
                ):
                    raise ChessError(f"{subject} must be a finite number from 0 up, not {value!r}")
                value = float(value)
            elif kind == "int" or (kind == "int | None" and value is not None):
                if not (isinstance(value, numbers.Integral) and int(value) >= 1):
                    raise ChessError(f"{subject} must be a whole number from 1 up, not {value!r}")
                value = int(value)
            object.__setattr__(self, field.name, value)

    def __str__(self) -> str:
        given = (f.name for f in fields(self) if getattr(self, f.name) is not f.default)
        values = (getattr(self, name) for name in given)
        return f"{type(self).__name__}({', '.join(map(describe, values))})"


@dataclass(frozen=True)
class Constant(_Checked):
    """Always `value`."""

    value: float

    def __call__(self, at: Moment) -> float:
        return self.value

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True)
class Drop(_Checked):
    """`start` up to and including superbatch `drop`, and then `start * gamma`."""

    start: float
    gamma: float
    drop: int

    def __call__(self, at: Moment) -> float:
        return self.start if at.superbatch <= self.drop else self.start * self.gamma


@dataclass(frozen=True)
class Step(_Checked):
    """`start`, multiplied by `gamma` after every `step` superbatches."""

    start: float
    gamma: float
    step: int

    def __call__(self, at: Moment) -> float:
        return self.start * self.gamma ** ((at.superbatch - 1) // self.step)


@dataclass(frozen=True)
class _Decay(_Checked):
    initial: float
    final: float
    final_superbatch: int | None = None

    def _fraction(self, at: Moment) -> float:
        return min(at.superbatch / (self.final_superbatch or at.last), 1)


class LinearDecay(_Decay):
    """A straight line that reaches `final` at `final_superbatch`, which is the last by default.

    As in bullet, all the decays have taken their first step by superbatch 1.
    """

    def __call__(self, at: Moment) -> float:
        fraction = self._fraction(at)
        return (1 - fraction) * self.initial + fraction * self.final


class CosineDecay(_Decay):
    """Like `LinearDecay`, along half a cosine wave."""

    def __call__(self, at: Moment) -> float:
        fraction = (1 - math.cos(math.pi * self._fraction(at))) / 2
        return (1 - fraction) * self.initial + fraction * self.final


class ExponentialDecay(_Decay):
    """Like `LinearDecay`, by the same factor in each superbatch."""

    def __call__(self, at: Moment) -> float:
        fraction = self._fraction(at)
        return math.pow(self.initial, 1 - fraction) * math.pow(self.final, fraction)


@dataclass(frozen=True)
class Linear(_Checked):
    """A straight line from `start` in the first superbatch to `end` in the last."""

    start: float
    end: float

    def __call__(self, at: Moment) -> float:
        fraction = (at.superbatch - 1) / max(at.last - 1, 1)
        return (1 - fraction) * self.start + fraction * self.end


@dataclass(frozen=True)
class Warmup(_Checked):
    """A straight ramp up to `inner` over the first `batches` batches.

    With `hyperbola` it is bullet's `inner / (batches - batch)`, which stays low until its last few
    batches and is cut short by the end of the first superbatch.
    """

    inner: Schedule
    batches: int
    hyperbola: bool = False

    def __call__(self, at: Moment) -> float:
        if self.hyperbola:
            return self.inner(at) / (max(self.batches - at.batch, 1) if at.superbatch == 1 else 1)
        done = (at.superbatch - 1) * at.batches + at.batch
        return self.inner(at) * min((done + 1) / self.batches, 1)


@dataclass(frozen=True)
class Sequence(_Checked):
    """`first` for `length` superbatches and then `second`, each as if it were a run of its own."""

    first: Schedule
    second: Schedule
    length: int

    def __call__(self, at: Moment) -> float:
        if at.superbatch <= self.length:
            return self.first(at._replace(last=self.length))
        rest = at._replace(superbatch=at.superbatch - self.length, last=at.last - self.length)
        return self.second(rest)


_KINDS = (
    Constant,
    Drop,
    Step,
    LinearDecay,
    CosineDecay,
    ExponentialDecay,
    Linear,
    Warmup,
    Sequence,
)


def parse(text: str) -> Schedule:
    """A schedule written as in Python, such as `"Warmup(CosineDecay(1e-3, 1e-5), 200)"`.

    Case and underscores in its names do not matter. Nothing in `text` is run as code.
    """
    line = " ".join(text.split())
    shown = repr(text if len(text) <= 200 else f"{line[:60]}...")
    depth = max(accumulate((c in "([{") - (c in ")]}") for c in f" {line[:_MOST_CHARACTERS]}"))
    if len(line) > _MOST_CHARACTERS or depth > _DEEPEST:
        raise ChessError(
            f"cannot read {shown}: a schedule may have at most {_MOST_CHARACTERS:,} characters, "
            f"and brackets {_DEEPEST} deep"
        )
    try:
        return as_schedule(_value(ast.parse(line, mode="eval").body))
    # Python's parser calls a long chain of operators a lack of memory.
    except (
        SyntaxError,
        TypeError,
        ValueError,
        OverflowError,
        RecursionError,
        MemoryError,
    ) as error:
        cause = f"{error}; " if isinstance(error, ChessError | TypeError) else ""
        raise ChessError(
            f"cannot read {shown}: {cause}expected a number such as 0.001, or a schedule such as "
            f"CosineDecay(0.001, 1e-5), from {', '.join(kind.__name__ for kind in _KINDS)}"
        ) from None


def _value(node: ast.expr) -> Any:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return ast.literal_eval(node)
    kinds = {kind.__name__.lower(): kind for kind in _KINDS}
    if (kind := kinds.get(node.func.id.lower().replace("_", ""))) is None:
        raise ChessError(f"there is no schedule {node.func.id!r}")
    keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
    if len(keywords) < len(node.keywords):
        raise ChessError(f"an argument of {kind.__name__} is given twice")
    return kind(*map(_value, node.args), **keywords)


def as_schedule(value: Any) -> Schedule:
    if isinstance(value, str):
        return parse(value)
    schedule: Schedule = value if callable(value) else Constant(value)
    return schedule


def describe(value: object) -> str:
    """Text that is the same in every process, which a function's `repr` is not."""
    if callable(value) and not isinstance(value, _Checked):
        return str(getattr(value, "__name__", type(value).__name__))
    return str(value)
