"""Loss functions. Each gives one value for each sample, and leaves the mean to its caller."""

from __future__ import annotations

import numbers

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._tensor import statistics
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.elementwise import where
from tensorweld._tensor.manipulation import expand_dims
from tensorweld._tensor.operands import as_axis, floating, widened, with_size
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._activations import log_softmax
from tensorweld.nn._lookups import pick
from tensorweld.nn._pointwise_losses import weighted


def softmax_cross_entropy(
    logits: Tensor,
    target: Tensor,
    axis: int = -1,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of `softmax(logits)` along `axis`, which leaves the shape.

    Args:
        target: probabilities in the shape of `logits`, or integer classes without `axis`.
        ignore_index: a class whose samples have a loss and a gradient of 0. torch's mean does not
            count them: it is `losses.sum() / (target != ignore_index).sum()`.
        label_smoothing: the share of the target that is spread evenly over all classes.
    """
    _check_settings(ignore_index, label_smoothing)
    scores, wanted = floating(logits), asarray(target)._node
    along = as_axis("softmax_cross_entropy", axis, scores.rank)
    wide, samples = Tensor(widened(scores)), with_size(scores.shape, along)
    if dtypes.is_integer(wanted.dtype) and wanted.shape == samples:
        losses = _of_classes(wide, Tensor(wanted), along, ignore_index, label_smoothing)
        return losses.astype(scores.dtype)
    if dtypes.is_integer(wanted.dtype) or wanted.shape != scores.shape:
        raise ShapeError(
            f"softmax_cross_entropy: logits {scores.type} need probabilities of that shape, or "
            f"integer classes of shape {samples}, not {wanted.type}"
        )
    if ignore_index is not None:
        raise InputError("softmax_cross_entropy: ignore_index needs classes, not probabilities")
    logarithms = log_softmax(wide, along)
    total = statistics.sum(weighted(Tensor(wanted), logarithms), axis=along)
    total = _smoothed(total, logarithms, along, label_smoothing)
    return -total.astype(dtypes.promote(scores.dtype, wanted.dtype))


def _check_settings(ignore_index: object, smoothing: object) -> None:
    if not (ignore_index is None or isinstance(ignore_index, numbers.Integral)):
        raise InputError(
            f"softmax_cross_entropy: ignore_index must be an integer or None, not {ignore_index!r}"
        )
    if not (isinstance(smoothing, numbers.Real) and 0 <= float(smoothing) <= 1):
        raise InputError(
            f"softmax_cross_entropy: label_smoothing must be from 0 to 1, not {smoothing!r}"
        )


def _of_classes(
    scores: Tensor, classes: Tensor, axis: int, ignore_index: int | None, smoothing: float
) -> Tensor:
    source = classes._node.op
    subject = f"input {source.title!r}" if isinstance(source, ops.Parameter) else "class"
    ignored = None if ignore_index is None else classes == int(ignore_index)
    if ignored is not None:  # the logits of padding may be NaN, which must not reach a gradient
        scores = where(expand_dims(ignored, axis=axis), 0, scores)
        classes = where(ignored, 0, classes)
    logarithms = log_softmax(scores, axis)
    by_class = ops.move_axis(logarithms._node, axis, scores.ndim - 1)
    picked = Tensor(pick(by_class, classes._node, subject))
    losses = -_smoothed(picked, logarithms, axis, smoothing)
    return losses if ignored is None else where(ignored, 0, losses)


def _smoothed(expected: Tensor, logarithms: Tensor, axis: int, smoothing: float) -> Tensor:
    if not smoothing:
        return expected
    share = float(smoothing)
    spread = share * statistics.mean(logarithms, axis=axis)
    return spread.astype(expected.dtype) if share == 1 else (1 - share) * expected + spread
