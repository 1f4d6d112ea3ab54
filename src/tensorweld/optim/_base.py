"""What every optimiser shares: its settings, and the split between scalars and elements."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeVar

from tensorweld._core.errors import InputError
from tensorweld._flags import check_flag_fields
from tensorweld._tensor.elementwise import where
from tensorweld._tensor.tensor import Tensor

Tensors = Mapping[str, Tensor]
_Size = TypeVar("_Size")


@dataclass(frozen=True)
class Optimiser:
    """The base of optimisers. A subclass names its `slots`, and defines `scalars` and `apply`.

    Args:
        lr: the learning rate, where a step is given no other.
        lr_scale: multiplies the learning rate. It is meant for `per_tensor`.
        weight_limits: `(lower, upper)`, to which the weights are clamped after each step.
        sparse: update only the rows of a table that a batch names; the other rows and their
            moments stay as they are. Set for the whole optimiser, it applies to each weight that
            is only ever indexed. Set in `per_tensor`, any other kind of weight is an error.
        clip_norm: scale all gradients together, so that their global norm is at most this.
        clip_value: then clamp each element of a gradient to this magnitude.
        per_tensor: other settings for some weights, as in `{"l0b": {"weight_decay": 0}}`.
    """

    slots: ClassVar[tuple[str, ...]] = ()
    """Names of the tensors kept for each weight. They have its shape and start at zero."""

    lr: float = 1e-3
    _: KW_ONLY
    lr_scale: float = 1.0
    weight_limits: tuple[float, float] | None = None
    sparse: bool = False
    clip_norm: float | None = None
    clip_value: float | None = None
    per_tensor: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_flag_fields(self)
        self._check("lr", "lr_scale")
        for setting in ("clip_norm", "clip_value"):
            if (limit := getattr(self, setting)) is not None and not (is_amount(limit) and limit):
                raise self._refusal(setting, "a positive number or None")
        if self.weight_limits is not None:
            limits = self._pair("weight_limits")
            if not limits[0] <= limits[1]:
                raise self._refusal("weight_limits", "(lower, upper) with lower <= upper")
        for name in self.per_tensor:
            self.for_tensor(name)

    def for_tensor(self, name: str) -> Self:
        """This optimiser with the settings that apply to the weight `name`."""
        settings = self.per_tensor.get(name, {})
        shared = ("lr", "clip_norm", "per_tensor")
        allowed = [f.name for f in fields(self) if f.name not in shared]
        if not isinstance(settings, Mapping) or not set(settings) <= set(allowed):
            raise InputError(
                f"{type(self).__name__}: per_tensor[{name!r}] is {settings!r}; "
                f"expected a dict with some of {', '.join(allowed)}"
            )
        return replace(self, **settings, per_tensor={})

    def scalars(self, xp: Any, step: Any, lr: Any) -> dict[str, Any]:
        """The numbers that change from step to step. `step` counts from 1.

        Both arguments are float64 scalars of the array namespace `xp`: NumPy or tensorweld.
        """
        raise NotImplementedError

    def apply(
        self, weight: Tensor, gradient: Tensor, slots: Tensors, scalars: Tensors
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The next weight and slots. It must treat each element on its own."""
        raise NotImplementedError

    def _slot_shape(self, shape: tuple[_Size, ...]) -> tuple[_Size | int, ...]:
        return shape

    def _limited(self, weight: Tensor) -> Tensor:
        if self.weight_limits is None:
            return weight
        lower, upper = self.weight_limits
        weight = where(weight < lower, lower, weight)
        return where(weight > upper, upper, weight)

    def _check(self, *settings: str) -> None:
        for setting in settings:
            if not is_amount(getattr(self, setting)):
                raise self._refusal(setting, "a finite number, 0 or more")

    def _pair(self, setting: str) -> tuple[float, float]:
        """Store the setting as a tuple of floats, which a list from a file is not."""
        try:
            first, second = map(float, getattr(self, setting))
        except (TypeError, ValueError):
            raise self._refusal(setting, "a pair of numbers") from None
        object.__setattr__(self, setting, (first, second))
        return first, second

    def _refusal(self, setting: str, expected: str) -> InputError:
        value = getattr(self, setting)
        return InputError(f"{type(self).__name__}: {setting} must be {expected}, not {value!r}")


def is_amount(value: object) -> bool:
    # Every step asks, and `float` is much the quicker test.
    return isinstance(value, (float, numbers.Real)) and 0 <= float(value) < math.inf


def checked_rate(lr: Any) -> Any:
    if not is_amount(lr):
        raise InputError(f"the learning rate must be a finite number, 0 or more, not {lr!r}")
    return lr
