"""Steps on numbers that stand for reals at some scale, and how the scales are made to agree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from .._errors import ChessError
from .._networks.rescaling import MOST_FACTOR, Rescaling
from .description import Op, Step, StepType

_WORDS = {
    "product": "sum", "multiply": "product", "clamp": "clamped", "rescale": "scaled",
    "add": "total", "subtract": "difference", "concat": "joined", "slice": "part",
    "select": "chosen", "offset": "moved", "load": "values",
}  # fmt: skip
_SMALL_SCALE = 1 << 16  # up to which engines multiply by the evaluation's scale in 32 bits
_LONGEST_FRACTION = 1 << 24


class NoIntegerFormError(ChessError):
    """Its text is the cause alone."""


class Value(NamedTuple):
    """A step's numbers. A constant factor in the network changes only what they stand for."""

    step: Step
    scale: float
    stem: str  # with which the names of the steps that follow begin

    @property
    def is_real(self) -> bool:
        return self.step.type == "f64"


def whole(number: float) -> int | None:
    """Scales come from float32 constants too, so they are only so exact."""
    return round(number) if math.isclose(number, round(number), rel_tol=1e-6) else None


class Steps:
    def __init__(self) -> None:
        self.made: dict[str, Step] = {}

    def add(
        self, op: Op, stem: str, type: StepType, width: int, scale: float, **settings: Any
    ) -> Value:
        first = stem if op == "accumulate" else f"{stem}_{_WORDS.get(op, op)}"
        names = itertools.chain([first], (f"{first}{n}" for n in itertools.count(2)))
        name, scale = next(x for x in names if x not in self.made), whole(scale) or scale
        self.made[name] = Step(name, op, type, width, scale, **settings)
        return Value(self.made[name], scale, stem)

    def of(self, op: Op, operands: Sequence[Value], **settings: Any) -> Value:
        """By default, as wide as its first operand and at the same scale."""
        first, stems = operands[0], {x.stem for x in operands}
        is_real = any(x.is_real for x in operands)
        usual: dict[str, Any] = {
            "stem": first.stem.partition("_")[0] if len(stems) > 1 else first.stem,
            "type": "f64" if is_real else "i32",
            "width": first.step.width,
            "scale": first.scale,
        }
        return self.add(op, inputs=tuple(x.step.name for x in operands), **usual | settings)

    def real(self, x: Value) -> Value:
        if x.is_real and x.scale == 1:
            return x
        return self.of("real", [x], type="f64", scale=1, by=x.scale)

    def rescaled(self, x: Value, how: Rescaling) -> Value:
        if x.is_real or (how.times == how.over == 1 and x.step.type != "i64"):
            return x
        rounding, bits = how.rounding if how.over > 1 else None, how.bits
        settings = {"times": how.times, "over": how.over, "rounding": rounding, "bits": bits}
        return self.of("rescale", [x], scale=x.scale * how.times / how.over, **settings)

    def alike(self, op: str, values: Sequence[Value]) -> list[Value]:
        """At one scale: a bias's, as engines divide a sum by its excess, or else the finest."""
        if any(x.is_real for x in values):
            return [*map(self.real, values)]
        biases = [x.scale for x in values if x.step.op == "load"]
        scales = [x.scale for x in values]
        for target in (*biases, max(scales)):
            if all(whole(x / target) or whole(target / x) for x in scales):
                return [self._at(x, target) for x in values]
        shown = " and ".join(f"{x.step.name} at {x.scale:.9g}" for x in values)
        raise NoIntegerFormError(
            f"{op} meets the scales of {shown}, of which neither is a multiple of the other; "
            "change the save list, or say with chess.rescale what the engine does"
        )

    def _at(self, x: Value, scale: float) -> Value:
        times, over = whole(scale / x.scale) or 1, whole(x.scale / scale) or 1
        if max(times, over) > MOST_FACTOR:
            raise NoIntegerFormError(f"the scale of {x.step.name}, {x.scale:g}, outgrows 32 bits")
        return self.rescaled(x, Rescaling(times, over, "zero", 32, False))

    def number(self, x: Value, value: float) -> float:
        """`value` at the scale of `x`."""
        if x.is_real:
            return value * x.scale
        if not abs(value * x.scale) <= MOST_FACTOR:
            raise NoIntegerFormError(
                f"{value:g} at the scale of {x.step.name}, {x.scale:g}, outgrows 32 bits; say "
                "with chess.rescale where the engine shifts or divides"
            )
        return round(value * x.scale)

    def evaluation(self, x: Value, unit: float) -> Value:
        """`x` at the scale `unit`, cut towards zero."""
        if x.is_real:
            return self.of("cut", [self.real(x)], type="i32", scale=unit, by=unit)
        times, over = whole(unit), whole(x.scale)
        if times and times == over:
            return x
        if not (times and over and max(times, over) <= MOST_FACTOR):
            ratio = Fraction(unit / x.scale).limit_denominator(_LONGEST_FRACTION)
            times, over = ratio.as_integer_ratio()
        if not 0 < times <= MOST_FACTOR or x.scale > MOST_FACTOR:
            raise NoIntegerFormError(f"the output's scale, {x.scale:g}, does not suit 32 bits")
        is_small = x.scale <= _SMALL_SCALE and times == unit
        return self.rescaled(x, Rescaling(times, over, "zero", 32 if is_small else 64, True))
