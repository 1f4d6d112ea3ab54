"""The affine layer."""

from __future__ import annotations

from dataclasses import dataclass

from tensorweld._core.errors import ShapeError
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn import SparseTensor


@dataclass(frozen=True, eq=False)
class Affine:
    """`x @ weights + bias`, for a dense or a sparse `x`. `GraphBuilder.affine` makes one.

    `weights` is `[inputs, outputs]`. `bias` is `[outputs]`, or `[columns, outputs]` for a layer
    that takes `[batch, columns, inputs]`.
    """

    name: str
    weights: Tensor
    bias: Tensor

    def __call__(self, x: Tensor | SparseTensor) -> Tensor:
        x = x if isinstance(x, SparseTensor) else asarray(x)
        shape, expected = tuple(x.shape), (*self.bias.shape[:-1], self.weights.shape[0])
        if shape[-len(expected) :] != expected:
            raise ShapeError(
                f"layer {self.name!r} takes a tensor whose shape ends in {expected}, not {shape}"
            )
        return x @ self.weights + self.bias
