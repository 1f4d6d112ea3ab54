"""AdamW and its relatives."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from tensorweld._tensor.elementwise import sqrt, where
from tensorweld._tensor.tensor import Tensor
from tensorweld.optim._base import Optimiser, Tensors

# What a rarely seen feature leaves behind shrinks at every step until it is subnormal, and such
# numbers stall some processors. So magnitudes below this become zero. It is large enough that its
# square, times 1 - beta2, is still a normal float32.
_FLOOR = 2.0**-55


@dataclass(frozen=True)
class _Moments(Optimiser):
    """Moves each weight by a running mean of its gradient over the root of that of the square."""

    slots: ClassVar[tuple[str, ...]] = ("momentum", "velocity")

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        self._check("eps", "weight_decay")
        if not all(0 <= beta < 1 for beta in self._pair("betas")):
            raise self._refusal("betas", "two numbers from 0 up to, but not including, 1")
        super().__post_init__()

    def apply(
        self, weight: Tensor, gradient: Tensor, slots: Tensors, scalars: Tensors
    ) -> tuple[Tensor, dict[str, Tensor]]:
        first, second = self.betas
        floor = min(_FLOOR, self.eps * 2.0**-24)  # never more than a rounding error beside eps
        gradient = _flushed(gradient, floor)
        momentum = _flushed(first * slots["momentum"] + (1 - first) * gradient, floor)
        velocity = second * slots["velocity"] + (1 - second) * (gradient * gradient)
        velocity = where(velocity < floor * floor, 0, velocity)
        if self.weight_decay:
            weight = _flushed(weight * scalars["kept"], floor * floor)
        weight = weight - scalars["rate"] * (momentum / self._divisor(velocity, scalars))
        return self._limited(weight), {"momentum": momentum, "velocity": velocity}

    def _divisor(self, velocity: Tensor, scalars: Tensors) -> Tensor:
        return sqrt(velocity) + scalars["eps"]


@dataclass(frozen=True)
class AdamW(_Moments):
    """Adam with decoupled weight decay. The defaults are PyTorch's.

    `bias_correction=False, weight_limits=(-1.98, 1.98)` gives bullet's. See `Optimiser` for the
    settings that all optimisers share.
    """

    _: KW_ONLY
    bias_correction: bool = True

    def scalars(self, xp: Any, step: Any, lr: Any) -> dict[str, Any]:
        first, second = self.betas if self.bias_correction else (0.0, 0.0)
        root = xp.sqrt(1 - second**step)  # moved out of the divisor, to save a division
        return {
            "kept": 1 - lr * self.weight_decay,
            "rate": lr * root / (1 - first**step),
            "eps": self.eps * root,
        }


@dataclass(frozen=True)
class RAdam(_Moments):
    """Rectified Adam, which uses momentum alone until the second moment can be trusted.

    As in bullet, and unlike in PyTorch, the rectified rate scales the weight decay too.
    """

    weight_decay: float = 0.0

    def scalars(self, xp: Any, step: Any, lr: Any) -> dict[str, Any]:
        first, second = self.betas
        most, faded = 2 / (1 - second) - 1, second**step
        length = most - 2 * step * faded / (1 - faded)
        trusted = length > 5
        length, most = xp.where(trusted, length, 5.0), max(most, 5.0)  # keeps the root real
        variance = (length - 4) / (most - 4) * (length - 2) / length * most / (most - 2)
        rate = lr * xp.where(trusted, xp.sqrt((1 - faded) * variance), 1.0) / (1 - first**step)
        return {"kept": 1 - rate * self.weight_decay, "rate": rate, "trusted": trusted}

    def _divisor(self, velocity: Tensor, scalars: Tensors) -> Tensor:
        return where(scalars["trusted"] > 0, sqrt(velocity) + self.eps, 1)


@dataclass(frozen=True)
class Ranger(RAdam):
    """RAdam with lookahead: every `k` steps, a slow copy moves `alpha` of the way to the weights,
    and the weights go back to it.

    The slow copy starts as the first weights. `slow_start="zeros"` starts it as bullet does, which
    shrinks every weight at step `k`.
    """

    slots: ClassVar[tuple[str, ...]] = ("momentum", "velocity", "slow")

    betas: tuple[float, float] = (0.99, 0.999)
    weight_decay: float = 0.01
    _: KW_ONLY
    alpha: float = 0.5
    k: int = 6
    slow_start: Literal["weights", "zeros"] = "weights"

    def __post_init__(self) -> None:
        self._check("alpha")
        if self.alpha > 1:
            raise self._refusal("alpha", "from 0 to 1")
        if not isinstance(self.k, int) or self.k < 1:
            raise self._refusal("k", "a whole number from 1 up")
        if self.slow_start not in ("weights", "zeros"):
            raise self._refusal("slow_start", "'weights' or 'zeros'")
        super().__post_init__()
        if self.sparse:
            raise self._refusal("sparse", "False, since lookahead moves every row")

    def scalars(self, xp: Any, step: Any, lr: Any) -> dict[str, Any]:
        return super().scalars(xp, step, lr) | {"first": step == 1, "due": step % self.k == 0}

    def apply(
        self, weight: Tensor, gradient: Tensor, slots: Tensors, scalars: Tensors
    ) -> tuple[Tensor, dict[str, Tensor]]:
        slow, due = slots["slow"], scalars["due"] > 0
        if self.slow_start == "weights":
            slow = where(scalars["first"] > 0, self._limited(weight), slow)
        fast, moments = super().apply(weight, gradient, slots, scalars)
        between = self.alpha * fast + (1 - self.alpha) * slow
        return where(due, between, fast), moments | {"slow": where(due, between, slow)}


def _flushed(x: Tensor, floor: float) -> Tensor:
    return where(abs(x) < floor, 0, x)
