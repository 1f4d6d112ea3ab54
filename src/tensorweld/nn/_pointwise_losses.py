"""Losses with one value for each element. The mean is left to the caller."""

from __future__ import annotations

import math

from tensorweld._core.errors import InputError, ShapeError
from tensorweld._tensor.elementwise import where
from tensorweld._tensor.operands import Operand, promoted, widened
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._smooth import softplus


def squared_error(prediction: Operand, target: Operand) -> Tensor:
    """`(prediction - target) ** 2`."""
    prediction, target = _pair("squared_error", prediction, target)
    return (prediction - target) * (prediction - target)


def absolute_error(prediction: Operand, target: Operand) -> Tensor:
    """`abs(prediction - target)`. Its gradient where they are equal is 0."""
    prediction, target = _pair("absolute_error", prediction, target)
    return where(prediction - target == 0, 0, abs(prediction - target))


def huber_loss(prediction: Operand, target: Operand, delta: float = 1.0) -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line beyond."""
    if not delta > 0:
        raise InputError(f"huber_loss: delta must be positive, not {delta!r}")
    prediction, target = _pair("huber_loss", prediction, target)
    error = _wide(prediction) - _wide(target)
    # The inner choices keep an infinite error or delta in the unused branch out of the gradient.
    far = abs(error) > delta
    near, line = where(far, 0, error), delta * (where(far, abs(error), 0) - 0.5 * delta)
    return where(far, line, 0.5 * near * near).astype(prediction.dtype)


def sigmoid_cross_entropy(logits: Tensor, target: Operand) -> Tensor:
    """The binary cross-entropy of `sigmoid(logits)` against the probabilities `target`."""
    logits, target = _pair("sigmoid_cross_entropy", logits, target)
    x, chance = _wide(logits), _wide(target)
    loss = weighted(chance, softplus(-x)) + weighted(1 - chance, softplus(x))
    return loss.astype(logits.dtype)


def weighted(chance: Tensor, logarithm: Tensor) -> Tensor:
    """Their product. An outcome that is ruled out and not wanted gives 0, and not 0 × inf."""
    return chance * where((abs(logarithm) == math.inf) & (chance == 0), 0, logarithm)


def _wide(x: Tensor) -> Tensor:
    return Tensor(widened(x._node))


def _pair(name: str, prediction: Operand, target: Operand) -> tuple[Tensor, Tensor]:
    """Broadcasting is refused: `[n, 1]` against `[n]` would compare every pair of samples."""
    first, second = promoted(prediction, target, floating=True)
    if second.rank and first.shape != second.shape:
        raise ShapeError(f"{name}: the target {second.type} must have the shape of {first.type}")
    return Tensor(first), Tensor(second)
