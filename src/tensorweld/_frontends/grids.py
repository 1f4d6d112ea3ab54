"""Reading images between their elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends.arrays import widened
from tensorweld._frontends.sizes import fixed


def cubic(distance: Any, steepness: float, where: Any) -> Any:
    """Keys' kernel, for tensors or arrays with their own `where`."""
    d, a = abs(distance), steepness
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    return where(d <= 1, near, where(d < 2, far, 0))


def sampled(x: Tensor, grid: Tensor, mode: str, outside: str, corners: bool) -> Tensor:
    """`x`, `[batch, channels, *image]`, at the points of `grid`, whose last axis runs backwards.

    `mode` is nearest, linear or cubic, and `outside` is zeros, border or reflection.
    """
    (batch, channels, *image), wide = x.shape, widened(x)
    points = widened(grid).reshape(batch, 1, math.prod(grid.shape[1:-1]), len(image))
    taps = [
        _taps(points[..., -1 - axis], fixed(size), mode, outside, corners)
        for axis, size in enumerate(image)
    ]
    flat, total = wide.reshape(batch, channels, math.prod(image)), tw.asarray(0, dtype=wide.dtype)
    for corner in itertools.product(*taps):
        ids, share, inside = tw.asarray(0), tw.ones((), dtype=points.dtype), tw.asarray(True)
        for size, (place, weight) in zip(image, corner, strict=True):
            inside = inside & (place >= 0) & (place < size)
            ids, share = ids * size + tw.clip(place.astype(tw.int64), 0, size - 1), share * weight
        total = total + tw.where(inside, tw.take_along_axis(flat, ids), 0) * share
    return total.astype(x.dtype).reshape(batch, channels, *grid.shape[1:-1])


def _taps(
    point: Tensor, size: int, mode: str, outside: str, corners: bool
) -> list[tuple[Tensor, Any]]:
    place = (point + 1) / 2 * (size - 1) if corners else ((point + 1) * size - 1) / 2

    def moved(place: Tensor) -> Tensor:
        low, span = (0, size - 1) if corners else (-0.5, size)
        if outside == "reflection" and span:
            place = span - abs((place - low) % (2 * span) - span) + low
        return place if outside == "zeros" else tw.clip(place, 0, size - 1)

    if mode == "cubic":
        near = [tw.floor(place) + step for step in (-1, 0, 1, 2)]
        return [(moved(each), cubic(place - each, -0.75, tw.where)) for each in near]
    place = moved(place)
    if mode == "nearest":
        return [(tw.round(place), 1)]
    below = tw.floor(place)
    return [(below, below + 1 - place), (below + 1, place - below)]
