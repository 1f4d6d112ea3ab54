"""Operators whose results' sizes depend on data."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends.onnx.graphs import value
from tensorweld._frontends.onnx.operators.table import operator


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return tw.asarray(np.argwhere(value(x != 0)).T)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return tw.take(x, np.flatnonzero(value(condition)), axis=axis)


@operator("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    _, firsts, inverse, counts = np.unique(value(x), True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    found = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return tw.take(x, firsts[order], axis=axis), *(tw.asarray(y, dtype=tw.int64) for y in found)


@operator("NonMaxSuppression")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    if most is None or scores.size == 0:
        return tw.zeros((0, 3), dtype=tw.int64)
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    floor = -tw.inf if least_score is None else least_score.reshape(())
    choose = partial(_chosen, most.reshape(()), 0.0 if overlap is None else overlap.reshape(()))
    corners = tw.minimum(first, second), tw.maximum(first, second)
    ranks = value(tw.vmap(tw.vmap(choose, (None, None, 0, 0)))(*corners, scores, scores > floor))
    found = np.argwhere(ranks >= 0)
    return tw.asarray(found[np.lexsort((ranks[ranks >= 0], found[:, 1], found[:, 0]))])


def _chosen(
    most: Tensor, overlap: Any, low: Tensor, high: Tensor, scores: Tensor, left: Tensor
) -> Tensor:
    """For each box of one class, when it is chosen, or -1."""
    areas, numbers = (high - low).prod(-1), tw.arange(scores.shape[0])

    def step(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        count, left, ranks = state
        top = tw.argmax(tw.where(left, scores, -tw.inf))
        common = tw.maximum(tw.minimum(high, high[top]) - tw.maximum(low, low[top]), 0).prod(-1)
        covered = common / (areas + areas[top] - common) > overlap
        return count + 1, left & ~covered & (numbers != top), tw.where(numbers == top, count, ranks)

    start = tw.asarray(0), left, tw.full(numbers.shape, -1)
    return tw.while_loop(lambda state: (state[0] < most) & state[1].any(), step, start)[2]
