"""SGD and Adam, whose weight decay is part of the gradient."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from tensorweld._tensor.tensor import Tensor
from tensorweld.optim._adam import _FLOOR, AdamW, _flushed
from tensorweld.optim._base import Optimiser, Tensors


@dataclass(frozen=True)
class SGD(Optimiser):
    """Gradient descent with momentum, as in PyTorch: the momentum is a decaying sum of gradients.

    See `Optimiser` for the settings that all optimisers share.
    """

    slots: ClassVar[tuple[str, ...]] = ("momentum",)

    momentum: float = 0.0
    _: KW_ONLY
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        self._check("momentum", "weight_decay")
        if self.momentum >= 1:
            raise self._refusal("momentum", "less than 1")
        super().__post_init__()

    def scalars(self, xp: Any, step: Any, lr: Any) -> dict[str, Any]:
        return {"rate": lr}

    def apply(
        self, weight: Tensor, gradient: Tensor, slots: Tensors, scalars: Tensors
    ) -> tuple[Tensor, dict[str, Tensor]]:
        momentum = slots["momentum"]
        if self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        if self.momentum:
            momentum = _flushed(self.momentum * momentum + gradient, _FLOOR * _FLOOR)
            gradient = gradient + self.momentum * momentum if self.nesterov else momentum
        return self._limited(weight - scalars["rate"] * gradient), {"momentum": momentum}


@dataclass(frozen=True)
class Adam(AdamW):
    """Adam as in PyTorch: there is no weight decay by default, and any is added to the gradient."""

    weight_decay: float = 0.0

    def scalars(self, xp: Any, step: Any, lr: Any) -> dict[str, Any]:
        return super().scalars(xp, step, lr) | {"kept": 1.0}

    def apply(
        self, weight: Tensor, gradient: Tensor, slots: Tensors, scalars: Tensors
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        return super().apply(weight, gradient, slots, scalars)
