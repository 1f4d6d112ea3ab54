"""Loss functions. Each gives one value for each sample, and leaves the mean to its caller."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import ShapeError
from tensorweld._tensor import statistics
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.operands import floating, widened
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._activations import log_softmax
from tensorweld.nn._lookups import pick
from tensorweld.nn._pointwise_losses import weighted


def softmax_cross_entropy(logits: Tensor, target: Tensor, axis: int = -1) -> Tensor:
    """The cross-entropy of `softmax(logits)` along `axis`, which leaves the shape.

    `target` is either probabilities in the shape of `logits`, or integer classes without `axis`.
    """
    scores, wanted = floating(logits), asarray(target)._node
    logarithms = log_softmax(Tensor(widened(scores)), axis)
    by_class = ops.move_axis(logarithms._node, axis % scores.rank, scores.rank - 1)
    if dtypes.is_integer(wanted.dtype) and wanted.shape == by_class.shape[:-1]:
        source = wanted.op
        subject = f"input {source.title!r}" if isinstance(source, ops.Parameter) else "class"
        return -Tensor(pick(by_class, wanted, subject)).astype(scores.dtype)
    if dtypes.is_integer(wanted.dtype) or wanted.shape != scores.shape:
        raise ShapeError(
            f"softmax_cross_entropy: logits {scores.type} need probabilities of that shape, or "
            f"integer classes of shape {by_class.shape[:-1]}, not {wanted.type}"
        )
    total = statistics.sum(weighted(Tensor(wanted), logarithms), axis=axis)
    return -total.astype(dtypes.promote(scores.dtype, wanted.dtype))
