"""SGD, Adam and Adagrad, whose weight decay is part of the gradient."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from tensorweld._tensor.elementwise import sqrt
from tensorweld._tensor.tensor import Tensor
from tensorweld.optim._adam import _FLOOR, AdamW, _flushed
from tensorweld.optim._base import Optimiser, Tensors, _Size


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


@dataclass(frozen=True)
class Adagrad(Optimiser):
    """Divides each gradient by the root of the sum of its squares so far, as in PyTorch.

    With `row_wise`, each row of a weight has one such sum, of its mean square, and so the state of
    a table is small. See `Optimiser` for the settings that all optimisers share.
    """

    slots: ClassVar[tuple[str, ...]] = ("sum",)

    lr: float = 1e-2
    _: KW_ONLY
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    row_wise: bool = False

    def __post_init__(self) -> None:
        self._check("lr_decay", "weight_decay", "initial_accumulator_value", "eps")
        super().__post_init__()

    def scalars(self, xp: Any, step: Any, lr: Any) -> dict[str, Any]:
        return {"rate": lr / (1 + (step - 1) * self.lr_decay)}

    def apply(
        self, weight: Tensor, gradient: Tensor, slots: Tensors, scalars: Tensors
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * weight
        square = gradient * gradient
        if self.row_wise and weight.ndim > 1:
            square = square.mean(axis=tuple(range(1, weight.ndim)), keepdims=True)
        total = slots["sum"] + square
        root = sqrt(total + self.initial_accumulator_value)
        weight = weight - scalars["rate"] * (gradient / (root + self.eps))
        return self._limited(weight), {"sum": total}

    def _slot_shape(self, shape: tuple[_Size, ...]) -> tuple[_Size | int, ...]:
        return (*shape[:1], *(1 for _ in shape[1:])) if self.row_wise else shape
