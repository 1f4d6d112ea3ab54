"""Load vectors whose elements are not side by side, with whole loads and shuffles.

Putting a vector together an element at a time takes two instructions for each lane.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld._loops.ir import Register
from tensorweld._schedule.access import SQUARE
from tensorweld._stages.expression import Buffer


def picked(buffer: Buffer, first: Register, distances: Sequence[int]) -> Register:
    """Reads nothing beyond the outermost elements that are wanted."""
    builder, low, end = first.builder, min(distances), max(distances) + 1
    lanes = len(distances)
    if end - low <= lanes:
        run = builder.load(buffer, first + low, end - low)
        return run.spread(lanes) if run.lanes == 1 else run.shuffled([x - low for x in distances])
    result = builder.load(buffer, first + low, lanes)
    kept = [min(x - low, lanes - 1) for x in distances]
    for start in (min(n, end - lanes) for n in range(low + lanes, end, lanes)):
        new = {n: lanes + x - start for n, x in enumerate(distances) if 0 <= x - start < lanes}
        run = builder.load(buffer, first + start, lanes)
        result = result.shuffled([new.get(n, old) for n, old in enumerate(kept)], run)
        kept = list(range(lanes))
    return result


def transposed(buffer: Buffer, starts: Sequence[Register]) -> list[Register]:
    """`SQUARE` vectors, of the elements at `starts` and of those that follow them.

    Every shuffle stays within a group of four lanes, which is what processors do fastest.
    """
    lanes = len(starts)
    runs = [start.builder.load(buffer, start, SQUARE) for start in starts]
    a, b, c, d = (_joined(runs[n::SQUARE]) for n in range(SQUARE))

    def mixed(x: Register, y: Register, *pattern: int) -> Register:
        places = [n % SQUARE + lanes * (n // SQUARE) for n in pattern]
        return x.shuffled([group + n for group in range(0, lanes, SQUARE) for n in places], y)

    lower = mixed(a, b, 0, 4, 1, 5), mixed(c, d, 0, 4, 1, 5)
    upper = mixed(a, b, 2, 6, 3, 7), mixed(c, d, 2, 6, 3, 7)
    return [mixed(*pair, *half) for pair in (lower, upper) for half in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _joined(parts: list[Register]) -> Register:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [x.shuffled(range(2 * x.lanes), y) for x, y in pairs]
    return parts[0]
