"""Dropout. Its mask is a function of a key, so the backward pass need not store it."""

from __future__ import annotations

from tensorweld import random
from tensorweld._core.errors import InputError
from tensorweld._tensor.elementwise import where
from tensorweld._tensor.operands import Operand, floating, widened
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._module import Module


def dropout(x: Operand, p: float, key: Operand) -> Tensor:
    """`x` with each element zeroed with probability `p`, and the rest scaled to keep the mean."""
    values, kept = Tensor(floating(x)), 1 - _checked(p)
    if kept == 1:
        return values
    scaled = Tensor(widened(values._node)) * (1 / kept if kept else 0.0)
    return where(random.bernoulli(key, kept, values.shape), scaled.astype(values.dtype), 0)


def _checked(p: float) -> float:
    if not 0 <= p <= 1:
        raise InputError(f"dropout: p must be from 0 to 1, not {p!r}")
    return p


class Dropout(Module):
    """`dropout` in training, when each call needs a fresh `key`; nothing after `eval()`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = _checked(p)

    def __call__(self, x: Operand, key: Operand | None = None) -> Tensor:
        if not (self.training and self.p):
            return Tensor(floating(x))
        if key is None:
            raise InputError(
                "Dropout needs a key in training: pass key=tw.random.fold_in(key, step), or call "
                "eval() on the model"
            )
        return dropout(x, self.p, key)
