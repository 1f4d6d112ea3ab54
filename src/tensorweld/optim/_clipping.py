"""Limits on the size of gradients."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from tensorweld import tree
from tensorweld._core import dtypes
from tensorweld._core.errors import InputError
from tensorweld._tensor.creation import asarray, ones_like, zeros
from tensorweld._tensor.elementwise import clip, where
from tensorweld._tensor.operands import floating, widened
from tensorweld._tensor.statistics import root
from tensorweld._tensor.tensor import Tensor

_Tree = TypeVar("_Tree")

_TINY = 2.0**-40  # above this, a float32 norm loses nothing to squares that underflow


def global_norm(gradients: Any) -> Tensor:
    """The Euclidean length of all the tensors of a tree together."""
    length, scale = _scaled_norm(gradients, tiny=True)
    return length / scale


def _scaled_norm(gradients: Any, tiny: bool) -> tuple[Tensor, Tensor]:
    """The norm of `gradients * scale`, and that scale: a power of two that keeps squares in range.

    The sums for all the scales are taken side by side. Finding the largest element first would
    read everything twice. Without `tiny`, a norm below `_TINY` may lose its digits.
    """
    parts = [Tensor(widened(floating(x))) for x in tree.leaves(gradients)]
    parts = parts or [zeros((), dtype=dtypes.float32)]
    dtype = functools.reduce(dtypes.promote, [x.dtype for x in parts])
    parts, limits = [x.astype(dtype) for x in parts], dtypes.finfo(dtype)
    far = 2.0 ** (2 * limits.maxexp // 3)

    def squares(terms: Iterable[Tensor]) -> Tensor:
        return functools.reduce(operator.add, [(x * x).sum() for x in terms])

    plain = squares(parts)
    # The rest cannot count beside an overflow, and as subnormals would stall some processors.
    least = far * math.sqrt(limits.smallest_normal)
    shrunk = squares(where(abs(x) > least, x, 0) * (1 / far) for x in parts)
    total = where(plain == math.inf, shrunk, plain)
    scale = where(plain == math.inf, 1 / far, ones_like(plain))
    if tiny:
        grown = squares(where(abs(x) < far**-0.5, x, 0) * far for x in parts)
        total, scale = where(plain < 1 / far, grown, total), where(plain < 1 / far, far, scale)
    return root(total), scale


def clip_by_global_norm(gradients: _Tree, limit: float) -> _Tree:
    """`gradients`, all scaled by one factor so that their `global_norm` is at most `limit`."""
    _check("clip_by_global_norm", limit)
    length, scale = _scaled_norm(gradients, tiny=isinstance(limit, Tensor) or limit < _TINY)
    # In two steps, since neither the norm nor the whole factor need fit.
    within = length / scale <= limit
    scale, factor = where(within, 1, scale), where(within, 1, limit / where(within, 1, length))
    scaled: _Tree = tree.map(lambda x: (factor * (scale * x)).astype(asarray(x).dtype), gradients)
    return scaled


def clip_by_value(gradients: _Tree, limit: float) -> _Tree:
    """`gradients` with each element clamped to between `-limit` and `limit`."""
    _check("clip_by_value", limit)
    clamped: _Tree = tree.map(lambda x: clip(x, -limit, limit), gradients)
    return clamped


def _check(name: str, limit: Any) -> None:
    if not isinstance(limit, Tensor) and not limit > 0:
        raise InputError(f"{name}: the limit must be positive, not {limit!r}")
