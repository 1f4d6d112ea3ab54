"""The models behind the filters that drop at random. Each gives a chance for every position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .positions import Positions
from .records import Array, words
from .validity import FIRST, plane

EARLY_PLIES = {0: 0.1, 6: 0.15, 10: 0.25, 18: 0.75}  # nnue-pytorch's chances of keeping each

_MATERIAL = np.clip(np.arange(9 * 32), 17, 78) / 58
_CENTRE_BY_MATERIAL = np.polyval([6.87155862, -39.65226391, 90.68460352, 170.66996364], _MATERIAL)
_SPREAD_BY_MATERIAL = 1.5 * np.polyval(
    [-7.19890710, 56.13947185, -139.91091183, 182.81007427], _MATERIAL
)
_PLY = np.arange(241) / 64
_CENTRE_BY_PLY = np.polyval([-3.68389304, 30.07065921, -60.52878723, 149.53378557], _PLY)
_SPREAD_BY_PLY = 1.5 * np.polyval([-2.0181857, 15.85685038, -29.83452023, 47.59078827], _PLY)


def material(positions: Positions, values: Sequence[int], theirs: int) -> Array:
    """The worth of pawns to queens, with the opponent's multiplied by `theirs`."""
    stored = words(np.ascontiguousarray(positions.records))
    low, high, used = stored[:, 1].copy(), stored[:, 2].copy(), FIRST.take(positions.piece_count)
    ones, twos, fours = (plane(low, high, bit) & used for bit in range(3))
    kinds = used ^ (ones | twos | fours), ones & ~(twos | fours), twos & ~ones, ones & twos
    total, enemy = np.zeros(len(positions), np.int32), plane(low, high, 3) if theirs != 1 else None
    for value, pieces in zip(values, (*kinds, fours & ~ones), strict=True):
        total += np.int32(value) * np.bitwise_count(pieces)
        if enemy is not None:
            total += np.int32(value * (theirs - 1)) * np.bitwise_count(pieces & enemy)
    return total


def result_by_material(positions: Positions) -> Array:
    """viriformat's chance of the actual result, given the score and the material left."""
    left = material(positions, (1, 3, 3, 5, 9), theirs=1)
    centre, spread = _CENTRE_BY_MATERIAL.take(left), _SPREAD_BY_MATERIAL.take(left)
    return _chance_of(positions.result, positions.score, centre, spread)


def result_by_ply(positions: Positions) -> Array:
    """nnue-pytorch's, given the score and the ply."""
    score = np.clip(positions.score.astype(np.float32) * np.float32(100 / 208), -2000, 2000)
    ply = positions.ply.astype(np.intp)
    centre, spread = (
        table.astype(np.float32).take(ply, mode="clip")
        for table in (_CENTRE_BY_PLY, _SPREAD_BY_PLY)
    )
    return _chance_of(positions.result, score, centre, spread)


def _chance_of(result: Array, score: Array, centre: Array, spread: Array) -> Array:
    win, loss = (1 / (1 + np.exp((centre - x) / spread)) for x in (score, -score))
    result = np.ascontiguousarray(result)
    draw = np.maximum(1 - win - loss, 0)
    chance: Array = loss * (result == 0) + draw * (result == 1) + win * (result == 2)
    return chance


def late_enough(ply: Array, full: int) -> Array:
    """On straight lines through `EARLY_PLIES`, up to 1 at the ply `full`."""
    points = {at: chance for at, chance in EARLY_PLIES.items() if at < full} | {full: 1.0}
    table = np.interp(np.arange(-1, full + 1), list(points), list(points.values()), left=1)
    chance: Array = table.take(ply + 1, mode="clip")
    return chance


def towards_target(
    pieces: Array, target: Sequence[float], scale: float, least: float | None
) -> Array:
    """In proportion to how scarce each number of `pieces` is among these, against its target."""
    counts, wanted = np.bincount(pieces, minlength=33), np.array(target) / sum(target)
    scarcity = wanted * len(pieces) / np.maximum(counts, 1)
    if least is not None:
        scale = least / scarcity.min(where=(counts > 0) & (wanted > 0), initial=np.inf)
    chance: Array = (scale * scarcity).take(pieces)
    return chance


def spline(heights: Sequence[float]) -> tuple[float, ...]:
    """For 0 to 32 pieces, a cubic Hermite spline through a height for every eighth count."""
    y, slope = np.array(heights), np.gradient(heights)
    left = np.minimum(np.arange(33) // 8, 3)
    t = np.arange(33) / 8 - left
    curve = (1 - t) ** 2 * ((1 + 2 * t) * y[left] + t * slope[left])
    curve += t**2 * ((3 - 2 * t) * y[left + 1] + (t - 1) * slope[left + 1])
    return tuple(np.maximum(curve, 0).round(12).tolist())
