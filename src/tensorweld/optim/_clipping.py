"""Limits on the size of gradients."""

from __future__ import annotations

import functools
import operator
from typing import Any, TypeVar

from tensorweld import tree
from tensorweld._core import dtypes
from tensorweld._core.errors import InputError
from tensorweld._tensor.creation import asarray, zeros
from tensorweld._tensor.elementwise import clip, sqrt, where
from tensorweld._tensor.operands import floating, widened
from tensorweld._tensor.tensor import Tensor

_Tree = TypeVar("_Tree")


def global_norm(gradients: Any) -> Tensor:
    """The Euclidean length of all the tensors of a tree together."""
    wide = [Tensor(widened(floating(x))) for x in tree.leaves(gradients)]
    squares = [(x * x).sum() for x in wide] or [zeros((), dtype=dtypes.float32)]
    return sqrt(functools.reduce(operator.add, squares))


def clip_by_global_norm(gradients: _Tree, limit: float) -> _Tree:
    """`gradients`, all scaled by one factor so that their `global_norm` is at most `limit`."""
    _check("clip_by_global_norm", limit)
    norm = global_norm(gradients)
    factor = where(norm <= limit, 1, limit / norm)
    scaled: _Tree = tree.map(lambda x: (factor * x).astype(asarray(x).dtype), gradients)
    return scaled


def clip_by_value(gradients: _Tree, limit: float) -> _Tree:
    """`gradients` with each element clamped to between `-limit` and `limit`."""
    _check("clip_by_value", limit)
    clamped: _Tree = tree.map(lambda x: clip(x, -limit, limit), gradients)
    return clamped


def _check(name: str, limit: Any) -> None:
    if not isinstance(limit, Tensor) and not limit > 0:
        raise InputError(f"{name}: the limit must be positive, not {limit!r}")
